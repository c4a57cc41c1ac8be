"""The spike rule: a value far above a robust trend line through the recent ordinary values.

It is plain Python, so that `lossguard scan` runs the very rule that training does.
"""

import copy
import math
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from typing import Any

from composer_lossguard.options import MIN_WINDOW

# The logarithm of a calm run's gradient norm still wanders by about this much.
_LOG_NOISE = 0.3
# This many spikes in one episode are the curve's new level.
SHIFT_STEPS = 24
# An episode survives this many ordinary values in a row.
_EPISODE_GAP = 3
# The level is never taken to be below the median of this many latest values: trend lines undershoot
# a curve that flattens or steps up.
_RECENT = 9
# Through fewer values than this, a parabola follows the noise.
_ENOUGH_FOR_A_BEND = 24
# A curve is wild when its noise exceeds this share of its level. There, once _HABIT separate peaks have
# come within _HABIT_WINDOWS windows, a spike must be _HABIT_MARGIN times as high as the least of the top
# ones. For a norm, which swings further, the margin is squared.
_WILD = 0.15
_HABIT, _HABIT_WINDOWS, _HABIT_MARGIN = 5, 8, 3.0


@dataclass(frozen=True)
class Spike:
    """A value far above what was expected."""

    value: float
    expected: float
    score: float
    """Height above `expected`, in units of noise."""
    new_level: float | None
    """Set on the spike that makes its episode a lasting shift."""


@dataclass
class _Memory:
    """A spike rule's part of a checkpoint."""

    values: list[float] = field(default_factory=list)
    episode: list[float] = field(default_factory=list)
    episode_age: int = 0
    quiet: int = 0
    seen: int = 0
    peaks: list[list[float]] = field(default_factory=list)
    since_fit: int = 0
    level: float = 0.0
    slope: float = 0.0
    noise: float = math.inf
    expected: float = 0.0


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
    bend = (new - 2 * middle + old) / (2 * spacing**2) if count >= _ENOUGH_FOR_A_BEND else 0.0
    return (new - old) / (2 * spacing) + bend * (count + 1), bend


def _rounding(values: list[float]) -> float:
    """The step of values that bf16 or a log has rounded so far that they mostly repeat, else 0."""
    distinct = set(values)
    if 2 * len(distinct) > len(values):
        return 0.0
    gaps = [high - low for low, high in pairwise(sorted(distinct))]
    return min([*gaps, 0.01 * max(map(abs, distinct))])


class SpikeRule:
    """Judges one curve. Spikes and non-finite values never enter its window, so they cannot blind it.

    A gradient norm varies by factors, so its rule is `logarithmic`.
    """

    def __init__(self, window: int, threshold: float, logarithmic: bool = False) -> None:
        self.window = window
        self.threshold = threshold
        self.logarithmic = logarithmic
        self.warm_up = min(max(MIN_WINDOW, window // 4), 64)
        # Refitting in proportion to the window keeps the cost of a step independent of it.
        self._refit_every = max(1, window // 16)
        self._memory = _Memory()

    @property
    def episode_age(self) -> int:
        """Values seen since the open episode of spikes began, or 0 when there is none."""
        return self._memory.episode_age

    @property
    def episode_length(self) -> int:
        return len(self._memory.episode)

    @property
    def expected(self) -> float:
        """Of the next value, or inf while the rule is still warming up."""
        return self._unscaled(self._memory.expected) if self._memory.noise < math.inf else math.inf

    def _scaled(self, value: float) -> float:
        return value if not self.logarithmic else math.log(value) if value > 0 else math.nan

    def _unscaled(self, value: float) -> float:
        return math.exp(min(value, 700)) if self.logarithmic else value

    def judge(self, value: float) -> Spike | None:
        """Say whether `value` would be a spike, without remembering it."""
        memory, scaled = self._memory, self._scaled(value)
        height = scaled - memory.expected
        if not (math.isfinite(height) and height / memory.noise > self.threshold) or self._is_recurring(height):
            return None
        lasting = len(memory.episode) + 1 >= SHIFT_STEPS
        new_level = self._unscaled(_median([*memory.episode, scaled])) if lasting else None
        return Spike(value, self._unscaled(memory.expected), height / memory.noise, new_level)

    def _is_recurring(self, height: float) -> bool:
        """On a wild curve, such as a small batch's loss near 0, peaks that keep coming are hard examples."""
        memory = self._memory
        is_wild = memory.noise > (_LOG_NOISE if self.logarithmic else _WILD * abs(memory.expected))
        peaks = [peak for at, peak in memory.peaks if at > memory.seen - _HABIT_WINDOWS * self.window]
        if not is_wild or len(peaks) < _HABIT:
            return False
        usual = sorted(peaks)[-_HABIT]
        return height <= (usual + 2 * math.log(_HABIT_MARGIN) if self.logarithmic else usual * _HABIT_MARGIN)

    def observe(self, value: float) -> Spike | None:
        """Judge `value` and remember it."""
        memory, scaled = self._memory, self._scaled(value)
        if not math.isfinite(scaled):
            return None
        height = scaled - memory.expected
        spike = None
        if height / memory.noise > self.threshold:
            spike = self.judge(value)
            if memory.quiet or not memory.episode:  # a burst is one peak
                memory.peaks = [*memory.peaks[-8 * _HABIT :], [memory.seen, height]]
        memory.seen += 1
        if spike is None:
            self._accept(scaled)
        else:
            memory.episode.append(scaled)
            memory.episode_age += 1
            memory.quiet = 0
            if spike.new_level is not None:
                self.accept_episode()
        return spike

    def accept_episode(self) -> None:
        """Take the open episode for the curve's new level."""
        memory = self._memory
        if memory.episode:
            # The old values keep their spread, so the rule stays sharp on the new level.
            rise = _median(memory.episode) - memory.expected
            memory.values = [old + rise for old in memory.values] + memory.episode
            memory.episode, memory.episode_age = [], 0
            self._fit()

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
        least = _LOG_NOISE if self.logarithmic else max(_rounding(values) / 2, 1e-4 * abs(level), 1e-12)
        memory.noise = max(noise * uncertainty, least)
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
