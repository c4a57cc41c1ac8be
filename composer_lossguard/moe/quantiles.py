"""Quantile balancing: by how much each expert's score must shift for it to get exactly its share of the tokens.

A margin is how far an expert's score would have to move to change whether a token chooses it. Margins are counted in
a histogram, because counts add up over microbatches and ranks in constant memory. The lower half of the bins holds
the tokens that did not choose the expert, and the upper half those that did.
"""

import torch
from torch import Tensor

# The bins are evenly spaced in asinh(margin / _UNIT). The middle ones are 0.0004 wide, and the outermost end near 36.
_BINS_A_SIDE = 28
_UNIT = 0.001
_BIN_WIDTH = 0.4
BINS = 2 * _BINS_A_SIDE


def count_margins(scores: Tensor, choices: Tensor, is_counted: Tensor) -> Tensor:
    """Return the histograms of the margins, as (layer, expert, bin).

    Args:
        scores: What the routers rank the experts by, as (layer, token, expert).
        choices: The chosen experts, as (layer, token, top_k).
        is_counted: Which tokens to count, as (layer, token).
    """
    is_chosen = torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, choices, True)
    lowest_chosen = scores.gather(-1, choices).amin(-1, keepdim=True)
    runner_up = scores.masked_fill(is_chosen, -torch.inf).amax(-1, keepdim=True)
    margins = torch.where(is_chosen, scores - runner_up, lowest_chosen - scores)

    # Each margin's distance from the middle of the histogram, in bins.
    distances = margins.div_(_UNIT).asinh_().div_(_BIN_WIDTH).nan_to_num_()
    # A router that chooses among groups of experts first can give a margin below 0.
    distances = distances.clamp_(0, _BINS_A_SIDE - 1).floor_()
    bins = torch.where(is_chosen, _BINS_A_SIDE + distances, _BINS_A_SIDE - 1 - distances).long()

    layers, _, experts = scores.shape
    histograms = scores.new_zeros(layers, experts, BINS)
    counts = is_counted.to(scores.dtype)[:, None].expand(-1, experts, -1)
    return histograms.scatter_add_(-1, bins.mT, counts)


def loads(histograms: Tensor) -> Tensor:
    """Return how many tokens chose each expert."""
    return histograms[..., _BINS_A_SIDE:].sum(-1)


def shift_to_balance(histograms: Tensor) -> Tensor:
    """Return the shift of each expert's score. A layer's shifts sum to 0, and are 0 if nothing was counted."""
    fair_share = loads(histograms).mean(-1, keepdim=True)

    # Starting from the tokens that prefer the expert most, find how many bins it takes to hold its fair share.
    counts = histograms.flip(-1).long()  # In deterministic mode, CUDA may refuse a cumulative sum of floats.
    in_earlier_bins = counts.cumsum(-1) - counts
    still_needed = fair_share[..., None] - in_earlier_bins
    bins_taken = (still_needed / counts.clamp(min=1e-6)).clamp(0, 1).sum(-1)

    shifts = _UNIT * ((bins_taken - _BINS_A_SIDE) * _BIN_WIDTH).sinh()
    centred = shifts - shifts.mean(-1, keepdim=True)
    return centred * (fair_share > 0)
