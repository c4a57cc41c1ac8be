"""Counts what a step costs on a GPU: collectives, and reads of a tensor's value, each of which is a sync."""

from collections import Counter

import torch
from torch.overrides import TorchFunctionMode

from tests.support.training import At

_READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "nonzero"}


def count_costs(trainer):
    """Fit, and return for each batch a Counter of its `collectives`, `syncs` and forward `hooks`."""
    steps = []
    current = Counter()

    def collectives_so_far():
        return torch.distributed.group.WORLD._get_sequence_number_for_group()

    class CountSyncs(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            current["syncs"] += getattr(function, "__name__", "") in _READS
            return function(*args, **(kwargs or {}))

    def count_hooks(state):
        modules = state.model.modules()
        current["hooks"] = sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in modules)

    def open_step(state):
        current.clear()
        current["collectives"] = -collectives_so_far()

    def close_step(state):
        current["collectives"] += collectives_so_far()
        steps.append(current.copy())

    trainer.state.callbacks += [
        At("before_dataloader", open_step),
        At("before_forward", count_hooks),
        At("batch_checkpoint", close_step),
    ]
    with CountSyncs():
        trainer.fit()
    return steps
