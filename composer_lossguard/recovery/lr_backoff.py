"""By how much the guard has lowered the learning rate."""

import math
from dataclasses import dataclass, field

from composer_lossguard.utils.stored import Stored

# Weights that have had no warm-up of their own need a long one. Neither is more than a quarter of the run.
_SHORT_WARM_UP, _LONG_WARM_UP = 50, 500
_REMEMBERED = 12
_PROVEN_AGE = 40


@dataclass
class Rate(Stored):
    """A cut caps the schedule's peak. So a schedule that is still climbing levels off, and a decay keeps its shape."""

    cap: float = math.inf
    scale: float = 1.0
    warm_up: int = 1
    warm_up_left: int = 0
    at_onset: float = 0.0
    highest: float = 0.0
    peak: float = 0.0
    """The highest rate that the schedule has come down from, to `trough`."""
    trough: float = math.inf
    recent: list[float] = field(default_factory=list)
    """The latest rates, with the cut and without `lr_scale`."""

    def factor(self, scheduled: float) -> float:
        return self._scale_for(scheduled) * (1 - self.warm_up_left / self.warm_up)

    def _scale_for(self, scheduled: float) -> float:
        return min(self.scale, self.cap / scheduled) if scheduled > 0 else self.scale

    def advance(self, scheduled: float) -> None:
        self.recent = [*self.recent[1 - _REMEMBERED :], scheduled * self.factor(scheduled)]
        self.scale = self._scale_for(scheduled)
        self.warm_up_left = max(0, self.warm_up_left - 1)
        self.highest = max(self.highest, self.current)
        if self.current < self.highest / 2:
            self.peak, self.trough = self.highest, min(self.trough, self.current)

    @property
    def current(self) -> float:
        return self.recent[-1] if self.recent else 0.0

    @property
    def has_jumped(self) -> bool:
        """Faster than a warm-up climbs."""
        return any(after > 2.5 * before > 0 for before, after in zip(self.recent, self.recent[1:], strict=False))

    @property
    def has_returned(self) -> bool:
        """To a rate that the run has trained at before, as in a warm restart. The loss rises then, and falls again."""
        return 2 * self.trough < self.current <= 1.1 * self.peak

    def note_trouble(self, is_brewing: bool) -> None:
        self.at_onset = (self.at_onset or self.current) if is_brewing else 0.0

    def cut(self, factor: float, held: float, age: int, run_length: int | None) -> None:
        """From the rate at which the trouble began. The restored weights, of that `age`, took `held` well."""
        if self.current > 0:
            # A rate from the first steps of a warm-up says nothing, as it may be next to 0.
            began_at = max(min(self.current, self.at_onset or math.inf), factor**2 * self.current)
            held = max(held, factor * self.peak)  # the end of a decay says nothing either
            self.cap = min(factor * began_at, held if held and age >= _PROVEN_AGE else math.inf)
            longest = min(_LONG_WARM_UP, (run_length or math.inf) / 4)
            self.warm_up = math.ceil(max(min(_SHORT_WARM_UP, longest), longest - age))
            self.warm_up_left, self.recent, self.at_onset = self.warm_up - 1, [], 0.0
            self.highest, self.peak, self.trough = 0.0, 0.0, math.inf
