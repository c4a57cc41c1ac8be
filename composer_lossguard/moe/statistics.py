"""What the balancer measures in one step: the routers' margins and inputs, and what the optimizer did to the gates.

Only a gate's inputs are reduced as its layer runs, since they are too large to keep. The rest of the arithmetic is
done for many calls at once, because a GPU would wait for so many small kernels to be launched.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from composer_lossguard.moe import quantiles
from composer_lossguard.moe.padding import is_counted
from composer_lossguard.moe.routers import Routing

# Calls are counted as soon as they hold this many values, which keeps the temporaries under about 100 MB.
_MOST_PENDING_VALUES = 1 << 21


@dataclass(frozen=True, slots=True)
class _Call:
    """What is kept of one call of a router until it is counted."""

    layer: int
    scores: Tensor
    choices: Tensor
    is_real: Tensor | None
    input_sums: Tensor
    """The sum of each expert's inputs, divided by the number of all tokens, as (expert, width)."""


class RoutingStatistics:
    """Adds up one step's margins and inputs, for some routers of the same shape."""

    def __init__(self, layers: int, experts: int, width: int, device: torch.device) -> None:
        sizes = [experts * quantiles.BINS, experts * width, experts * width, experts, 2]
        self.sums = torch.zeros(layers, sum(sizes), dtype=torch.float32, device=device)
        """Everything that is summed, with one row for each layer, so that one all-reduce carries it."""
        histograms, input_sums, gate_changes, biases, self._lr_sums = self.sums.split(sizes, dim=1)
        self.histograms = histograms.unflatten(1, (experts, quantiles.BINS))
        self.input_sums = input_sums.unflatten(1, (experts, width))
        """The sum of the inputs of the tokens that chose each expert, as (layer, expert, width)."""
        self.gate_changes = gate_changes.unflatten(1, (experts, width))
        """What the optimizer has added to the gates, as (layer, expert, width)."""
        self.biases = biases.unsqueeze(-1)
        """The whole selection biases, which FSDP may have sharded, as (layer, expert, 1)."""
        self._pending: list[_Call] = []
        self._choice_weights: tuple[Tensor | None, Tensor] | None = None
        """The latest mask of real tokens, and the weights that were made from it."""

    def reset(self) -> None:
        self.sums.zero_()
        self._pending.clear()

    def add(self, layer: int, routing: Routing) -> None:
        """Note one call of a router. Call it without gradients and outside autocast."""
        if self._pending and not _can_be_stacked(self._pending[0], routing):
            self.count_pending()
        inputs = routing.inputs
        weights = inputs.new_zeros(routing.scores.shape).scatter_(1, routing.choices, self._weights_for(routing))
        input_sums = weights.T @ inputs
        self._pending.append(_Call(layer, routing.scores.detach(), routing.choices, routing.is_real, input_sums))
        if len(self._pending) * (weights.numel() + input_sums.numel()) >= _MOST_PENDING_VALUES:
            self.count_pending()

    def _weights_for(self, routing: Routing) -> Tensor:
        """Return each choice's weight: 0 for padding, or else 1 / tokens. A plain sum could overflow float16."""
        inputs = routing.inputs
        if self._choice_weights is not None:
            is_real, weights = self._choice_weights
            if is_real is routing.is_real and weights.shape == routing.choices.shape and weights.dtype == inputs.dtype:
                return weights

        token_weights = inputs.new_full((len(inputs),), 1 / len(inputs))
        if routing.is_real is not None:
            token_weights *= routing.is_real
        weights = token_weights[:, None].expand(routing.choices.shape)
        self._choice_weights = (routing.is_real, weights)
        return weights

    def count_pending(self) -> None:
        """Add the calls that have been noted to the sums. Call it at the end of each forward pass."""
        calls = self._pending
        if not calls:
            return
        self._pending = []
        layers = torch.tensor([call.layer for call in calls]).to(self.sums.device, non_blocking=True)
        scores = torch.stack([call.scores for call in calls]).float()
        choices = torch.stack([call.choices for call in calls])
        histograms = quantiles.count_margins(scores, choices, is_counted(scores, calls[0].is_real))
        self.histograms.index_add_(0, layers, histograms)
        input_sums = torch.stack([call.input_sums for call in calls]).float()
        self.input_sums.index_add_(0, layers, input_sums.nan_to_num_(0, 0, 0), alpha=scores.shape[1])

    def add_learning_rates(self, rates: list[float], is_taken: bool | Tensor) -> None:
        """Note the rate at which this rank has trained each gate, or 0 where it has trained no part of one."""
        rates_and_counts = torch.tensor([(rate, rate > 0) for rate in rates])
        self._lr_sums += is_taken * rates_and_counts.to(self.sums.device, non_blocking=True)

    def learning_rates(self) -> Tensor:
        """Return the rate at which each gate has been trained, or 0 if no rank has trained it."""
        rate_sums, ranks = self._lr_sums.unbind(1)
        return rate_sums / ranks.clamp(min=1)

    def max_load(self) -> Tensor:
        """Return the busiest expert's load over its fair share, in the worst layer."""
        loads = quantiles.loads(self.histograms)
        return (loads.amax(-1) / loads.mean(-1).clamp(min=1e-9)).max()


def _can_be_stacked(call: _Call, routing: Routing) -> bool:
    return call.choices.shape == routing.choices.shape and call.is_real is routing.is_real
