"""By how much the guard has lowered the learning rate. All rates here are without `lr_scale`."""

import math
from dataclasses import dataclass

from composer_lossguard.recovery.tuning import TUNING
from composer_lossguard.reporting.stored_state import Stored
from composer_lossguard.step.restore_points import RestorePoint


@dataclass
class LRBackoff(Stored):
    """A cut scales the schedule and may cap it, so a decay keeps its shape.

    A schedule that climbs on past the cap has no shape left to keep. While it does, the rate decays towards the
    run's end instead, which in a warm-up costs next to nothing.
    """

    scale: float = 1.0
    cap: float = math.inf
    warm_up: int = 1
    warm_up_left: int = 0
    decay: float = 1.0
    scheduled: float = 0.0
    current: float = 0.0
    peak: float = 0.0
    """The highest that the current weights have been trained at."""

    @property
    def is_cut(self) -> bool:
        return self.scale < 1 or self.cap < math.inf

    def factor(self, scheduled: float) -> float:
        return self._scale_for(scheduled) * self.decay * (1 - self.warm_up_left / self.warm_up)

    def _scale_for(self, scheduled: float) -> float:
        return min(self.scale, self.cap / scheduled) if scheduled > 0 else self.scale

    def advance(self, scheduled: float, steps_left: float) -> None:
        self.current = scheduled * self.factor(scheduled)
        self.peak = max(self.peak, self.current)
        if scheduled > self.scheduled and self._scale_for(scheduled) < self.scale:
            self.decay *= 1 - 1 / (steps_left + 2)
        self.scale, self.scheduled = self._scale_for(scheduled), scheduled
        self.warm_up_left = max(0, self.warm_up_left - 1)

    def cut(self, factor: float, too_high: float | None, restored: RestorePoint, run_length: float) -> None:
        """`too_high` is a rate that has been shown to do damage. Without one, only the scale is cut."""
        self.scale *= factor
        if too_high:
            # Against the peak, because the rate at a trough of the schedule says nothing about the rest of it.
            self.cap = min(self.cap, factor * max(too_high, restored.peak_lr))
            if restored.age >= TUNING.proven_age and restored.peak_lr:
                self.cap = min(self.cap, restored.peak_lr)
        longest = min(TUNING.longest_warm_up, run_length / 4)
        self.warm_up = math.ceil(max(min(TUNING.shortest_warm_up, longest), longest - restored.age))
        self.warm_up_left = self.warm_up - 1

    def set_cut(self, scale: float = 1.0, cap: float = math.inf) -> None:
        """To take cuts back."""
        self.scale, self.cap, self.decay, self.warm_up, self.warm_up_left = scale, cap, 1.0, 1, 0
