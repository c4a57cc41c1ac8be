"""Host memory for snapshots: allocated once, pinned on CUDA, and not shared with the data loader's workers."""

import mmap
import weakref
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from composer_lossguard.hosts.torch import copy_all

_ALIGNMENT = 64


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
