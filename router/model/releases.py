"""What TensorRT-LLM's releases differ in, for planning and for the worker."""

import re

Release = tuple[int, ...]

_FINAL = 10**6  # sorts after every release candidate
OLDEST = (1, 2, 0, 0)
WITHOUT_BUILT_ENGINES = (1, 3, 0, 0)
# 1.3's earlier candidates get its sampler's features, and stop leaking adapters, one by one. They count as 1.2.
MENDED = (1, 3, 0, 29)


def parse(version: str) -> Release:
    """Empty, and so older than any other, if it is no release's number."""
    parts = re.match(r"(\d+)\.(\d+)\.(\d+)(?:rc(\d+))?", version)
    return tuple(int(part or _FINAL) for part in parts.groups()) if parts else ()
