"""Early signs of instability: when to look at them, and when one has grown alarming. Plain Python."""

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
    """The last two have led the loss in no benchmark, so they are logged and raise no alarm."""

    ATTENTION_LOGIT = "attention_logit"
    WEIGHT_SIZE = "weight_size"
    UPDATE_RATIO = "update_ratio"
    OUTPUT_LOGIT = "output_logit"
    GRAD_OVER_EPS = "grad_over_eps"

    def reported_layer(self, by_layer: Mapping[str, float]) -> str:
        if self is Metric.WEIGHT_SIZE:  # the middle one, as a table may rightly be far larger than the rest
            return sorted(by_layer, key=by_layer.__getitem__)[(len(by_layer) - 1) // 2]
        return (min if self is Metric.GRAD_OVER_EPS else max)(by_layer, key=by_layer.__getitem__)


Readings = Mapping[Metric, Mapping[str, float]]

_WORDS = {
    Metric.ATTENTION_LOGIT: ("the largest attention logit", "Lower the learning rate."),
    Metric.WEIGHT_SIZE: ("the typical size of a weight", "Lower the learning rate, or add weight decay."),
    Metric.UPDATE_RATIO: ("the size of an update over that of the weights", "Lower the learning rate, or warm it up."),
}


@dataclass(frozen=True)
class Alarm:
    """A sign that has moved far from where the run began."""

    sign: Metric
    layer: str
    value: float
    first: float

    @property
    def remedy(self) -> str:
        is_shrinking = self.sign is Metric.WEIGHT_SIZE and self.value < self.first
        return "Lower optimizer.weight_decay, which is erasing the weights." if is_shrinking else _WORDS[self.sign][1]

    def __str__(self) -> str:
        where = f" in {self.layer!r}" if self.layer else ""
        change = "reached" if self.value == self.first else f"went from {self.first:.3g} to"
        return f"{_WORDS[self.sign][0]}{where} {change} {self.value:.3g}"

    def detail(self) -> Detail:
        return {**vars(self), "sign": self.sign.value, "remedy": self.remedy}


class Growth(NamedTuple):
    """Multiples of where the run began, or of the sign's unit if that is more: a fresh model's figures are near 0."""

    rising: float
    alarming: float
    runaway: float
    pace: float
    """The factor by which a runaway has grown of late."""


_GROWTH = {
    Metric.ATTENTION_LOGIT: Growth(rising=1.5, alarming=10.0, runaway=16.0, pace=2.0),
    # What QK norm cannot hide. Healthy weights wander, and so grow no faster than the root of their age.
    Metric.WEIGHT_SIZE: Growth(rising=1.0, alarming=3.2, runaway=3.2, pace=1.5),
}
# A softmax is saturated at about this logit, at any width.
_LOGIT_UNIT = 30.0
# Growth is measured over this latest share of the run, and must be at least this to count at all.
_LATELY, _LEAST_PACE = 1 / 3, 1.5
_HUGE_UPDATE, _SHRUNK_TO = 2.0, 0.25
_LEAST_WATCH, _LEAST_GAP = 100, 5
_KEPT = 24


def thinned(items: list[T], age_of: Callable[[T], int], count: int = _KEPT) -> list[T]:
    """A bounded history, whose gaps grow with their distance from the newest item."""
    items, ages = list(items), list(map(age_of, items))
    while len(items) > count:
        spare = min(range(1, len(ages) - 1), key=lambda at: (ages[at + 1] - ages[at - 1]) / (ages[-1] - ages[at] + 1))
        del items[spare], ages[spare]
    return items


@dataclass
class StabilityMetrics(Stored):
    """The history of each sign. It goes back with the weights in a rollback."""

    history: dict[str, list[list[float]]] = field(default_factory=dict)
    """For each sign, pairs of the weights' age and the value."""
    loss_levels: list[list[float]] = field(default_factory=list)
    """Pairs of the weights' age and the level of the loss, at the same times."""
    layers: dict[str, str] = field(default_factory=dict)
    weight_unit: float = math.inf
    """The size of a weight at which a layer keeps the size of its input: 1 over the root of the model's width."""
    reported: list[str] = field(default_factory=list)
    look_at: int = 0
    are_rising: bool = False
    ran_away_at: int | None = None
    runaways: list[str] = field(default_factory=list)

    @property
    def have_run_away(self) -> bool:
        return self.ran_away_at is not None

    def observe(self, age: int, readings: Readings, interval: int) -> list[Alarm]:
        """Remember the readings, and return the alarms that are new."""
        alarms = []
        for sign in [sign for sign in _WORDS if readings.get(sign)]:
            by_layer, name = readings[sign], sign.value
            layer = self.layers[name] = sign.reported_layer(by_layer)
            past = [*self.history.get(name, []), [age, by_layer[layer]]]
            self.history[name] = thinned(past, lambda pair: int(pair[0]))
            if growth := _GROWTH.get(sign):
                has_shrunk = sign is Metric.WEIGHT_SIZE and by_layer[layer] < _SHRUNK_TO * self.history[name][0][1]
                is_alarming = has_shrunk or self._has_grown(sign, growth.alarming)
                has_run_away = self._has_grown(sign, growth.runaway, growth.pace)
            else:  # one layer that starts near zero is no instability
                is_alarming = has_run_away = median(by_layer.values()) > _HUGE_UPDATE
            if has_run_away:
                self.ran_away_at, self.runaways = age, sorted({*self.runaways, name})
            if is_alarming and name not in self.reported:
                self.reported.append(name)
                alarms.append(self._alarm(sign))
        # Weights that go on to do well for twice as long again have come through.
        if self.ran_away_at is not None and age > 3 * self.ran_away_at + _LEAST_WATCH:
            self.ran_away_at, self.runaways = None, []
        self.are_rising = self.have_run_away or any(self._has_grown(sign, x.rising) for sign, x in _GROWTH.items())
        gap = min(interval, max(_LEAST_GAP, age // 4))
        self.look_at = age + (min(gap, max(_LEAST_GAP, interval // 5)) if self.are_rising else gap)
        return alarms

    def observe_loss(self, age: int, level: float) -> None:
        """Remember the level of the loss at the time of a reading."""
        if math.isfinite(level):
            self.loss_levels = thinned([*self.loss_levels, [age, level]], lambda pair: int(pair[0]))

    def has_loss_stalled(self, share: float, noise: float) -> bool:
        """Return whether the loss has fallen by less than `noise` over this latest share of the weights' age."""
        if not self.loss_levels:
            return False
        age, level = self.loss_levels[-1]
        earlier = [earlier_level for then, earlier_level in self.loss_levels if then <= (1 - share) * age]
        return bool(earlier) and earlier[-1] - level <= noise

    def age_at_current_loss(self) -> float:
        """Return the age at which the loss was first as low as it is now."""
        _, level = self.loss_levels[-1]
        return min(age for age, earlier_level in self.loss_levels if earlier_level <= level)

    def runaway_alarm(self) -> Alarm:
        return self._alarm(next((sign for sign in _WORDS if sign.value in self.runaways), Metric.UPDATE_RATIO))

    def begin_again(self) -> None:
        """For weights whose history was not kept."""
        self.load_state_dict({"history": {sign: past[:1] for sign, past in self.history.items()}})

    def _alarm(self, sign: Metric) -> Alarm:
        past = self.history.get(sign.value) or [[0, math.nan]]
        layer = self.layers.get(sign.value, "")
        if sign is Metric.UPDATE_RATIO:  # Huge updates blow the weights up, and so the ratio falls again.
            peak = max(value for _, value in past)
            return Alarm(sign, layer, peak, peak)
        return Alarm(sign, layer, past[-1][1], past[0][1])

    def _has_grown(self, sign: Metric, times: float, lately: float = _LEAST_PACE) -> bool:
        """Whether it is that many times its start, and has grown by the factor `lately` of late."""
        past = self.history.get(sign.value)
        if not past:
            return False
        age, value = past[-1]
        before = next((value for at, value in reversed(past) if at <= (1 - _LATELY) * age), math.inf)
        unit = self.weight_unit if sign is Metric.WEIGHT_SIZE else _LOGIT_UNIT
        return value > times * max(past[0][1], unit) and value > lately * before
