"""The sizes of a planned engine's parts: its KV cache, its adapter pools and its linear modules."""
