"""How much host memory snapshots may take."""

from pathlib import Path

import psutil

# The folder, the limit, and the statistic that counts memory in use, for cgroup v2 and v1.
_HIERARCHIES = (("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss"))
# Data loaders grow, and saving a checkpoint copies the state to the host.
_USABLE_SHARE = 0.8


def usable_bytes() -> int:
    return int(_USABLE_SHARE * available_bytes())


def available_bytes(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """psutil sees the whole machine. A container limits the root cgroup, and Slurm one above this process's own."""
    available = psutil.virtual_memory().available
    lines = membership.read_text().splitlines() if membership.exists() else []
    own = [Path(line.split(":", 2)[2].lstrip("/")) for line in lines]
    for group in {Path(), *own, *(parent for path in own for parent in path.parents)}:
        for hierarchy, limit, in_use in _HIERARCHIES:
            folder = root / hierarchy / group
            try:
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                available = min(available, int((folder / limit).read_text()) - int(statistics[in_use]))
            except (OSError, ValueError, KeyError):
                continue  # no such group, or a limit of "max"
    return available


def readable(size: float) -> str:
    for unit in ("kB", "MB", "GB"):
        size /= 1000
        if size < 1000:
            return f"{size:.1f} {unit}"
    return f"{size / 1000:.1f} TB"
