"""Host memory for snapshots: how much is free, and blocks that are allocated once and pinned on CUDA."""

import mmap
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from composer_lossguard.hosts.torch import copy_all

# The folder, the limit, and the statistic that counts memory in use, for cgroup v2 and v1.
_HIERARCHIES = (("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss"))
# Data loaders grow, and saving a checkpoint copies the state to the host.
_USABLE_SHARE = 0.8
_ALIGNMENT = 64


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


def aligned_size(tensors: Sequence[Tensor]) -> int:
    return sum(-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors)


def _allocate(size: int, is_pinned: bool) -> mmap.mmap:
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # Workers fork after this and persist. Each would keep the pages as they were then, beside the rewritten ones.
    with suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_DONTFORK)
    if is_pinned:  # torch's own pinned allocator would round the size up to a power of two
        cudart, address = torch.cuda.cudart(), torch.frombuffer(block, dtype=torch.uint8).data_ptr()
        torch.cuda.check_error(cudart.cudaHostRegister(address, size, 0))
        weakref.finalize(block, cudart.cudaHostUnregister, address).atexit = False
    return block


class HostStorage:
    """Hands out parts of large blocks. It takes another block only when the state has outgrown those that it has."""

    def __init__(self, device: torch.device, size: int = 0) -> None:
        self._device = device
        self._used = {_allocate(size, device.type == "cuda"): 0} if size else {}

    def reset(self) -> None:
        self._used = dict.fromkeys(self._used, 0)

    def store(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """With one sync for all of them."""
        dense = [tensor for tensor in tensors if tensor.layout == torch.strided and tensor.numel()]
        unplaced, copies = aligned_size(dense), []
        for tensor in dense:
            copies.append(self._take(tensor, next_block_size=unplaced))
            unplaced -= aligned_size([tensor])
        copy_all(copies, dense)
        if self._device.type != "cpu":
            torch.accelerator.synchronize()
        by_identity = dict(zip(map(id, dense), copies, strict=True))
        return [by_identity[id(x)] if id(x) in by_identity else x.to("cpu", copy=True) for x in tensors]

    def _take(self, like: Tensor, next_block_size: int) -> Tensor:
        size = aligned_size([like])
        block = next((block for block, used in self._used.items() if len(block) - used >= size), None)
        if block is None:
            block = _allocate(next_block_size, self._device.type == "cuda")
        offset = self._used.get(block, 0)
        self._used[block] = offset + size
        return torch.frombuffer(block, dtype=like.dtype, count=like.numel(), offset=offset).view(like.shape)
