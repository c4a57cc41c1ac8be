"""The routers of one shape, which the balancer counts and shifts together. Nearly every model has one such group."""

import torch
from torch import Tensor

from composer_lossguard.libraries import fsdp
from composer_lossguard.libraries.ranks import Ranks
from composer_lossguard.moe.blocks import Gate, Slot
from composer_lossguard.moe.gate_update import selection_bias_shifts, shifts_and_directions
from composer_lossguard.moe.routers import Router
from composer_lossguard.moe.statistics import RoutingStatistics
from composer_lossguard.moe.trained_gates import Stack


class RouterGroup:
    """Routers with the same number of experts and width. Either all of them have a selection bias, or none has."""

    def __init__(
        self,
        routers: dict[Gate, Router],
        trained: set[Gate],
        pieces: dict[str, fsdp.Piece],
        bias_slots: dict[str, Slot],
        ranks: Ranks,
    ) -> None:
        """`pieces` holds this rank's piece of each parameter, by name. Any other selection bias is a buffer."""
        self.gates = list(routers)
        experts = self.gates[0].experts
        width = self.gates[0].width
        self.statistics = RoutingStatistics(len(routers), experts, width, ranks.device)

        weights = {}
        biases = {}
        transposed = set()
        self._bias_buffers: dict[int, Slot] = {}
        for layer, (gate, router) in enumerate(routers.items()):
            if gate in trained:
                weights[layer] = pieces[gate.name]
                if router.bias_name in pieces:
                    biases[layer] = pieces[router.bias_name]
                elif router.bias_name is not None:
                    self._bias_buffers[layer] = bias_slots[router.bias_name]
                if not router.has_expert_rows:
                    transposed.add(layer)
        self.weights = Stack((len(routers), experts, width), weights, ranks, transposed) if weights else None
        """The gates that the optimizer trains, or None if there are none."""
        biases |= self._buffer_pieces()
        self._biases = Stack((len(routers), experts, 1), biases, ranks) if biases else None

    def _buffer_pieces(self) -> dict[int, fsdp.Piece]:
        return {layer: fsdp.Piece.of_buffer(slot.name, slot.tensor) for layer, slot in self._bias_buffers.items()}

    def before_update(self) -> None:
        if self.weights is not None:
            self.statistics.gate_changes.copy_(self.weights.local_share().neg_())

    def after_update(self) -> None:
        if self.weights is not None:
            self.statistics.gate_changes.add_(self.weights.local_share())
        if self._biases is not None:
            self._biases.pieces.update(self._buffer_pieces())  # The model may have bound another tensor.
            self.statistics.biases.copy_(self._biases.local_share())

    def level(self, rate: float) -> Tensor:
        """Move each expert towards its fair share, by the all-reduced statistics. Return the largest shift."""
        if self.weights is None:
            return torch.zeros((), device=self.statistics.sums.device)
        if self._biases is None:
            shifts, directions = shifts_and_directions(self.statistics, rate)
            self.weights.add_(shifts * directions)
        else:
            shifts = selection_bias_shifts(self.statistics, rate)
            self._biases.add_(shifts - self._offsets(shifts))
        return shifts.abs().max()

    def _offsets(self, shifts: Tensor) -> Tensor:
        """Return each shifted bias's least value. Subtracting it keeps the bias near 0, where bfloat16 is finest.

        A common offset changes no choice while the biased scores stay above 0, which DeepSeek gives to unchosen groups.
        """
        least = (self.statistics.biases + shifts).amin(1, keepdim=True)
        return least.where(shifts.any(1, keepdim=True), 0)  # A router that is not trained keeps its bias as it is.
