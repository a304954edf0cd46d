"""How much memory the host has, and how much of it is free, within the limits of this process's cgroups."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from router.plan import HostMemory

# The limit, the usage, and the fields of memory.stat for the page cache, which the kernel gives up on demand.
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")
_V2 = "memory.max", "memory.current", ("inactive_file", "active_file")


def find_host_memory(root: Path = Path("/")) -> HostMemory:
    host = psutil.virtual_memory()
    total, free = host.total, host.available
    for folder, (limit_file, usage_file, cache_fields) in _cgroups(root):
        with suppress(OSError, ValueError):  # no such group, or its limit is "max"
            limit = int((folder / limit_file).read_text())
            total, free = min(total, limit), min(free, limit)
            stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            used = int((folder / usage_file).read_text()) - sum(int(stat.get(name, 0)) for name in cache_fields)
            free = min(free, max(0, limit - used))
    return HostMemory(total_bytes=total, free_bytes=free)


def _cgroups(root: Path) -> Iterator[tuple[Path, tuple[str, str, tuple[str, str]]]]:
    """Ours and those above it, since any may hold the limit. A container sees its own as the topmost."""
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                mount, files = ("sys/fs/cgroup/memory", _V1) if controllers else ("sys/fs/cgroup", _V2)
                group = Path(name.lstrip("/"))
                yield from ((root / mount / above, files) for above in (group, *group.parents))
