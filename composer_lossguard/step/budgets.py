"""Counts steps, and says when too many have been skipped."""

import math
from dataclasses import dataclass, field

from composer_lossguard.options.sections import GuardOptions
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.step.evidence import Decision, Evidence
from composer_lossguard.utils.stored import Stored

# Losing this share of the rows over so many steps is no longer rare bad data.
_ALARMING_SHARE, _RECENT_STEPS = 0.05, 50


@dataclass
class Budgets(Stored):
    """Counts of the steps and rows that were taken and lost."""

    steps: int = 0
    """Steps judged. Unlike Composer's clock it is never reset."""
    steps_taken: int = 0
    skipped_total: int = 0
    dropped_rows_total: int = 0
    consecutive_skips: int = 0
    budget_skips: list[int] = field(default_factory=list)
    nonfinite_streak: int = 0
    recent_rows: int = 0
    recent_drops: int = 0
    has_reported_drops: bool = False

    def exceeded_limit(self, options: GuardOptions, window: int) -> str | None:
        """Which budget one more skip would exceed."""
        if (in_a_row := self.consecutive_skips + 1) > options.max_consecutive_skips:
            return f"{in_a_row} bad steps in a row exceed max_consecutive_skips ({options.max_consecutive_skips})"
        allowed = max(options.max_consecutive_skips, math.floor(options.max_skip_fraction * window + 1e-9))
        if (skips := len(self._within(window)) + 1) > allowed:
            return f"{skips} bad steps in {window} exceed max_skip_fraction ({options.max_skip_fraction})"
        return None

    def trouble_began(self, options: GuardOptions) -> int:
        """The first of the skips that have spent a budget."""
        in_a_row = self.consecutive_skips > options.max_consecutive_skips
        return self.budget_skips[-self.consecutive_skips if in_a_row else 0 :][0]

    def _within(self, window: int) -> list[int]:
        return [step for step in self.budget_skips if step > self.steps - window]

    def count(self, evidence: Evidence, decision: Decision, window: int) -> None:
        cause = decision.cause
        if decision.action.abandons_step:
            self.skipped_total += 1
            if cause is not Cause.SPIKE:
                self.budget_skips = [*self._within(window), self.steps]
                self.consecutive_skips += 1
        elif not decision.overflow:
            self.steps_taken += 1
            self.consecutive_skips = 0
            self.dropped_rows_total += evidence.dropped_rows
        if cause in (None, Cause.SPIKE):
            self.nonfinite_streak = 0
        elif cause and cause.traits.is_nonfinite:
            self.nonfinite_streak += 1
        self.recent_rows += evidence.rows
        self.recent_drops += evidence.dropped_rows
        self.steps += 1

    def lasting_drop_share(self) -> float | None:
        """The share of rows that were dropped, when it has just become alarming."""
        if self.steps % _RECENT_STEPS:
            return None
        share, was_reported = self.recent_drops / max(self.recent_rows, 1), self.has_reported_drops
        self.recent_rows = self.recent_drops = 0
        self.has_reported_drops = share > _ALARMING_SHARE / (2 if was_reported else 1)
        return share if self.has_reported_drops and not was_reported else None

    def clear(self) -> None:
        self.consecutive_skips, self.budget_skips, self.nonfinite_streak = 0, [], 0
