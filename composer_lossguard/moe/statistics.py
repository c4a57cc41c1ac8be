"""What the balancer measures in one step: the routers' margins, and the mean of their inputs.

Only a gate's inputs are reduced as its layer runs, since they are too large to keep. The rest of the arithmetic is
done for many layers at once, because a GPU would wait for so many small kernels to be launched.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from composer_lossguard.moe import quantiles
from composer_lossguard.moe.padding import mask_for
from composer_lossguard.moe.routers import Router, Routing

# Logits are counted as soon as this many have been collected, which keeps the temporaries under about 100 MB.
_MOST_PENDING_LOGITS = 1 << 21


@dataclass(frozen=True)
class _Call:
    """What is kept of one call of a router until it is counted."""

    layer: int
    logits: Tensor
    choices: Tensor | None
    mean_input: Tensor
    """The sum of the real tokens' inputs, divided by the number of all tokens, padding included."""
    projections: Tensor
    """Each token's input, along the unit vector of `mean_input`."""


class RoutingStatistics:
    """Adds up one step's margins and inputs, for routers of the same family and shape."""

    def __init__(self, routers: list[Router], width: int, device: torch.device) -> None:
        self.routers = routers
        experts = routers[0].experts
        sizes = [experts * quantiles.BINS, width, 1]
        self.sums = torch.zeros(len(routers), sum(sizes), dtype=torch.float32, device=device)
        """Everything that is summed, with one row for each layer, so that one all-reduce carries it."""
        histograms, self._input_sums, self._projection_squares = self.sums.split(sizes, dim=1)
        self._histograms = histograms.unflatten(1, (experts, quantiles.BINS))
        self._pending: list[_Call] = []
        self._is_real: Tensor | None = None
        self._token_weights: Tensor | None = None

    def reset(self) -> None:
        self.sums.zero_()
        self._pending.clear()

    def begin_microbatch(self, is_real: Tensor | None) -> None:
        self._is_real = is_real
        self._token_weights = None

    def add(self, layer: int, routing: Routing) -> None:
        """Note one call of a router. Call it without gradients and outside autocast."""
        inputs = routing.inputs
        if self._pending and len(self._pending[0].logits) != len(inputs):
            self.count_pending()
        mean_input = self._weights_for(inputs) @ inputs
        projections = inputs @ (mean_input / mean_input.norm())
        self._pending.append(_Call(layer, routing.logits.detach(), routing.choices, mean_input, projections))
        if len(self._pending) * routing.logits.numel() >= _MOST_PENDING_LOGITS:
            self.count_pending()

    def _weights_for(self, inputs: Tensor) -> Tensor:
        """Return each token's weight in the mean: 0 for padding, or else 1 / tokens. A sum could overflow float16."""
        weights = self._token_weights
        if weights is None or len(weights) != len(inputs) or weights.dtype != inputs.dtype:
            weights = (mask_for(inputs, self._is_real) / len(inputs)).to(inputs.dtype)
            self._token_weights = weights
        return weights

    def count_pending(self) -> None:
        """Add the calls that have been noted to the sums. Call it at the end of each forward pass."""
        calls = self._pending
        if not calls:
            return
        self._pending = []
        is_real = mask_for(calls[0].logits, self._is_real)
        histograms = self._count_margins(calls, is_real)
        input_sums = self._sum_inputs(calls, is_real)
        rows = torch.cat([histograms.flatten(1), input_sums], dim=1)
        layers = torch.tensor([call.layer for call in calls]).to(rows.device, non_blocking=True)
        self.sums.index_add_(0, layers, rows)

    def _count_margins(self, calls: list[_Call], is_real: Tensor) -> Tensor:
        scores = torch.stack([call.logits for call in calls]).float()
        is_counted = is_real & scores.isfinite().all(-1)

        all_biases = [self.routers[call.layer].selection_bias for call in calls]
        biases = [bias for bias in all_biases if bias is not None]
        if biases:
            scores = scores.sigmoid() + torch.stack(biases)[:, None]

        returned_choices = [call.choices for call in calls if call.choices is not None]
        if returned_choices:
            choices = torch.stack(returned_choices)
        else:
            choices = scores.topk(self.routers[0].top_k).indices
        return quantiles.count_margins(scores, choices, is_counted)

    def _sum_inputs(self, calls: list[_Call], is_real: Tensor) -> Tensor:
        """Return each call's sum of inputs and sum of squared projections, or zeros if they are not finite."""
        input_sums = torch.stack([call.mean_input for call in calls]).float() * len(is_real)
        projections = torch.stack([call.projections for call in calls]).float()
        squares = projections.where(is_real, 0).square().sum(-1, keepdim=True)
        sums = torch.cat([input_sums, squares], dim=1)
        return sums.where(sums.isfinite().all(-1, keepdim=True), 0)

    def shifts(self) -> Tensor:
        """Return the shift of the score that would give each expert its share, as (layer, expert)."""
        return quantiles.shift_to_balance(self._histograms)

    def bias_directions(self) -> Tensor:
        """Return for each layer a vector whose dot product with a token's input is about 1, as (layer, width).

        It is the mean input, over the mean square of the inputs along it. Of the multiples of the mean, that one
        comes closest to 1 by least squares. It is 0 where nothing was counted.
        """
        directions = self._input_sums / self._projection_squares
        return directions.nan_to_num(nan=0, posinf=0, neginf=0)

    def max_load(self) -> Tensor:
        """Return the busiest expert's load over its fair share, in the worst layer."""
        loads = quantiles.loads(self._histograms)
        return (loads.amax(-1) / loads.mean(-1).clamp(min=1e-9)).max()
