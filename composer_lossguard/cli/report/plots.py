"""The geometry of a line chart. Positions are percentages, so that the page can draw it at any width."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

Points = tuple[Sequence[int], Sequence[float]]
"""The batches of a series, and its value at each."""

_Extremes = dict[int, tuple[float, float]]
"""The lowest and the highest value in each column of a chart."""

_COLUMNS = 500
_SERIES_SHOWN = 8
# A chart gets a log scale if its highest value is over this many times its lowest.
_LOG_SCALE_RATIO = 30
_LARGEST_VALUE = 1e300


@dataclass(frozen=True)
class Event:
    """Something that a chart marks."""

    kind: str
    """`episode`, `rollback`, `restart` or `halt`."""
    first: int
    last: int
    title: str


@dataclass(frozen=True)
class Chart:
    """What the page needs to draw one chart."""

    title: str
    is_log: bool
    lines: dict[str, str]
    """The `points` of an SVG polyline for each series, by its name."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[tuple[Event, float, float]]
    """Each event, with its left and its right end."""
    hidden_series: int


class _BatchAxis:
    """The horizontal axis."""

    def __init__(self, first: int, last: int) -> None:
        self.first = first
        self.last = max(last, first + 1)

    def columns(self, batches: np.ndarray) -> np.ndarray:
        """Return the column of each of these batches, which must lie on the axis."""
        shares = (batches - float(self.first)) / float(self.last - self.first)
        return np.rint(shares.clip(0, 1) * _COLUMNS).astype(int)

    def position(self, batch: float) -> float:
        """Return the batch's distance from the left edge, in percent. A batch outside the axis is put at its end."""
        clamped = min(max(batch, self.first), self.last)
        return round(100 * (clamped - self.first) / (self.last - self.first), 2)

    def ticks(self) -> list[tuple[float, str]]:
        """Return the position and the label of each tick."""
        batches = _round_numbers(self.first, self.last, min_step=1.0)
        return [(self.position(batch), str(int(batch))) for batch in batches]


class _ValueAxis:
    """The vertical axis, which is logarithmic if the values span a wide range."""

    def __init__(self, lowest: float, highest: float) -> None:
        self.is_log = lowest > 0 and highest > _LOG_SCALE_RATIO * lowest
        bottom = self._scale(lowest)
        top = self._scale(highest)

        margin = 0.06 * (top - bottom)
        is_constant = top - bottom <= 1e-6 * abs(top)
        if is_constant:
            margin += 0.01 * abs(top)
        if margin == 0:
            margin = 1.0
        self._bottom = bottom - margin
        self._top = top + margin

    def position(self, value: float) -> float:
        """Return the value's distance from the top edge, in percent."""
        return self._position_of_scaled(self._scale(value))

    def ticks(self) -> list[tuple[float, str]]:
        """Return the position and the label of each tick. On a log scale, the ticks are powers of ten."""
        if self.is_log:
            exponents = _round_numbers(self._bottom, self._top, min_step=1.0)
            return [(self._position_of_scaled(exponent), f"{10**exponent:.3g}") for exponent in exponents]
        values = _round_numbers(self._bottom, self._top, min_step=0.0)
        return [(self._position_of_scaled(value), f"{value:.3g}") for value in values]

    def _scale(self, value: float) -> float:
        if self.is_log:
            return math.log10(value)
        return value

    def _position_of_scaled(self, scaled: float) -> float:
        return round(100 * (self._top - scaled) / (self._top - self._bottom), 1)


def make_chart(
    title: str, series: Mapping[str, Points], span: tuple[int, int], events: Sequence[Event]
) -> Chart | None:
    """Lay out a chart of these series over a span of batches. Return None if there is nothing to draw."""
    x_axis = _BatchAxis(*span)
    drawable = {}
    for name, points in series.items():
        extremes = _extremes_by_column(points, x_axis)
        if extremes:
            drawable[name] = extremes
    if not drawable:
        return None

    shown = _highest_series(drawable)
    lowest = min(map(_lowest, shown.values()))
    highest = max(map(_highest, shown.values()))
    y_axis = _ValueAxis(lowest, highest)
    return Chart(
        title=title,
        is_log=y_axis.is_log,
        lines={name: _polyline(extremes, y_axis) for name, extremes in shown.items()},
        x_ticks=x_axis.ticks(),
        y_ticks=y_axis.ticks(),
        marks=_marks(events, x_axis),
        hidden_series=len(drawable) - len(shown),
    )


def _extremes_by_column(points: Points, axis: _BatchAxis) -> _Extremes:
    """Reduce a series to the extremes of each column, so that a run of any length loses no spike."""
    batches, values = (np.array(numbers, float) for numbers in points)
    is_drawable = abs(values) < _LARGEST_VALUE  # This is false for NaN too.
    is_drawn = is_drawable & (batches >= axis.first) & (batches <= axis.last)
    columns = axis.columns(batches[is_drawn])
    values = values[is_drawn]

    lows = np.full(_COLUMNS + 1, math.inf)
    highs = np.full(_COLUMNS + 1, -math.inf)
    np.minimum.at(lows, columns, values)
    np.maximum.at(highs, columns, values)
    return {column: (float(lows[column]), float(highs[column])) for column in np.unique(columns).tolist()}


def _lowest(extremes: _Extremes) -> float:
    return min(low for low, _ in extremes.values())


def _highest(extremes: _Extremes) -> float:
    return max(high for _, high in extremes.values())


def _highest_series(series: dict[str, _Extremes]) -> dict[str, _Extremes]:
    """Return as many series as a chart shows, in their order. Those that reach highest are kept."""
    highest_first = sorted(series, key=lambda name: _highest(series[name]), reverse=True)
    kept = highest_first[:_SERIES_SHOWN]
    return {name: extremes for name, extremes in series.items() if name in kept}


def _polyline(extremes: _Extremes, y_axis: _ValueAxis) -> str:
    """Return the corners of an SVG polyline that passes through the high and the low of each column."""
    corners = []
    for column, (low, high) in extremes.items():
        x = 100 * column / _COLUMNS
        corners.append(f"{x:g},{y_axis.position(high):g}")
        if low != high:
            corners.append(f"{x:g},{y_axis.position(low):g}")
    return " ".join(corners)


def _marks(events: Sequence[Event], axis: _BatchAxis) -> list[tuple[Event, float, float]]:
    """Place the events on the axis. Keep one of each kind per percent of its width, since there may be thousands."""
    marks = {}
    for event in events:
        if event.last >= axis.first and event.first <= axis.last:
            left = axis.position(event.first)
            right = axis.position(event.last)
            marks[event.kind, round(right)] = (event, left, right)
    return list(marks.values())


def _round_numbers(low: float, high: float, min_step: float) -> list[float]:
    """Return a few evenly spaced numbers from `low` to `high`. Their step is 1, 2 or 5 times a power of ten."""
    rough_step = max((high - low) / 4, min_step)
    power_of_ten = 10 ** math.floor(math.log10(rough_step))
    factor = next(factor for factor in (1, 2, 5, 10) if power_of_ten * factor >= rough_step)
    step = power_of_ten * factor
    indices = range(math.ceil(low / step), math.floor(high / step) + 1)
    return [step * index for index in indices]
