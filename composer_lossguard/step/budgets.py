"""Counts steps, and says when too many have been skipped."""

import math
from dataclasses import dataclass, field

from composer_lossguard.options.sections import GuardOptions
from composer_lossguard.reporting.causes import Action, Cause
from composer_lossguard.step.evidence import Decision, Evidence
from composer_lossguard.utils.stored import Stored

# Losing this share of the rows over a whole tally is no longer rare bad data.
_LOUD_SHARE, _TALLY_STEPS = 0.05, 50


@dataclass
class Budgets(Stored):
    steps: int = 0
    """Steps judged. Unlike Composer's clock it is never reset."""
    steps_taken: int = 0
    skipped_total: int = 0
    dropped_rows_total: int = 0
    consecutive_skips: int = 0
    budget_skips: list[int] = field(default_factory=list)
    nonfinite_streak: int = 0
    noise_streak: int = 0
    tallied_rows: int = 0
    tallied_drops: int = 0
    has_said_share: bool = False

    def overdraft(self, options: GuardOptions, window: int) -> str | None:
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
        if evidence.is_noise or decision.action is not Action.SKIP:
            self.noise_streak = (self.noise_streak + 1) * evidence.is_noise
        self.tallied_rows += evidence.rows
        self.tallied_drops += evidence.dropped_rows
        self.steps += 1

    def lasting_drop_share(self) -> float | None:
        """The share of rows that were dropped, when it has just become alarming."""
        if self.steps % _TALLY_STEPS:
            return None
        share, said = self.tallied_drops / max(self.tallied_rows, 1), self.has_said_share
        self.tallied_rows = self.tallied_drops = 0
        self.has_said_share = share > _LOUD_SHARE / (2 if said else 1)
        return share if self.has_said_share and not said else None

    def clear(self) -> None:
        self.consecutive_skips, self.budget_skips, self.nonfinite_streak = 0, [], 0
