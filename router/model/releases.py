"""What TensorRT-LLM's releases differ in, for planning and for the worker."""

import re

Release = tuple[int, ...]

_FINAL = 10**6  # sorts after every release candidate
WITHOUT_BUILT_ENGINES = (1, 3, 0, 0)
# 1.3's earlier candidates get its sampler's features, and stop leaking adapters, one by one. They count as 1.2.
MENDED = (1, 3, 0, 26)


def parse(version: str) -> Release:
    """Empty, and so older than any other, if it is no release's number."""
    parts = re.match(r"(\d+)\.(\d+)\.(\d+)(?:rc(\d+))?", version)
    return tuple(int(part or _FINAL) for part in parts.groups()) if parts else ()


def refusal(version: str) -> str | None:
    release = parse(version)
    if release < (1, 2, 0, 0):
        return f"TensorRT-LLM {version} is too old, or no release; install 1.2.1 or newer"
    if release < (1, 2, 1, 0) or (1, 3, 0, 0) <= release < (1, 3, 0, 11):
        return (
            f"TensorRT-LLM {version} gives wrong answers after a request is cancelled in its prefill, as it caches "
            "blocks that it never computed; install 1.2.1, or 1.3.0rc11 or newer"
        )
    return None
