"""`flat_loss`: a loss term that does not move, or a loss that stays where a uniform guess would put it."""

import math
from collections import deque
from collections.abc import Iterator
from statistics import fmean, stdev
from typing import Any

from composer_lossguard.health.base import Monitor, MonitoredRun, TakenStep
from composer_lossguard.libraries.transformers import logits_of
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Incident

# A term has moved if its range is wider than this many of its type's rounding steps, and than this share.
_ROUNDING_STEPS, _LEAST_SHARE = 2, 1e-4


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
            self._ranges[name] = min(low, value), max(high, value)
        if not step.is_due or step.count < self.run.window:
            return
        logits = logits_of(step.outputs)
        own = step.trained_terms, logits.shape[-1] if logits is not None and logits.ndim == 3 else None
        trained_terms, vocabulary = self.run.ranks.broadcast(own)
        if vocabulary and not step.is_warming_up and (level := self._level_at_chance(math.log(vocabulary))):
            advice = "Look for weights that start at zero, as in norm layers, and for labels unrelated to the inputs."
            problem = f"sits at the log of the vocabulary of {vocabulary}, as a uniform guess would"
            yield self._incident("total", level, problem, advice)
        for name, rounding in trained_terms.items():
            low, high = self._ranges.get(name, (0.0, 0.0))
            is_flat = abs(high) > 1e-6 and high - low <= max(_LEAST_SHARE, _ROUNDING_STEPS * rounding) * abs(high)
            if is_flat and not self.run.ignores(name):
                advice = f"Check that {name!r} depends on the weights, and that nothing normalises it to a constant."
                yield self._incident(name, high, f"has not moved in {step.count} steps", advice)

    def _level_at_chance(self, chance: float) -> float | None:
        if self.run.ignores("total") or not all(map(math.isfinite, self._totals)):
            return None
        values, quarter = list(self._totals), self.run.window // 4
        earlier, level = fmean(values[-2 * quarter : -quarter]), fmean(values[-quarter:])
        doubt = max(3 * stdev(values[-quarter:]) / math.sqrt(quarter), 0.002 * chance)
        return level if chance - doubt < level < 1.03 * chance and earlier - level < doubt else None

    def _incident(self, term: str, level: float, problem: str, advice: str) -> Incident:
        text = f"loss term {term!r} is {level:.5g}, and {problem}"
        return Incident(self.cause, text, details=[{"term": term, "value": level}], advice=advice)
