"""Quantile balancing: how far each expert's bias is from the value that would give it exactly its share.

A margin is how far an expert's biased logit is above or below the line between a token's chosen experts and the rest.
Margins are counted in a histogram. Counts add up exactly over microbatches and ranks, in constant memory.
"""

import torch
from torch import Tensor

# Bins widen away from the line, from 0.008 to margins of about 30.
_BINS_A_SIDE, _UNIT, _BIN_WIDTH = 20, 0.02, 0.4
BINS = 2 * _BINS_A_SIDE


def count_margins(histogram: Tensor, biased: Tensor, best: Tensor, is_counted: Tensor) -> None:
    """`best` holds each token's chosen experts, and then its runner-up.

    `histogram` is experts by BINS, from the lowest margin up. Its upper half counts the chosen.
    """
    last_chosen, runner_up = biased.gather(-1, best[:, -2:]).split(1, -1)
    is_chosen = torch.zeros_like(biased, dtype=torch.bool).scatter_(-1, best[:, :-1], True)
    line = torch.where(is_chosen, runner_up, last_chosen)
    distance = ((biased - line).abs().nan_to_num() / _UNIT).asinh().div(_BIN_WIDTH).clamp(max=_BINS_A_SIDE - 1).long()
    bins = torch.where(is_chosen, _BINS_A_SIDE + distance, _BINS_A_SIDE - 1 - distance)
    histogram.scatter_add_(1, bins.T, is_counted.to(histogram.dtype).expand(len(histogram), -1))


def loads(histogram: Tensor) -> Tensor:
    """How many tokens chose each expert."""
    return histogram[..., _BINS_A_SIDE:].sum(-1)


def shift_to_balance(histogram: Tensor) -> Tensor:
    """For each expert, along the last axis but one. The shifts sum to 0, and are 0 if nothing was counted."""
    counts = histogram.flip(-1).float()
    share = loads(histogram).float().mean(-1, keepdim=True)
    # How many bins, from the highest margin down, hold exactly the share.
    before = counts.cumsum(-1) - counts
    bins_taken = ((share[..., None] - before) / counts.clamp(min=1e-6)).clamp(0, 1).sum(-1)
    shift = _UNIT * ((bins_taken - _BINS_A_SIDE) * _BIN_WIDTH).sinh()
    return (shift - shift.mean(-1, keepdim=True)) * (share > 0)
