"""`flat_loss`: a loss term that does not move, or a loss that stays where a uniform guess would put it."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from statistics import fmean, stdev
from typing import Any

from composer_lossguard.checks.health.base import Monitor, MonitoredRun, TakenStep
from composer_lossguard.libraries.model_heads import token_classes
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Incident

# A term has moved if its range is wider than this many rounding steps of its dtype, and than this share of its value.
_ROUNDING_STEPS = 2
_MIN_RELATIVE_RANGE = 1e-4
# A term this close to 0 is switched off or fully learnt, and may rightly stay there.
_NEAR_ZERO = 1e-6
# The mean of the loss is uncertain by this many standard errors, and by at least this share of a uniform guess's loss.
_STANDARD_ERRORS = 3
_MIN_RELATIVE_MARGIN = 0.002
# A loss may be up to this multiple of a uniform guess's, and still count as equal to it.
_MAX_OVER_CHANCE = 1.03


class FlatLoss(Monitor):
    """Follows the range of each term, and the latest totals."""

    cause = Cause.FLAT_LOSS
    section = "flat_loss"

    def __init__(self, run: MonitoredRun, memory: Any) -> None:
        super().__init__(run, memory)
        self._totals: deque[float] = deque(maxlen=run.window)
        self._ranges: dict[str, tuple[float, float]] = {}

    def after_step(self, step: TakenStep) -> Iterator[Incident]:
        self._totals.append(step.terms["total"])
        for name, value in step.terms.items():
            low, high = self._ranges.get(name, (value, value))
            self._ranges[name] = (min(low, value), max(high, value))
        if not step.is_due or step.count < self.run.window:
            return

        # These two may differ between ranks. All ranks use rank 0's, so that they report alike.
        local_values = (step.trained_terms, token_classes(step.outputs))
        trained_terms, vocabulary_size = self.run.ranks.broadcast(local_values)
        if vocabulary_size and not step.is_warming_up:
            yield from self._check_for_uniform_guess(vocabulary_size)
        yield from self._check_for_flat_terms(trained_terms, step.count)

    def _check_for_uniform_guess(self, vocabulary_size: int) -> Iterator[Incident]:
        """Yield an incident if the total is at the loss of a uniform guess, and has stopped falling."""
        if self.run.ignores("total") or not all(map(math.isfinite, self._totals)):
            return
        totals = list(self._totals)
        quarter = self.run.window // 4
        latest = totals[-quarter:]
        earlier = totals[-2 * quarter : -quarter]

        level = fmean(latest)
        chance = math.log(vocabulary_size)
        margin = max(_STANDARD_ERRORS * stdev(latest) / math.sqrt(quarter), _MIN_RELATIVE_MARGIN * chance)
        is_at_chance = chance - margin < level < _MAX_OVER_CHANCE * chance
        has_stalled = fmean(earlier) - level < margin
        if is_at_chance and has_stalled:
            problem = f"sits at the log of the vocabulary of {vocabulary_size}, as a uniform guess would"
            advice = "Look for weights that start at zero, as in norm layers, and for labels unrelated to the inputs."
            yield self._incident("total", level, problem, advice)

    def _check_for_flat_terms(self, trained_terms: Mapping[str, float], steps: int) -> Iterator[Incident]:
        """Yield an incident for each trained term that has moved by no more than rounding since the fit began."""
        for name, rounding_step in trained_terms.items():
            low, high = self._ranges.get(name, (0.0, 0.0))
            tolerance = max(_MIN_RELATIVE_RANGE, _ROUNDING_STEPS * rounding_step) * abs(high)
            is_flat = abs(high) > _NEAR_ZERO and high - low <= tolerance
            if is_flat and not self.run.ignores(name):
                advice = f"Check that {name!r} depends on the weights, and that nothing normalises it to a constant."
                yield self._incident(name, high, f"has not moved in {steps} steps", advice)

    def _incident(self, term: str, level: float, problem: str, advice: str) -> Incident:
        text = f"loss term {term!r} is {level:.5g}, and {problem}"
        return Incident(self.cause, text, details=[{"term": term, "value": level}], advice=advice)
