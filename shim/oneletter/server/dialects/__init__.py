"""The other ways to ask: each with its models and checks."""
