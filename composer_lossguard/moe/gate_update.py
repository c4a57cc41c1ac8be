"""The balancer's rule: turns a shift of each expert's logit into a change of its row of the gate.

A gate's inputs have a large mean, so there is a direction `v` whose dot product with most tokens is about 1. Adding a
multiple of `v` to an expert's row therefore acts as a bias on its logit. Three things keep that from running away:

- Where the inputs lie on both sides of 0, their mean is small and `v` is long and of no use. So `v` is scaled as a
  least-squares fit would scale it, which leaves a good one as it is.
- An expert's own tokens may have a negative dot product with `v`. Pushing it down along `v` would then draw more of
  them in, without end. So for an expert that is pushed down, `v` is turned towards the mean of its own tokens.
- A row moves by at most a few times the gate's learning rate, so that training can follow.

Tensors are (layer, expert, width), with a size of 1 where a value is shared.
"""

import torch
from torch import Tensor

from composer_lossguard.moe import quantiles
from composer_lossguard.moe.statistics import RoutingStatistics

# The share of a push that an expert's own tokens feel at least. At 0.25 the logits of a top-1 router can still grow
# tenfold, and nearer to 1 they shrink, which costs loss.
_LEAST_EFFECT = 0.5
# The largest root mean square of a row's change, in learning rates. Lion moves a row by 1 in every step, so 1 cannot
# keep up with it. 4 costs a top-1 router loss.
_SPEED_LIMIT = 2


def selection_bias_shifts(statistics: RoutingStatistics, rate: float) -> Tensor:
    """Return the shift of each expert's selection bias. It is held to the speed that the gate's row would be."""
    to_balance = rate * quantiles.shift_to_balance(statistics.histograms)[..., None]
    largest_shifts = _largest_shifts(statistics, _directions(statistics, is_pushed_down=to_balance < 0))
    return to_balance.clamp(-largest_shifts, largest_shifts)


def shifts_and_directions(statistics: RoutingStatistics, rate: float) -> tuple[Tensor, Tensor]:
    """Return the shift of each expert's logit, and the change of its row that shifts it by 1."""
    to_balance = rate * quantiles.shift_to_balance(statistics.histograms)[..., None]
    taken_back = _optimizer_shifts(statistics)
    directions = _directions(statistics, is_pushed_down=to_balance < taken_back)
    largest_shifts = _largest_shifts(statistics, directions)
    # If all overloaded experts sank at the limit, the busiest would lose no token to the others.
    to_balance = to_balance.clamp(min=-largest_shifts * _relative_overloads(statistics))
    return (to_balance - taken_back).clamp(-largest_shifts, largest_shifts), directions


def _largest_shifts(statistics: RoutingStatistics, directions: Tensor) -> Tensor:
    """Return the shift along each direction at which a row reaches the speed limit."""
    largest_change = _SPEED_LIMIT * statistics.learning_rates()[:, None, None]
    return _ratio(largest_change, directions.square().mean(-1, keepdim=True).sqrt())


def bias_directions(statistics: RoutingStatistics) -> Tensor:
    """Return each layer's `v`: its mean input, scaled to a dot product of 1 with it. It is 0 if nothing was counted."""
    mean = _mean_input(statistics)
    return _ratio(mean, _dot(mean, mean))


def _optimizer_shifts(statistics: RoutingStatistics) -> Tensor:
    """Return by how much the optimizer has shifted each expert's mean logit against the others, since the counting.

    Where a layer's inputs are nearly all alike, one step shifts the logits by more than they differ between tokens.
    The counts alone would always be that step behind.
    """
    shifts = _dot(statistics.gate_changes, _mean_input(statistics))
    return shifts - shifts.mean(1, keepdim=True)


def _relative_overloads(statistics: RoutingStatistics) -> Tensor:
    """Return each expert's load above its fair share, over that of the layer's busiest."""
    loads = _loads(statistics)
    overloads = (loads - loads.mean(1, keepdim=True)).clamp(min=0)
    return _ratio(overloads, overloads.amax(1, keepdim=True))


def _directions(statistics: RoutingStatistics, is_pushed_down: Tensor) -> Tensor:
    """Return each expert's direction: the scaled `v`, turned just so far that its own tokens feel a push down."""
    loads = _loads(statistics)
    own_means = _ratio(statistics.input_sums, loads)
    unscaled = bias_directions(statistics)
    squared_effects = _dot(unscaled, own_means).square()
    mean_square = _ratio((loads * squared_effects).sum(1, keepdim=True), loads.sum(1, keepdim=True))
    directions = _ratio(unscaled, mean_square)

    lacking_effect = (_LEAST_EFFECT - _dot(directions, own_means)).clamp(min=0)
    turn = _ratio(lacking_effect * is_pushed_down, _dot(own_means, own_means))
    return directions.addcmul(turn, own_means)


def _mean_input(statistics: RoutingStatistics) -> Tensor:
    return _ratio(statistics.input_sums.sum(1, keepdim=True), _loads(statistics).sum(1, keepdim=True))


def _loads(statistics: RoutingStatistics) -> Tensor:
    return quantiles.loads(statistics.histograms)[..., None]


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(-1, keepdim=True)


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide, and give 0 where the denominator is 0."""
    return torch.where(denominator > 0, numerator / denominator, 0)
