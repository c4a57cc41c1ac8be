"""One pass over the gradients: their global norm under any layout, which are bad, and clipping that reuses it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from composer import Algorithm
from composer.algorithms import GradientClipping
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.utils import clip_grads_with_norm_

from composer_lossguard.core.records import Attempt
from composer_lossguard.libraries import fsdp
from composer_lossguard.libraries.algorithms import InjectedAlgorithm
from composer_lossguard.libraries.torch import clean_name, norms
from composer_lossguard.libraries.train_state import TrainState
from composer_lossguard.reporting.incidents import Detail
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.tensors import bounds, local_values, nonfinite


@dataclass(frozen=True)
class Measurement:
    """This rank's gradient norm, on the device."""

    square: Tensor
    """This rank's part of the squared global norm: summed over the ranks, each value counts once."""
    clipping_norm: Tensor | None
    """The very tensor that norm clipping would compute, when the layout makes the two the same."""


@dataclass(frozen=True)
class Inspection:
    """Which of this rank's gradients are not finite."""

    details: list[Detail]
    in_replica: bool = False
    """Whether a bad gradient is one that other ranks hold a copy of."""
    square: float = 0.0
    """As in Measurement, but free of overflow."""


class GradientCheck:
    """Measures this rank's gradients."""

    def __init__(self, train_state: TrainState, rank_count: int, zero: Tensor) -> None:
        """`zero` has the device and the type of the sum."""
        self._train_state, self._rank_count, self._zero = train_state, rank_count, zero
        self._flat_shards = fsdp.flat_shards(train_state.model)
        self.largest_safe = min(map(_largest_safe, train_state.groups), default=math.inf)
        """Below this norm no gradient can overflow the optimizer's state."""
        self.count = 0
        """How many parameters had a gradient."""

    def _shards(self, parameter: Tensor) -> int:
        gradient = parameter.grad
        return fsdp.mesh_shards(gradient) if isinstance(gradient, DTensor) else self._flat_shards.get(id(parameter), 1)

    def measure(self) -> Measurement:
        """One pass over the gradients, with no host sync. A NaN or inf anywhere makes `square` non-finite."""
        groups: dict[tuple[int, torch.dtype, bool], list[Tensor]] = defaultdict(list)
        flat_shards = self._flat_shards
        is_shareable = not (flat_shards or self._train_state.outside_parameters)
        for parameter in self._train_state.parameters():
            if (gradient := parameter.grad) is None:
                continue
            shards = flat_shards.get(id(parameter), 1) if flat_shards else 1
            if type(gradient) is not Tensor or gradient.is_sparse:
                is_shareable, shards = False, self._shards(parameter)
                gradient = local_values(_summed(gradient))
            groups[shards, gradient.dtype, gradient.is_cpu].append(gradient)
        self.count = sum(map(len, groups.values()))
        square = self._zero
        for (shards, dtype, _), gradients in groups.items():
            is_shareable &= dtype.itemsize >= 4
            norm = torch.linalg.vector_norm(norms(gradients))
            on_device = norm.to(square.device)
            square = square.addcmul(on_device, on_device, value=shards / self._rank_count)
        return Measurement(square, norm if is_shareable and len(groups) == 1 else None)

    def _pieces(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Name, parameter and this rank's part of each gradient."""
        named: list[tuple[str, Tensor]] = [*self._train_state.model.named_parameters()]
        outside = self._train_state.outside_parameters
        named += [(f"optimizer parameter {index}", p) for index, p in enumerate(outside)]
        for name, parameter in named:
            if parameter.grad is not None:
                for piece, values in fsdp.named_pieces(name, parameter, local_values(parameter.grad)):
                    yield clean_name(piece), parameter, values

    def inspect(self) -> Inspection:
        """The slow and exact look, for when the norm is not finite. Huge finite gradients can do that too."""
        pieces = [(name, values) for name, _, values in self._pieces()]
        shards = {name: self._shards(parameter) for name, parameter, _ in self._pieces()}
        if bad := nonfinite(pieces):
            details = [{"parameter": name, "value": kind} for name, kind in bad]
            return Inspection(details, any(shards[name] == 1 for name, _ in bad), torch.nan)
        squares = (shards[name] * _exact_square(values) for name, values in pieces)
        return Inspection([], False, sum(squares) / self._rank_count)

    def too_large(self) -> list[Detail]:
        """The gradients, as clipping has left them, whose squares the optimizer cannot hold."""
        limits = {
            p: _largest_safe({**group, "params": [p]}) for group in self._train_state.groups for p in group["params"]
        }
        pieces = [*self._pieces()]
        peaks = (max(-low, high) for low, high in bounds([values for *_, values in pieces]))
        return [
            {"parameter": name, "value": f"{peak:.3g}", "hint": "its square would overflow the optimizer's state"}
            for (name, parameter, _), peak in zip(pieces, peaks, strict=True)
            if peak >= limits.get(parameter, math.inf)
        ]


def _exact_square(values: Tensor) -> float:
    """In slices, because a float64 copy of a whole gradient might not fit."""
    slices = values.reshape(-1).split(1 << 20)
    return sum(float(torch.linalg.vector_norm(x.abs().cpu(), dtype=torch.float64)) ** 2 for x in slices)


def _largest_safe(group: dict[str, Any]) -> float:
    """Optimizers with an `eps` keep the squares of gradients, which they compute in at least float32."""
    if "eps" not in group:
        return math.inf
    weight = 1 - float(group["betas"][1]) if "betas" in group else 1
    types = {parameter.dtype for parameter in group["params"] if parameter.is_floating_point()}
    limits = [torch.finfo(x).max / (weight if x is torch.float16 and weight else 1) for x in types]
    return math.sqrt(min(limits, default=math.inf))


def _summed(gradient: Tensor) -> Tensor:
    """Complete a DTensor gradient of which each rank holds only a summand."""
    if isinstance(gradient, DTensor) and any(how.is_partial() for how in gradient.placements):
        return gradient.redistribute(
            placements=[Replicate() if how.is_partial() else how for how in gradient.placements]
        )
    return gradient


def share_gradient_pass(
    patches: Patches,
    algorithms: Sequence[Algorithm],
    parameters: Callable[[], list[Tensor]],
    current: Callable[[], Attempt],
) -> None:
    def clip(algorithm: GradientClipping, can_share: bool, apply: Callable[..., Any], *args: Any) -> None:
        attempt, threshold = current(), algorithm.clipping_threshold
        if attempt.is_backward_skipped:
            return  # there may be no gradient at all, which value clipping crashes on
        if not can_share or algorithm.clipping_type != "norm" or attempt.clipping_norm is None:
            apply(*args)
        # Safely below the threshold torch multiplies every gradient by exactly 1, and that pass can go too.
        elif not attempt.local_norm + 1e-6 < 0.999 * threshold:
            clip_grads_with_norm_(parameters(), threshold, attempt.clipping_norm)

    for index, algorithm in enumerate(algorithms):
        if isinstance(algorithm, GradientClipping):
            # These run between the verdict and the clipping. Of Composer's own, no other touches gradients.
            between = [other for other in algorithms[index + 1 :] if not isinstance(other, InjectedAlgorithm)]
            is_undisturbed = all(
                type(other).__module__.startswith("composer.") and not isinstance(other, GradientClipping)
                for other in between
            )
            patches.wrap(
                algorithm, "apply", partial(clip, algorithm, is_undisturbed and type(algorithm) is GradientClipping)
            )
