"""The `verify` command's comparison of workers."""
