"""Wire formats, to and from one Request type."""
