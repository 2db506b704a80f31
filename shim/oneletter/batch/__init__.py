"""A table in, the same table with answers out."""
