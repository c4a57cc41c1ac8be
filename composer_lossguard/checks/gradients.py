"""The global gradient norm under any layout, and which gradients are not finite."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from composer import State
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.utils import get_total_norm

from composer_lossguard.agreement.ranks import Ranks
from composer_lossguard.base.tensors import is_plain, local_values, nonfinite, outside_model
from composer_lossguard.host import fsdp
from composer_lossguard.host.composer import composer_model
from composer_lossguard.host.torch import clean_name, float32_norms


@dataclass(frozen=True)
class Measurement:
    square: Tensor
    """This rank's part of the squared global norm: summed over the ranks, each value counts once."""
    clipping_norm: Tensor | None
    """The very tensor that norm clipping would compute, when the layout makes the two the same."""


@dataclass(frozen=True)
class Inspection:
    details: list[dict[str, Any]]
    in_replica: bool
    """Whether a bad gradient is one that other ranks hold a copy of."""
    square: float
    """As in Measurement, but free of overflow."""


class GradientCheck:
    def __init__(self, state: State, ranks: Ranks) -> None:
        self._model = composer_model(state)
        self._ranks = ranks
        self._outside_model = outside_model(self._model, state.optimizers)

    @cached_property
    def _flat_shards(self) -> dict[int, int]:
        return fsdp.flat_shards(self._model)

    def parameters(self) -> list[Tensor]:
        return [*self._model.parameters(), *self._outside_model]

    def _shards(self, parameter: Tensor) -> int:
        gradient = parameter.grad
        return fsdp.mesh_shards(gradient) if isinstance(gradient, DTensor) else self._flat_shards.get(id(parameter), 1)

    def measure(self) -> Measurement:
        """One pass over the gradients, with no host sync. A NaN or inf anywhere makes `square` non-finite."""
        groups: dict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)
        is_shareable = not (self._flat_shards or self._outside_model)
        for parameter in self.parameters():
            gradient = parameter.grad
            if gradient is None:
                continue
            shards = self._shards(parameter)
            if not is_plain(gradient):
                is_shareable = False
                gradient = local_values(_summed(gradient))
            groups[shards, gradient.dtype].append(gradient)
        square = torch.zeros((), dtype=self._ranks.wide, device=self._ranks.device)
        for (shards, dtype), gradients in groups.items():
            if dtype.itemsize < 4:
                is_shareable = False
                gradients = list(float32_norms(gradients))
            norm = get_total_norm(gradients)
            square += norm.to(square).square() * (shards / self._ranks.count)
        return Measurement(square, norm if is_shareable and len(groups) == 1 else None)

    def inspect(self) -> Inspection:
        """The slow and exact look, for when the norm is not finite. Huge finite gradients can do that too."""
        named: list[tuple[str, Tensor]] = [*self._model.named_parameters()]
        named += [(f"optimizer parameter {index}", p) for index, p in enumerate(self._outside_model)]
        pieces, shards = [], {}
        for name, parameter in named:
            if parameter.grad is not None:
                for piece, values in fsdp.named_pieces(name, parameter, local_values(parameter.grad)):
                    pieces.append((clean_name(piece), values))
                    shards[clean_name(piece)] = self._shards(parameter)
        if bad := nonfinite(pieces):
            details = [{"parameter": name, "value": kind} for name, kind in bad]
            return Inspection(details, any(shards[name] == 1 for name, _ in bad), torch.nan)
        norms = ((name, float(torch.linalg.vector_norm(x.abs(), dtype=self._ranks.wide))) for name, x in pieces)
        return Inspection([], False, sum(norm * norm * shards[name] for name, norm in norms) / self._ranks.count)


def _summed(gradient: Tensor) -> Tensor:
    """Complete a DTensor gradient of which each rank holds only a summand."""
    if isinstance(gradient, DTensor) and any(how.is_partial() for how in gradient.placements):
        return gradient.redistribute(
            placements=[Replicate() if how.is_partial() else how for how in gradient.placements]
        )
    return gradient
