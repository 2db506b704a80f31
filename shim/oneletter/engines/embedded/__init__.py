"""A model in this process, on transformers. Only `engine` and `formats` can be imported without torch."""
