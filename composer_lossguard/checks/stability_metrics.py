"""The stability metrics: when to measure them, and when one has grown alarming. It needs no torch."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple, TypeVar

from composer_lossguard.reporting.causes import StoredEnum
from composer_lossguard.reporting.incidents import Detail
from composer_lossguard.reporting.stored_state import Stored

T = TypeVar("T")


class Metric(StoredEnum):
    """A figure that can show instability before the loss does.

    In the benchmarks, the last two never moved before the loss did. So they are only logged, and raise no alarm.
    """

    ATTENTION_LOGIT = "attention_logit"
    WEIGHT_SIZE = "weight_size"
    UPDATE_RATIO = "update_ratio"
    OUTPUT_LOGIT = "output_logit"
    GRAD_OVER_EPS = "grad_over_eps"

    def reported_layer(self, by_layer: Mapping[str, float]) -> str:
        """Return the layer whose value stands for the whole model: the worst one, or for weight size the median."""
        if self is Metric.WEIGHT_SIZE:
            # An embedding table may rightly be far larger than the other weights.
            layers = sorted(by_layer, key=by_layer.__getitem__)
            return layers[(len(layers) - 1) // 2]
        if self is Metric.GRAD_OVER_EPS:
            return min(by_layer, key=by_layer.__getitem__)
        return max(by_layer, key=by_layer.__getitem__)


Readings = Mapping[Metric, Mapping[str, float]]
"""For each metric, its value in each layer."""


class _Wording(NamedTuple):
    """How an alarm names a metric, and what it advises."""

    description: str
    remedy: str


# The metrics that can raise an alarm.
_WORDING = {
    Metric.ATTENTION_LOGIT: _Wording("the largest attention logit", "Lower the learning rate."),
    Metric.WEIGHT_SIZE: _Wording("the typical size of a weight", "Lower the learning rate, or add weight decay."),
    Metric.UPDATE_RATIO: _Wording(
        "the size of an update over that of the weights", "Lower the learning rate, or warm it up."
    ),
}


@dataclass(frozen=True)
class Alarm:
    """A metric that has moved far from where the run began."""

    metric: Metric
    layer: str
    value: float
    first: float

    @property
    def remedy(self) -> str:
        if self.metric is Metric.WEIGHT_SIZE and self.value < self.first:
            return "The weights are shrinking, so check optimizer.weight_decay."
        return _WORDING[self.metric].remedy

    def __str__(self) -> str:
        subject = _WORDING[self.metric].description
        if self.layer:
            subject += f" in {self.layer!r}"
        if self.value == self.first:
            return f"{subject} reached {self.value:.3g}"
        return f"{subject} went from {self.first:.3g} to {self.value:.3g}"

    def detail(self) -> Detail:
        """Return the alarm as a detail of an incident. The stored format calls the metric `sign`."""
        return {
            "sign": self.metric.value,
            "layer": self.layer,
            "value": self.value,
            "first": self.first,
            "remedy": self.remedy,
        }


class Growth(NamedTuple):
    """The thresholds of a metric that grows, as multiples of its first value.

    A fresh model's values are near 0, so the first value counts as at least `_LOGIT_UNIT` or `weight_unit`.
    """

    rising: float
    """Above this, the metrics are measured more often, and restore points are not stable."""
    alarming: float
    """Above this, the metric raises an alarm."""
    runaway: float
    """Above this, the metric is evidence for a rollback."""


_GROWTH = {
    Metric.ATTENTION_LOGIT: Growth(rising=1.5, alarming=10.0, runaway=10.0),
    # QK norm hides the growth of logits, but not of weights.
    # A model with norm layers can still train well on grown weights, so the warning comes before the rollback.
    Metric.WEIGHT_SIZE: Growth(rising=1.0, alarming=3.2, runaway=5.0),
}
# A softmax is saturated at about this logit, at any width.
_LOGIT_UNIT = 30.0
# Recent growth is measured over this latest share of the weights' age.
_RECENT_SHARE = 1 / 3
# A metric that has recently grown by less than this factor is neither rising nor running away, however high it is.
# Healthy weights random-walk, so they grow with the root of their age, which is slower than this.
_MIN_PACE = 1.5
# An update is alarming if it is this many times the size of the weights, in the median layer.
_HUGE_UPDATE_RATIO = 2.0
# The weights are alarming if they have shrunk to this share of their first size.
_SHRUNK_SHARE = 0.25
# A runaway is remembered until the weights are this many times as old, plus this many steps.
_RUNAWAY_AGE_FACTOR = 3
_RUNAWAY_STEPS = 100
# Measurements are at least this many steps apart, unless the user's interval is shorter.
_MIN_GAP = 5
_HISTORY_LENGTH = 24


def thin_out(items: list[T], age_of: Callable[[T], int], count: int = _HISTORY_LENGTH) -> list[T]:
    """Return at most `count` of the items, with the first and the last. The older the items, the wider their gaps."""
    items = list(items)
    ages = list(map(age_of, items))

    def cost_of_removing(index: int) -> float:
        """Return the gap that would be left, relative to how long ago it is."""
        resulting_gap = ages[index + 1] - ages[index - 1]
        distance_from_newest = ages[-1] - ages[index] + 1
        return resulting_gap / distance_from_newest

    while len(items) > count:
        cheapest = min(range(1, len(items) - 1), key=cost_of_removing)
        del items[cheapest]
        del ages[cheapest]
    return items


def _with_reading(history: list[list[float]], age: int, value: float) -> list[list[float]]:
    """Return the history with one more pair of an age and a value, thinned out to its bounded length."""
    return thin_out([*history, [age, value]], age_of=lambda pair: int(pair[0]))


@dataclass
class StabilityMetrics(Stored):
    """The history of each metric. A rollback restores it together with the weights.

    Time is counted as the weights' age: the number of steps that they have been trained for.
    """

    history: dict[str, list[list[float]]] = field(default_factory=dict)
    """For each metric, pairs of the weights' age and the value."""
    loss_levels: list[list[float]] = field(default_factory=list)
    """Pairs of the weights' age and the level of the loss, at the same times."""
    layers: dict[str, str] = field(default_factory=dict)
    """For each metric, the layer that its latest value is from."""
    weight_unit: float = math.inf
    """The size of a weight at which a layer keeps the size of its input: 1 over the root of the model's width.

    At inf, as for a model without attention, no growth of the weights counts.
    """
    reported: list[str] = field(default_factory=list)
    """The metrics that have raised an alarm. Each raises only one."""
    look_at: int = 0
    """The age at which the next measurement is due."""
    are_rising: bool = False
    ran_away_at: int | None = None
    """The latest age at which a metric was running away."""
    runaways: list[str] = field(default_factory=list)
    """The metrics that have run away."""

    @property
    def have_run_away(self) -> bool:
        return self.ran_away_at is not None

    def observe(self, age: int, readings: Readings, interval: int) -> list[Alarm]:
        """Record the readings, schedule the next ones, and return the alarms that are new."""
        alarms = []
        for metric in _WORDING:
            by_layer = readings.get(metric)
            if not by_layer:
                continue
            self._record(metric, age, by_layer)
            if self._is_running_away(metric, by_layer):
                self.ran_away_at = age
                self.runaways = sorted({*self.runaways, metric.value})
            if self._is_alarming(metric, by_layer) and metric.value not in self.reported:
                self.reported.append(metric.value)
                alarms.append(self._alarm(metric))

        self._forget_old_runaway(age)
        has_risen = any(self._has_grown(metric, growth.rising) for metric, growth in _GROWTH.items())
        self.are_rising = self.have_run_away or has_risen
        self.look_at = age + self._steps_to_next_reading(age, interval)
        return alarms

    def observe_loss(self, age: int, level: float) -> None:
        """Record the level of the loss at the time of a reading."""
        if math.isfinite(level):
            self.loss_levels = _with_reading(self.loss_levels, age, level)

    def has_loss_stalled(self, share: float, noise: float) -> bool:
        """Return whether the loss has fallen by at most `noise` over this latest share of the weights' age."""
        if not self.loss_levels:
            return False
        age, level = self.loss_levels[-1]
        earlier_level = _value_at(self.loss_levels, (1 - share) * age)
        return earlier_level is not None and earlier_level - level <= noise

    def has_learnt_since(self, age: int, noise: float) -> bool:
        """Return whether the loss has ever been more than `noise` below its level at this age.

        The latest level would not do, since harder data raises it.
        """
        earlier_level = _value_at(self.loss_levels, age)
        if earlier_level is None:
            return True  # The initial weights have no level, and any training improves on them.
        later_levels = [level for later_age, level in self.loss_levels if later_age > age]
        return any(level < earlier_level - noise for level in later_levels)

    def runaway_alarm(self) -> Alarm:
        """Return the alarm of the first metric that has run away.

        Older checkpoints do not say which one it was. The update ratio then stands in.
        """
        for metric in _WORDING:
            if metric.value in self.runaways:
                return self._alarm(metric)
        return self._alarm(Metric.UPDATE_RATIO)

    def rewind_to(self, age: int) -> None:
        """Forget the readings after this age, and all alarms. Call it after restoring a checkpoint's weights."""
        history = {}
        for name, pairs in self.history.items():
            first, *later = pairs  # The first reading stays in any case, since growth is measured from it.
            history[name] = [first, *_readings_until(later, age)]
        loss_levels = _readings_until(self.loss_levels, age)
        self.load_state_dict({"history": history, "loss_levels": loss_levels})  # Other fields get their defaults.

    def _record(self, metric: Metric, age: int, by_layer: Mapping[str, float]) -> None:
        layer = metric.reported_layer(by_layer)
        self.layers[metric.value] = layer
        self.history[metric.value] = _with_reading(self.history.get(metric.value, []), age, by_layer[layer])

    def _is_running_away(self, metric: Metric, by_layer: Mapping[str, float]) -> bool:
        """Return whether the reading that has just been recorded is evidence for a rollback."""
        if metric is Metric.UPDATE_RATIO:
            return _are_updates_huge(by_layer)
        return self._has_grown(metric, _GROWTH[metric].runaway)

    def _is_alarming(self, metric: Metric, by_layer: Mapping[str, float]) -> bool:
        """Return whether the reading that has just been recorded deserves a warning."""
        if metric is Metric.UPDATE_RATIO:
            return _are_updates_huge(by_layer)
        if metric is Metric.WEIGHT_SIZE and self._have_weights_shrunk():
            return True
        return self._has_grown(metric, _GROWTH[metric].alarming)

    def _have_weights_shrunk(self) -> bool:
        """Return whether the weights are being erased, as by too much weight decay."""
        sizes = self.history[Metric.WEIGHT_SIZE.value]
        _, first = sizes[0]
        _, latest = sizes[-1]
        return latest < _SHRUNK_SHARE * first

    def _has_grown(self, metric: Metric, multiple: float) -> bool:
        """Return whether the metric is above this multiple of its start, and has recently grown by `_MIN_PACE`."""
        pairs = self.history.get(metric.value)
        if not pairs:
            return False
        _, first = pairs[0]
        age, latest = pairs[-1]
        earlier = _value_at(pairs, (1 - _RECENT_SHARE) * age)
        if earlier is None:
            return False
        unit = self.weight_unit if metric is Metric.WEIGHT_SIZE else _LOGIT_UNIT
        return latest > multiple * max(first, unit) and latest > _MIN_PACE * earlier

    def _forget_old_runaway(self, age: int) -> None:
        """Forget a runaway that the weights have long outlived."""
        if self.ran_away_at is not None and age > _RUNAWAY_AGE_FACTOR * self.ran_away_at + _RUNAWAY_STEPS:
            self.ran_away_at = None
            self.runaways = []

    def _steps_to_next_reading(self, age: int, interval: int) -> int:
        """Return the gap to the next reading. It is below `interval` early in a run, and while the metrics rise."""
        gap = min(interval, max(_MIN_GAP, age // 4))
        if self.are_rising:
            gap = min(gap, max(_MIN_GAP, interval // 5))
        return gap

    def _alarm(self, metric: Metric) -> Alarm:
        """Return an alarm that describes the metric's history."""
        layer = self.layers.get(metric.value, "")
        values = [value for _, value in self.history.get(metric.value, [])]
        if not values:
            values = [math.nan]
        if metric is Metric.UPDATE_RATIO:
            # Huge updates blow the weights up, and so the ratio falls again. Its peak says more than its latest value.
            peak = max(values)
            return Alarm(metric, layer, value=peak, first=peak)
        return Alarm(metric, layer, value=values[-1], first=values[0])


def _readings_until(history: list[list[float]], age: float) -> list[list[float]]:
    return [[recorded_age, value] for recorded_age, value in history if recorded_age <= age]


def _value_at(history: list[list[float]], age: float) -> float | None:
    """Return the last value that was recorded at or before this age, or None if there is none."""
    for recorded_age, value in reversed(history):
        if recorded_age <= age:
            return value
    return None


def _are_updates_huge(ratio_by_layer: Mapping[str, float]) -> bool:
    # The median, because one layer that starts near zero is no instability.
    return median(ratio_by_layer.values()) > _HUGE_UPDATE_RATIO
