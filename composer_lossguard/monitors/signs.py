"""Early signs of instability: when to look at them, and when one has grown alarming."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple, TypeVar

from composer_lossguard.reporting.causes import StoredEnum
from composer_lossguard.utils.stored import Stored

T = TypeVar("T")


class Sign(StoredEnum):
    ATTENTION_LOGIT = "attention_logit"
    OUTPUT_LOGIT = "output_logit"
    WEIGHT_SIZE = "weight_size"
    UPDATE_RATIO = "update_ratio"
    GRAD_OVER_EPS = "grad_over_eps"

    def worst(self, by_layer: Mapping[str, float]) -> str:
        if self is Sign.WEIGHT_SIZE:  # the middle one, as a table may rightly be far larger than the rest
            return sorted(by_layer, key=by_layer.__getitem__)[(len(by_layer) - 1) // 2]
        return (min if self is Sign.GRAD_OVER_EPS else max)(by_layer, key=by_layer.__getitem__)


Readings = Mapping[Sign, Mapping[str, float]]


@dataclass(frozen=True)
class Alarm:
    sign: Sign
    layer: str
    value: float
    first: float


class Growth(NamedTuple):
    """Multiples of where the run began, or of `floor` if that is more: a fresh model's figures may be near 0."""

    floor: float
    rising: float = 1.5
    alarming: float = 10.0
    runaway: float = 16.0
    pace: float = 2.0
    """The factor by which a runaway has grown of late."""


_GROWTH = {
    Sign.ATTENTION_LOGIT: Growth(30.0),
    Sign.OUTPUT_LOGIT: Growth(15.0),
    # What QK norm cannot hide. Healthy weights wander, and so grow no faster than the root of their age.
    Sign.WEIGHT_SIZE: Growth(0.1, rising=1.2, alarming=4.0, runaway=4.0, pace=1.5),
}
# Growth is measured over this latest share of the run.
_LATELY = 1 / 3
_HUGE_UPDATE = 2.0
_LEAST_WATCH = 100
_KEPT = 24


def thinned(items: list[T], age_of: Callable[[T], int]) -> list[T]:
    """A bounded history, whose gaps grow with their distance from the newest item."""
    if len(items) <= _KEPT:
        return items
    ages = list(map(age_of, items))
    spare = min(range(1, len(items) - 1), key=lambda at: (ages[at + 1] - ages[at - 1]) / (ages[-1] - ages[at] + 1))
    return items[:spare] + items[spare + 1 :]


@dataclass
class Signs(Stored):
    history: dict[str, list[list[float]]] = field(default_factory=dict)
    """For each sign, pairs of the weights' age and the worst layer's value."""
    said: list[str] = field(default_factory=list)
    look_at: int = 0
    ran_away_at: int | None = None
    runaways: list[str] = field(default_factory=list)

    def observe(self, age: int, readings: Readings, interval: int, is_converged: bool) -> list[Alarm]:
        """Remember the readings, and return the alarms that are new."""
        alarms = []
        for sign, by_layer in readings.items():
            layer = sign.worst(by_layer)
            past = thinned([*self.history.get(sign.value, []), [age, by_layer[layer]]], lambda pair: int(pair[0]))
            self.history[sign.value] = past
            if sign is Sign.UPDATE_RATIO:  # one layer that starts near zero is no instability
                is_alarming = median(by_layer.values()) > _HUGE_UPDATE
            elif sign is Sign.GRAD_OVER_EPS:
                is_alarming = not is_converged and max(value for _, value in past[-3:]) < 1 < past[0][1] / 100
            else:
                is_alarming = self._has_grown(sign, _GROWTH[sign].alarming)
            is_racing = sign in _GROWTH and self._has_grown(sign, _GROWTH[sign].runaway, _GROWTH[sign].pace)
            if is_racing or (is_alarming and sign is Sign.UPDATE_RATIO):
                self.ran_away_at, self.runaways = age, sorted({*self.runaways, sign.value})
            if is_alarming and sign.value not in self.said:
                self.said.append(sign.value)
                alarms.append(Alarm(sign, layer, by_layer[layer], past[0][1]))
        # Weights that go on to do well for twice as long again have come through.
        if self.ran_away_at is not None and age > 3 * self.ran_away_at + _LEAST_WATCH:
            self.ran_away_at, self.runaways = None, []
        gap = min(interval, max(5, age // 4))
        self.look_at = age + (min(gap, max(5, interval // 5)) if self.are_rising else gap)
        return alarms

    def _has_grown(self, sign: Sign, times: float, lately: float = 1.5) -> bool:
        """Whether it is that many times its start, and has grown by the factor `lately` of late."""
        past = self.history.get(sign.value)
        if not past:
            return False
        age, value = past[-1]
        before = next((value for at, value in reversed(past) if at <= (1 - _LATELY) * age), math.inf)
        return value > times * max(past[0][1], _GROWTH[sign].floor) and value > lately * before

    @property
    def are_rising(self) -> bool:
        return self.have_run_away or any(self._has_grown(sign, growth.rising) for sign, growth in _GROWTH.items())

    @property
    def have_run_away(self) -> bool:
        return self.ran_away_at is not None
