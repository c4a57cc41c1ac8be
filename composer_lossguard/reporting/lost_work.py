"""What the guard's skips and rollbacks have cost, in steps, samples, tokens and seconds."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from composer_lossguard.reporting.stored_state import Stored

UNITS = ("steps", "samples", "tokens", "seconds")


def _zeros() -> list[float]:
    return [0.0] * len(UNITS)


@dataclass
class LostWork(Stored):
    """Each list has one amount for each of UNITS."""

    kept: list[float] = field(default_factory=_zeros)
    """The work that is in the current weights."""
    lost: list[float] = field(default_factory=_zeros)

    @property
    def tokens_a_step(self) -> float:
        return self.kept[UNITS.index("tokens")] / max(self.kept[0], 1)

    def count_step(self, work: Sequence[float], is_kept: bool, dropped_share: float) -> None:
        lost_shares = (0, dropped_share, dropped_share, 0) if is_kept else (1, 1, 1, 1)
        self.lost = [x + share * y for x, y, share in zip(self.lost, work, lost_shares, strict=True)]
        self.kept = [x + (1 - share) * y for x, y, share in zip(self.kept, work, lost_shares, strict=True)]

    def go_back_to(self, kept: Sequence[float]) -> None:
        """`kept` is as it was at the restore point. One from an older release does not know, and has none."""
        if kept:
            self.lost = [x + now - then for x, now, then in zip(self.lost, self.kept, kept, strict=True)]
            self.kept = list(kept)
