"""Whether a batch's tokens are in any order. In noise, a token says nothing about the next."""

import math
from typing import Any

import numpy as np

from composer_lossguard.utils.batches import token_ids

# In standard deviations of chance.
_CLEAR, _DOUBTFUL = 6.0, 3.0
_MAX_PAIRS = 1 << 18


def _alike(values: np.ndarray) -> float:
    """How many pairs of the values are equal."""
    counts = np.unique(values, return_counts=True)[1].astype(float)
    return float((counts * (counts - 1)).sum() / 2)


def orderliness(batch: Any, ignore_index: int, shifted: bool) -> float | None:
    """By how much more often a token and its successor recur together than they would if shuffled."""
    ids, labels, mask = (token_ids(batch, key) for key in ("input_ids", "labels", "attention_mask"))
    if ids is None:
        return None
    targets = labels if shifted and labels is not None and labels.shape == ids.shape else ids
    first, second = ids[:, :-1].cpu().long().numpy(), targets[:, 1:].cpu().long().numpy()
    is_real = second != ignore_index
    if mask is not None and mask.shape == ids.shape:
        is_real &= mask[:, 1:].cpu().numpy() != 0
    first, second = first[is_real][:_MAX_PAIRS], second[is_real][:_MAX_PAIRS]
    if len(first) < 2:
        return None
    by_chance = _alike(first) * _alike(second) / math.comb(len(first), 2)
    return (_alike(first * (1 << 32) + second) - by_chance) / math.sqrt(by_chance + 1)


def is_noise(batch: Any, ordinary_batch: Any, ignore_index: int, shifted: bool) -> bool:
    """Only where an ordinary batch shows that the test can see order in this run's data at all."""
    own, usual = (orderliness(x, ignore_index, shifted) for x in (batch, ordinary_batch))
    return own is not None and usual is not None and own < _DOUBTFUL and usual > _CLEAR
