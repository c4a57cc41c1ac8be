"""The one test that decides: two sets of weights on the same microbatches, against the standard error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median, stdev

from composer_lossguard.recovery.tuning import TUNING

Losses = Sequence[float]
"""One for each microbatch, averaged over the ranks."""


def _differences(current: Losses, earlier: Losses, scale: float) -> list[float]:
    """As shares of `scale`, up to 1, so that one huge or non-finite loss cannot swell the standard error."""
    shares = [
        (now - then) / scale if math.isfinite(now) else 1.0
        for now, then in zip(current, earlier, strict=True)
        if math.isfinite(then)
    ]
    return [max(-1.0, min(1.0, share)) for share in shares] or [0.0]


def _standard_error(differences: Sequence[float]) -> float:
    """Of a single difference it is not known, and is taken to be large."""
    return stdev(differences) / math.sqrt(len(differences)) if differences[1:] else 10 * TUNING.least_damage


@dataclass(frozen=True)
class Comparison:
    """Losses on `old` microbatches, from before a symptom, and on `new` ones, from since."""

    scale: float
    trained_old: Losses
    """What each had when it was trained on, which was before the weights had seen it."""
    trained_new: Losses
    current_old: Losses
    current_new: Losses
    earlier_old: Losses | None = None
    """With a restore point's weights. Without these, the weights of each old microbatch's own time stand in."""
    earlier_new: Losses | None = None
    drift: float = 0.0
    """How far the restore point's weights are from the loss that they once had on one and the same microbatch."""

    @property
    def differences(self) -> list[float]:
        if self.earlier_old is None or self.earlier_new is None:
            return _differences(self.current_old, self.trained_old, self.scale)
        return _differences([*self.current_old, *self.current_new], [*self.earlier_old, *self.earlier_new], self.scale)

    @property
    def damage(self) -> float:
        """By what share the current weights are worse."""
        return fmean(self.differences)

    @property
    def standard_error(self) -> float:
        return _standard_error(self.differences)

    @property
    def is_worse(self) -> bool:
        return self.damage > max(TUNING.least_damage, TUNING.standard_errors * self.standard_error)

    @property
    def is_better(self) -> bool:
        return self.damage < -self.standard_error

    @property
    def is_like_for_like(self) -> bool:
        """Weights also forget data that no longer comes, and then going back gains nothing on the data that does."""
        on_new = _differences(self.current_new, self.earlier_new, self.scale) if self.earlier_new else [math.inf]
        return fmean(on_new) > self.damage / 4 and not self.has_objective_changed

    @property
    def gap(self) -> float:
        """By what share the new microbatches' loss was higher in training than it is in the probe."""
        return median(_differences(self.trained_new, self.current_new, self.scale))

    @property
    def has_objective_changed(self) -> bool:
        """Whether training and the probe, or then and now, differ by more than the weights do."""
        return max(abs(self.drift) / self.scale, self.gap) > self.damage

    def shows_memorisation(self, gap_before_update: float) -> bool:
        """A large model memorises each batch, and then looks good on it however damaged it is."""
        return abs(gap_before_update) / self.scale < self.gap / 2

    def without_memorisation(self, gap_before_update: float) -> "Comparison":
        """If the gap opens only with the update, the losses from training stand for the current weights."""
        if not self.shows_memorisation(gap_before_update):
            return self
        earlier: Losses | None = None if self.earlier_old is None else []
        return replace(self, trained_old=[], current_old=[], earlier_old=earlier, current_new=self.trained_new)

    def on_old_data(self) -> "Comparison":
        return replace(self, trained_new=[], current_new=[], earlier_new=[])

    def figures(self) -> dict[str, float]:
        """For the record."""
        losses = {
            "current_on_new": self.current_new,
            "earlier_on_new": self.earlier_new,
            "current_on_old": self.current_old,
            "earlier_on_old": self.earlier_old or self.trained_old,
        }
        means = {name: sum(values) / len(values) for name, values in losses.items() if values}
        return {**means, "standard_error": self.standard_error * self.scale}
