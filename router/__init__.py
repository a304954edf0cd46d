"""One endpoint for all the GPUs of a host."""

__version__ = "0.1.0"
