"""Bytes on sockets, for the APIs and the backends. Nothing here knows of models or workers."""
