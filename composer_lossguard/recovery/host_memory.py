"""Measures the free host memory, and stores tensors in blocks that are reused and pinned where CUDA allows."""

import math
import mmap
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from composer_lossguard.libraries.torch import copy_all


class _CgroupLayout(NamedTuple):
    """Where one version of cgroups keeps a group's memory limit and its usage."""

    folder: str
    limit_file: str
    usage_statistic: str


_CGROUP_V2 = _CgroupLayout("", "memory.max", "anon")
_CGROUP_V1 = _CgroupLayout("memory", "memory.limit_in_bytes", "total_rss")
# Snapshots may take this share of the free memory. The rest is for growing data loaders and for saving checkpoints.
_USABLE_SHARE = 0.8
_ALIGNMENT = 64


def usable_bytes() -> int:
    """Return how much of the free host memory snapshots may take."""
    return int(_USABLE_SHARE * available_bytes())


def available_bytes(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """Return the free host memory, within the limit of every cgroup that this process is in.

    psutil sees the whole machine. A container sets its limit on the root cgroup, and Slurm on a parent cgroup.
    """
    available = psutil.virtual_memory().available
    for group in _enclosing_cgroups(membership):
        for layout in (_CGROUP_V2, _CGROUP_V1):
            free = _free_in_cgroup(root / layout.folder / group, layout)
            if free is not None:
                available = min(available, free)
    return available


def _enclosing_cgroups(membership: Path) -> set[Path]:
    """Return this process's cgroups and all those above them, as paths from the root cgroup."""
    groups = {Path()}
    if membership.exists():
        for line in membership.read_text().splitlines():
            _, _, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            groups.add(group)
            groups.update(group.parents)
    return groups


def _free_in_cgroup(folder: Path, layout: _CgroupLayout) -> int | None:
    """Return the bytes that are left under a cgroup's limit, or None if it does not exist or its limit is "max"."""
    try:
        lines = (folder / "memory.stat").read_text().splitlines()
        statistics = dict(line.split() for line in lines)
        limit = int((folder / layout.limit_file).read_text())
        return limit - int(statistics[layout.usage_statistic])
    except (OSError, ValueError, KeyError):
        return None


def readable(size: float) -> str:
    """Format a number of bytes, as in "1.5 GB"."""
    for unit in ("kB", "MB", "GB"):
        size /= 1000
        if size < 1000:
            return f"{size:.1f} {unit}"
    return f"{size / 1000:.1f} TB"


def aligned_size(tensors: Sequence[Tensor]) -> int:
    """Return the bytes that the tensors take in a block, where each begins at an aligned offset."""
    return sum(math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT for tensor in tensors)


def _allocate(size: int) -> mmap.mmap:
    """Map a block of memory that forked processes do not inherit."""
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # Data loader workers fork after this and persist. They would keep the old copy of each page that is rewritten.
    with suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_DONTFORK)
    return block


def _address(block: mmap.mmap) -> int:
    return torch.frombuffer(block, dtype=torch.uint8).data_ptr()


def _pin(block: mmap.mmap, device: torch.device) -> bool:
    """Ask the driver to pin a block, and return whether it did. Some drivers refuse 2 GiB or more.

    torch's own pinned allocator would round the size up to a power of two, and never give the memory back.
    """
    error_code = torch.cuda.cudart().cudaHostRegister(_address(block), len(block), 0)
    if int(error_code) == 0:
        return True
    # CUDA reports the error again at the next kernel launch. Launch one here, so that none of the model's gets it.
    with suppress(RuntimeError):
        torch.ones(1, device=device)
    return False


def _unpin(block: mmap.mmap, device: torch.device) -> None:
    """Unregister a pinned block, once the device has finished with it."""
    torch.accelerator.synchronize(device)  # A restore may still be reading it.
    torch.cuda.cudart().cudaHostUnregister(_address(block))


class HostStorage:
    """Stores copies of tensors in large blocks of host memory. It adds a block only when those it has are full."""

    def __init__(self, device: torch.device, size: int = 0) -> None:
        self._device = device
        self._used_bytes: dict[mmap.mmap, int] = {}
        if size:
            self._add_block(size)

    def _add_block(self, size: int) -> mmap.mmap:
        """Allocate a block, and pin it if the driver allows. Otherwise it stays pageable, which is only slower."""
        block = _allocate(size)
        if self._device.type == "cuda" and _pin(block, self._device):
            # The finalizer holds the block, so it stays mapped until the driver has let go of it.
            finalizer = weakref.finalize(self, _unpin, block, self._device)
            finalizer.atexit = False
        self._used_bytes[block] = 0
        return block

    def reset(self) -> None:
        """Mark every block as empty. The next `store` overwrites the earlier copies."""
        self._used_bytes = dict.fromkeys(self._used_bytes, 0)

    def store(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copy the tensors to host memory and return the copies. All the dense ones share one host sync."""
        dense = [tensor for tensor in tensors if tensor.layout == torch.strided and tensor.numel() > 0]
        dense_copies = self._reserve_all(dense)
        copy_all(dense_copies, dense)
        if self._device.type != "cpu":
            torch.accelerator.synchronize()

        copies_by_id = dict(zip(map(id, dense), dense_copies, strict=True))
        copies = []
        for tensor in tensors:
            if id(tensor) in copies_by_id:
                copies.append(copies_by_id[id(tensor)])
            else:
                copies.append(tensor.to("cpu", copy=True))
        return copies

    def _reserve_all(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return an uninitialised host tensor like each of these."""
        reserved = []
        remaining_bytes = aligned_size(tensors)
        for tensor in tensors:
            size = aligned_size([tensor])
            block = self._find_room(size)
            if block is None:
                block = self._add_block(remaining_bytes)
            reserved.append(_view_like(tensor, block, self._used_bytes[block]))
            self._used_bytes[block] += size
            remaining_bytes -= size
        return reserved

    def _find_room(self, size: int) -> mmap.mmap | None:
        """Return the first block that has this many bytes left."""
        for block, used in self._used_bytes.items():
            if len(block) - used >= size:
                return block
        return None


def _view_like(tensor: Tensor, block: mmap.mmap, offset: int) -> Tensor:
    """Return a view into the block with the tensor's dtype, shape and memory format.

    A fused optimizer walks a weight and its moments side by side, so their memory formats must stay the same.
    """
    values = torch.frombuffer(block, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
    strides = torch.empty_like(tensor, device="meta").stride()
    return values.as_strided(tensor.shape, strides)
