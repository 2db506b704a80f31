"""A private decision service. Its public surface is HTTP, commands, settings and files; the modules are private."""

__version__ = "0.1.0"
__all__ = ["__version__"]
