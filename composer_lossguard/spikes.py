"""The spike rule: a value far above a robust trend line through the recent ordinary values.

It is plain Python, so that `lossguard scan` runs the very rule that training does.
"""

import copy
import math
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from typing import Any

DEFAULT_WINDOW = 128
DEFAULT_THRESHOLD = 6.0
MIN_WINDOW = 8
# A gradient norm is judged by its logarithm, in which a calm run still wanders by about this much.
LOG_NORM_NOISE = 0.3
# This many spikes in one episode are the curve's new level.
SHIFT_STEPS = 24
# An episode survives this many ordinary values in a row.
_EPISODE_GAP = 3
# The level is never taken to be below the median of this many latest values: trend lines undershoot
# a curve that flattens or steps up.
_RECENT = 9


@dataclass(frozen=True)
class Spike:
    value: float
    expected: float
    score: float
    """Height above `expected`, in units of noise."""
    new_level: float | None
    """Set on the spike that makes its episode a lasting shift."""


@dataclass
class _Memory:
    values: list[float] = field(default_factory=list)
    episode: list[float] = field(default_factory=list)
    episode_age: int = 0
    quiet: int = 0
    since_fit: int = 0
    level: float = 0.0
    slope: float = 0.0
    noise: float = math.inf
    expected: float = 0.0


def log_of_norm(norm: float) -> float:
    return math.log(norm) if norm > 0 else math.nan


def _quantile(ordered: list[float], share: float) -> float:
    position = share * (len(ordered) - 1)
    low = int(position)
    return ordered[low] + (position - low) * (ordered[min(low + 1, len(ordered) - 1)] - ordered[low])


def _median(values: list[float]) -> float:
    return _quantile(sorted(values), 0.5)


def _trend(values: list[float]) -> tuple[float, float]:
    """Slope just past the last value, and bend, of the parabola through the medians of the three thirds."""
    count = len(values)
    third = count // 3
    old, middle, new = _median(values[:third]), _median(values[third:-third]), _median(values[-third:])
    spacing = (count - third) / 2
    bend = (new - 2 * middle + old) / (2 * spacing**2)
    return (new - old) / (2 * spacing) + bend * (count + 1), bend


def _rounding(values: list[float]) -> float:
    """The step of values that bf16 or a log has rounded so far that they mostly repeat, else 0."""
    distinct = set(values)
    if 2 * len(distinct) > len(values):
        return 0.0
    gaps = [high - low for low, high in pairwise(sorted(distinct))]
    return min([*gaps, 0.01 * max(map(abs, distinct))])


class SpikeRule:
    """Judges one curve. Spikes and non-finite values never enter its window, so they cannot blind it."""

    def __init__(self, window: int, threshold: float, min_noise: float = 0.0) -> None:
        self.window = window
        self.threshold = threshold
        self.min_noise = min_noise
        self.warm_up = min(max(MIN_WINDOW, window // 4), 64)
        # Refitting in proportion to the window keeps the cost of a step independent of it.
        self._refit_every = max(1, window // 16)
        self._memory = _Memory()

    @property
    def episode_age(self) -> int:
        """Values seen since the open episode of spikes began, or 0 when there is none."""
        return self._memory.episode_age

    def judge(self, value: float) -> Spike | None:
        """Say whether `value` would be a spike, without remembering it."""
        memory = self._memory
        score = (value - memory.expected) / memory.noise
        if not (math.isfinite(value) and score > self.threshold):
            return None
        lasting = len(memory.episode) + 1 >= SHIFT_STEPS
        return Spike(value, memory.expected, score, _median([*memory.episode, value]) if lasting else None)

    def observe(self, value: float) -> Spike | None:
        """Judge `value` and remember it."""
        if not math.isfinite(value):
            return None
        memory = self._memory
        spike = self.judge(value)
        if spike is None:
            self._accept(value)
        elif spike.new_level is None:
            memory.episode.append(value)
            memory.episode_age += 1
            memory.quiet = 0
        else:
            # The old values keep their spread, so the rule stays sharp on the new level.
            rise = spike.new_level - spike.expected
            memory.values = [old + rise for old in memory.values] + [*memory.episode, value]
            memory.episode, memory.episode_age = [], 0
            self._fit()
        return spike

    def _accept(self, value: float) -> None:
        memory = self._memory
        if memory.episode:
            memory.quiet += 1
            memory.episode_age += 1
            if memory.quiet > _EPISODE_GAP:
                memory.episode, memory.episode_age = [], 0
        memory.values.append(value)
        memory.since_fit += 1
        if len(memory.values) < self.warm_up:
            return
        if memory.since_fit >= self._refit_every:
            self._fit()
        else:
            self._predict()

    def _fit(self) -> None:
        memory = self._memory
        values = memory.values = memory.values[-self.window :]
        count = len(values)
        slope, bend = _trend(values)
        # Each value, carried along the trend to the position of the next one.
        carried = sorted([value - (slope + bend * at) * at for at, value in enumerate(values, -count)])
        level = _quantile(carried, 0.5)
        deviations = sorted([abs(value - level) for value in carried])
        # Both equal the standard deviation of normal noise. The second is larger when the upper tail is long,
        # as it is with small batches.
        noise = max(_quantile(deviations, 0.5) / 0.6745, (_quantile(carried, 0.9) - level) / 1.5)
        uncertainty = 1 + 8 * max(0.0, 1 / count - 1 / 128)
        memory.noise = max(noise * uncertainty, self.min_noise, _rounding(values) / 2, 1e-4 * abs(level), 1e-12)
        memory.level, memory.slope, memory.since_fit = level, slope, 0
        self._predict()

    def _predict(self) -> None:
        memory = self._memory
        recent = sorted(memory.values[-_RECENT:])
        memory.expected = max(memory.level + memory.slope * memory.since_fit, recent[len(recent) // 2])

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._memory)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._memory = _Memory(**copy.deepcopy(state))
