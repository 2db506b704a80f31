"""Profiles, their corrections, and the gates that they earn."""
