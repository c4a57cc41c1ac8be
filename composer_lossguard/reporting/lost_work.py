"""Counts what skips, dropped rows and rollbacks have cost, in steps, samples, tokens and seconds."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from composer_lossguard.reporting.stored_state import Stored

UNITS = ("steps", "samples", "tokens", "seconds")


def _zeros() -> list[float]:
    return [0.0] * len(UNITS)


@dataclass
class LostWork(Stored):
    """The run's work so far, split into what is kept and what is lost. Each list has an amount for each of UNITS."""

    kept: list[float] = field(default_factory=_zeros)
    """The work that has gone into the current weights."""
    lost: list[float] = field(default_factory=_zeros)

    @property
    def tokens_a_step(self) -> float:
        """The mean number of tokens in a step that was kept."""
        tokens = self.kept[UNITS.index("tokens")]
        steps = self.kept[UNITS.index("steps")]
        return tokens / max(steps, 1)

    def count_step(self, work: Sequence[float], is_kept: bool, dropped_share: float) -> None:
        """Add one step's work. A step that was taken without some of its rows loses that share of its data."""
        kept = []
        lost = []
        for index, unit in enumerate(UNITS):
            if not is_kept:
                lost_share = 1.0
            elif unit in ("samples", "tokens"):
                lost_share = dropped_share
            else:
                lost_share = 0.0
            kept.append(self.kept[index] + (1 - lost_share) * work[index])
            lost.append(self.lost[index] + lost_share * work[index])
        # Restore points refer to the old lists, so those must not change.
        self.kept = kept
        self.lost = lost

    def go_back_to(self, kept: Sequence[float]) -> None:
        """Count the work since a restore point as lost. `kept` is the value that `self.kept` had there."""
        if not kept:
            return  # A restore point from an older release did not record it.
        amounts = zip(self.lost, self.kept, kept, strict=True)
        self.lost = [lost + kept_now - kept_then for lost, kept_now, kept_then in amounts]
        self.kept = list(kept)
