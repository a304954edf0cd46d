"""Triton's API: KServe v2 over gRPC and HTTP, and `generate`. Inside, all of them are Triton's gRPC messages."""
