"""How much host memory is free."""

from pathlib import Path

import psutil

# The limit, the statistics, and the statistic that counts memory in use, for cgroup v2 and v1.
_CGROUPS = (("memory.max", "memory.stat", "anon"), ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"))


def available_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """In a container, its limit counts too: psutil sees the whole machine."""
    available = psutil.virtual_memory().available
    for limit, statistics, in_use in _CGROUPS:
        try:
            used = dict(line.split() for line in (cgroup / statistics).read_text().splitlines())[in_use]
            available = min(available, int((cgroup / limit).read_text()) - int(used))
        except (OSError, ValueError, KeyError):
            continue  # no such hierarchy, or a limit of "max"
    return available


def readable(size: float) -> str:
    for unit in ("kB", "MB", "GB"):
        size /= 1000
        if size < 1000:
            return f"{size:.1f} {unit}"
    return f"{size / 1000:.1f} TB"
