"""Compares the current weights with earlier ones on the same data."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from composer_lossguard.monitors.signs import thinned
from composer_lossguard.recovery.blame import needs_earlier_weights
from composer_lossguard.step.evidence import Comparison, Suspicion, Symptom
from composer_lossguard.step.probe import Probe
from composer_lossguard.utils.batches import copy_to_host


@dataclass(frozen=True)
class Reference:
    """A microbatch, and the loss that the weights of its time had on it before they were trained on it."""

    step: int
    microbatch: Any
    loss: float


class Experiments:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._references: list[Reference] = []

    def latest_reference(self, step: int) -> tuple[float, float]:
        """How many steps ago it was measured, and its loss."""
        return (
            (step - self._references[-1].step, self._references[-1].loss) if self._references else (math.inf, math.nan)
        )

    def measure_reference(self, step: int, microbatch: Any) -> Reference | None:
        loss = self._probe.loss([microbatch])
        return Reference(step, copy_to_host(microbatch), loss) if loss is not None and math.isfinite(loss) else None

    def keep(self, reference: Reference) -> None:
        self._references = thinned([*self._references, reference], lambda kept: kept.step)

    def forget(self) -> None:
        self._references = []

    def compare(
        self,
        suspicion: Suspicion,
        old_data_from: int,
        microbatches: Sequence[Any],
        earlier_weights: Callable[[], AbstractContextManager[None]] | None,
    ) -> Comparison:
        reference = next((x for x in reversed(self._references) if x.step <= old_data_from), None)
        is_told_by_old_data = reference and suspicion.symptom is Symptom.STALL
        seen = Comparison(current_on_new=None if is_told_by_old_data else self._probe.loss(microbatches))
        if reference and suspicion.symptom is not Symptom.STUCK:
            seen = replace(seen, current_on_old=self._probe.loss([reference.microbatch]), earlier_on_old=reference.loss)
        if earlier_weights and needs_earlier_weights(suspicion, seen):
            with earlier_weights():
                seen = replace(seen, earlier_on_new=self._probe.loss(microbatches))
        return seen
