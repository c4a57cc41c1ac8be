"""Host memory for snapshots: how much is free, and blocks that are allocated once and pinned where CUDA allows."""

import mmap
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from composer_lossguard.libraries.torch import copy_all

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


def _allocate(size: int) -> mmap.mmap:
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # Workers fork after this and persist. Each would keep the pages as they were then, beside the rewritten ones.
    with suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_DONTFORK)
    return block


def _address(block: mmap.mmap) -> int:
    return torch.frombuffer(block, dtype=torch.uint8).data_ptr()


def _pin(block: mmap.mmap, device: torch.device) -> bool:
    """Ask the driver to pin a block, and return whether it did. Some refuse 2 GiB or more.

    torch's own pinned allocator would round the size up to a power of two, and never give the memory back.
    """
    if int(torch.cuda.cudart().cudaHostRegister(_address(block), len(block), 0)) == 0:
        return True
    # The error stays pending until a kernel's launch is checked, and it must not be one of the model's.
    with suppress(RuntimeError):
        torch.ones(1, device=device)
    return False


def _unpin(block: mmap.mmap, device: torch.device) -> None:
    torch.accelerator.synchronize(device)  # a restore may still be reading it
    torch.cuda.cudart().cudaHostUnregister(_address(block))


class HostStorage:
    """Hands out parts of large blocks. It takes another block only when the state has outgrown those that it has."""

    def __init__(self, device: torch.device, size: int = 0) -> None:
        self._device = device
        self._used: dict[mmap.mmap, int] = {}
        if size:
            self._add_block(size)

    def _add_block(self, size: int) -> mmap.mmap:
        block = _allocate(size)
        if self._device.type == "cuda" and _pin(block, self._device):
            # The finalizer holds the block, so it stays mapped until the driver has let go of it.
            weakref.finalize(self, _unpin, block, self._device).atexit = False
        self._used[block] = 0
        return block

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
            block = self._add_block(next_block_size)
        offset = self._used[block]
        self._used[block] = offset + size
        values = torch.frombuffer(block, dtype=like.dtype, count=like.numel(), offset=offset)
        # A fused optimizer walks a weight and its moments side by side, so a copy keeps the memory format.
        return values.as_strided(like.shape, torch.empty_like(like, device="meta").stride())
