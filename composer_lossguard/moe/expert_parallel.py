"""Keeps a NaN step from running one rank out of memory under expert parallelism.

The top-k of NaN scores is always the same experts. Every such token would be sent to the rank that holds those,
before the verdict could skip the step.
"""

from typing import Any

import torch
from torch import Tensor, nn

from composer_lossguard.libraries import megablocks
from composer_lossguard.utils.patching import Patches, UncopiedHook


def spread_nan_tokens(model: nn.Module, patches: Patches) -> None:
    """Make each expert-parallel router deal the tokens whose scores are NaN out to all experts in turn."""
    for router in megablocks.expert_parallel_routers(model):
        patches.hook(router.register_forward_hook(UncopiedHook(_replace_choices), prepend=True))


def _replace_choices(router: nn.Module, args: Any, output: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, ...]:
    scores, weights, choices = output
    experts = scores.shape[-1]
    in_turn = torch.arange(choices.numel(), device=choices.device).view_as(choices) % experts
    is_nan = scores[..., :1].isnan()  # a softmax makes the whole row NaN
    return scores, weights, torch.where(is_nan, in_turn, choices)
