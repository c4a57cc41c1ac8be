"""A stand-in for a GPU's allocator, and a model whose activations dwarf its weights."""

import math

import torch
from composer import ComposerModel
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

# Smaller tensors are not counted.
_MIN_BYTES = 16_000


class Allocator(TorchDispatchMode):
    """Follows the large tensors that operations make. Past `capacity` it raises as CUDA does."""

    def __init__(self, capacity=math.inf):
        super().__init__()
        self.capacity = capacity
        self.peak = 0
        self._sizes = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if type(result) is not torch.Tensor or result.untyped_storage().nbytes() < _MIN_BYTES:
            return result
        in_use = self._add(result.untyped_storage())
        if in_use > self.capacity:
            # Otherwise the traceback would keep it alive.
            del result
            raise torch.OutOfMemoryError("CUDA out of memory")
        self.peak = max(self.peak, in_use)
        return result

    def _add(self, new_storage):
        """Count a storage, forget those that have been freed, and return the bytes in use."""
        self._sizes = {storage: size for storage, size in self._sizes.items() if not storage.expired()}
        self._sizes[StorageWeakRef(new_storage)] = new_storage.nbytes()
        return sum(self._sizes.values())


class DeepMlp(ComposerModel):
    """A stack of residual blocks. With `recomputes`, each is under activation checkpointing."""

    def __init__(self, depth, recomputes=False):
        super().__init__()
        self.recomputes = recomputes
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 128), nn.SiLU(), nn.Linear(128, 16)) for _ in range(depth)
        )

    def forward(self, batch):
        x = batch["x"].repeat(1, 1, 8)
        for block in self.blocks:
            if self.recomputes:
                x = x + 0.1 * checkpoint(block, x, use_reentrant=False)
            else:
                x = x + 0.1 * block(x)
        return x

    def loss(self, outputs, batch):
        return outputs.square().mean()


def wide_batch(index, rows=8):
    """Return a batch for DeepMlp. It is too small for Allocator to count, as a batch in CPU memory would not be."""
    return {"x": torch.randn(rows, 128, 2, generator=torch.Generator().manual_seed(index))}
