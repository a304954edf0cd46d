"""Servers that speak Triton's protocol."""
