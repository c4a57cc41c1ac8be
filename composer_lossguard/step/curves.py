"""What is expected of the loss and the gradient norm, and the divergence rule.

It is plain Python, so that `lossguard scan` runs the very rules that training does.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from statistics import fmean, median, stdev
from typing import Any

from composer_lossguard.options.sections import SpikeOptions
from composer_lossguard.reporting.stored_state import Stored
from composer_lossguard.step.spikes import Spike, SpikeRule

LEVEL_STEPS = 16
MIN_STEPS = 8
# A rise must stand this far out of the noise.
_SIGMAS = 4
# Near 0 any change is a large ratio, so `loss_unit` is never less than this share of the progress made.
_SHARE_OF_PROGRESS = 0.4
# Spikes that probes have put down to the data this often, at about one height, come from a source of their own.
_TIMES_SEEN, _ALIKE = 3, 0.3


@dataclass
class Trend(Stored):
    """The level of a loss curve, its noise, and the best level that it has held."""

    start: float | None = None
    recent: list[float] = field(default_factory=list)
    level: float = math.nan
    """The median of the latest values, which a burst of spikes does not move."""
    noise: float = 0.0
    """Of one value. It is taken from neighbours' differences, which a slope hardly inflates."""
    best: float = math.inf
    best_doubt: float = 0.0
    has_fallen: bool = False
    """Whether the level has ever been clearly below the first value."""

    def observe(self, value: float) -> None:
        if not math.isfinite(value):
            return
        if self.start is None:
            self.start = value
        self.recent = [*self.recent[1 - 2 * LEVEL_STEPS :], value]
        if len(self.recent) < MIN_STEPS:
            return
        count = len(self.recent) // 2
        self.level = median(self.recent[-count:])
        self.noise = median([abs(b - a) for a, b in pairwise(self.recent)]) / 0.954
        if len(self.recent) == MIN_STEPS:  # the first value is all there is of the weights that the curve began with
            self.best, self.best_doubt = self.recent[0], 1.0
        self.has_fallen |= self.start - self.level > max(_SIGMAS / 2 * self.noise, 0.05 * abs(self.start))
        doubt = 1.6 / math.sqrt(count)
        if self.level + _SIGMAS * doubt * self.noise < self._bound(_SIGMAS):
            self.best, self.best_doubt = self.level, doubt

    def _bound(self, sigmas: float) -> float:
        return self.best + sigmas * self.best_doubt * self.noise

    def loss_unit(self, base: float) -> float:
        """What a rise from `base` is measured against."""
        return max(abs(base), _SHARE_OF_PROGRESS * ((self.start or 0.0) - base))

    def has_risen(self, share: float, sigmas: float = _SIGMAS) -> bool:
        return self.level > self._bound(sigmas) and self.level - self.best > share * self.loss_unit(self.best)

    def steps_above(self, value: float) -> int:
        """How many of the latest values in a row are. It dates a jump better than the level does."""
        return sum(1 for _ in takewhile(lambda recent: recent > value, reversed(self.recent)))

    def begin_again(self) -> None:
        """Forget the best level, for other data or other weights."""
        self.load_state_dict({"start": self.start, "has_fallen": self.has_fallen})


def has_fallen(losses: Sequence[float], noise: float) -> bool:
    """Whether a whole curve ends below its start. A fine-tune may make all its progress in its first few rows."""
    quarter = max(1, min(len(losses) // 4, 1000))
    head, tail = ([x for x in part if math.isfinite(x)] for part in (losses[:quarter], losses[-quarter:]))
    if not head or not tail:
        return True
    falls = ((fmean(head[:count]) - median(tail), count) for count in (1, 3, len(head)))
    return any(
        fall > 2.5 * noise * math.sqrt(1 / count + 2 / len(tail)) + 1e-4 * abs(tail[-1]) for fall, count in falls
    )


def ends_above_its_start(losses: Sequence[float]) -> bool:
    finite = [loss for loss in losses if math.isfinite(loss)]
    first, last = finite[:3], finite[3:][-LEVEL_STEPS:]
    return len(last) > 1 and fmean(last) - fmean(first) > 2 * stdev(last)


class Curves:
    """The spike rules of the loss and of the gradient norm, and the loss's trend."""

    def __init__(self, options: SpikeOptions) -> None:
        self._options = options
        self.trend = Trend()
        self.age = 0
        """Steps that these weights have been through."""
        self._sources: list[float] = []
        self.begin_again()

    def begin_again(self) -> None:
        """For weights whose curves were not kept."""
        options = self._options
        self.loss = SpikeRule(options.window, options.threshold)
        self.norm = SpikeRule(options.window, options.threshold, logarithmic=True)
        self.trend.begin_again()

    def observe(self, loss: float, grad_norm: float) -> None:
        self.loss.observe(loss)
        self.norm.observe(grad_norm)
        self.trend.observe(loss)
        self.age += 1

    def accept_new_level(self) -> None:
        self.loss.accept_episode()
        self.norm.accept_episode()
        self.trend.begin_again()

    def note_source(self, loss: float) -> None:
        self._sources = [*self._sources[-4 * _TIMES_SEEN :], loss]

    def is_known_source(self, spike: Spike) -> bool:
        return sum(abs(spike.value - loss) <= _ALIKE * abs(loss) for loss in self._sources) >= _TIMES_SEEN

    def _parts(self) -> dict[str, Any]:
        return {"loss": self.loss, "grad_norm": self.norm, "trend": self.trend}

    def state_dict(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        return {**parts, "age": self.age, "sources": list(self._sources)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state.get(name, {}))
        self.age, self._sources = state.get("age", 0), list(state.get("sources", []))
