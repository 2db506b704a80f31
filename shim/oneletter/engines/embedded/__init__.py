"""A model in this process, on transformers. Only `engine` can be imported without torch."""
