"""A stand-in for a GPU's allocator, and a model whose activations dwarf its weights."""

import math

import torch
from composer import ComposerModel
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

_COUNTED_FROM = 16_000


class Allocator(TorchDispatchMode):
    """Follows the large tensors that operations make. Past `capacity` it raises as CUDA does."""

    def __init__(self, capacity=math.inf):
        super().__init__()
        self.capacity, self.peak, self._sizes = capacity, 0, {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and (size := result.untyped_storage().nbytes()) >= _COUNTED_FROM:
            self._sizes = {storage: size for storage, size in self._sizes.items() if not storage.expired()}
            self._sizes[StorageWeakRef(result.untyped_storage())] = size
            if (in_use := sum(self._sizes.values())) > self.capacity:
                del result
                raise torch.OutOfMemoryError("CUDA out of memory")
            self.peak = max(self.peak, in_use)
        return result


class DeepMlp(ComposerModel):
    def __init__(self, depth, recomputes=False):
        super().__init__()
        self.recomputes = recomputes
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 128), nn.SiLU(), nn.Linear(128, 16)) for _ in range(depth)
        )

    def forward(self, batch):
        x = batch["x"].repeat(1, 1, 8)
        for block in self.blocks:
            x = x + 0.1 * (checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x))
        return x

    def loss(self, outputs, batch):
        return outputs.square().mean()


def wide_batch(index, rows=8):
    """Too small to be counted, as a batch on the host would not be."""
    return {"x": torch.randn(rows, 128, 2, generator=torch.Generator().manual_seed(index))}
