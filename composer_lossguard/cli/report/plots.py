"""The geometry of a line chart. Positions are percentages, so that the page can draw it at any width."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

Points = Iterable[tuple[int, float]]

_COLUMNS = 500
_SERIES_SHOWN = 8


@dataclass(frozen=True)
class Event:
    """Something that a chart marks."""

    kind: str
    """`episode`, `rollback`, `restart` or `halt`."""
    first: int
    last: int
    title: str


@dataclass
class Chart:
    """What the page needs to draw one chart."""

    title: str
    is_log: bool
    lines: dict[str, str] = field(default_factory=dict)
    """The corners of each series, by its name."""
    x_ticks: list[tuple[float, str]] = field(default_factory=list)
    y_ticks: list[tuple[float, str]] = field(default_factory=list)
    marks: list[tuple[Event, float, float]] = field(default_factory=list)
    hidden_series: int = 0


def _round_ticks(low: float, high: float, least_step: float = 0.0) -> list[float]:
    rough = max((high - low) / 4, least_step)
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [step * index for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _columns(points: Points, first: int, last: int) -> dict[int, tuple[float, float]]:
    """However long the run, each column keeps its extremes, so that no spike is lost."""
    columns: dict[int, tuple[float, float]] = {}
    for batch, value in points:
        if first <= batch <= last and abs(value) < 1e300:
            at = round((batch - first) / (last - first) * _COLUMNS)
            low, high = columns.get(at, (value, value))
            columns[at] = min(low, value), max(high, value)
    return dict(sorted(columns.items()))


def chart(title: str, series: Mapping[str, Points], span: tuple[int, int], events: Sequence[Event]) -> Chart | None:
    """None if there is nothing to draw. Of many series it keeps those that reach highest."""
    first, last = span[0], max(span[1], span[0] + 1)
    drawn = {name: columns for name, points in series.items() if (columns := _columns(points, first, last))}
    kept = sorted(drawn, key=lambda name: -max(high for _, high in drawn[name].values()))[:_SERIES_SHOWN]
    values = [value for name in kept for pair in drawn[name].values() for value in pair]
    if not values:
        return None
    made = Chart(title, is_log=min(values) > 0 and max(values) > 30 * min(values), hidden_series=len(drawn) - len(kept))
    scaled = math.log10 if made.is_log else float
    least, most = scaled(min(values)), scaled(max(values))
    margin = 0.06 * (most - least) + 0.01 * abs(most) * (most - least <= 1e-6 * abs(most)) or 1.0
    low, high = least - margin, most + margin

    def x_of(batch: float) -> float:
        return round(100 * (min(max(batch, first), last) - first) / (last - first), 2)

    def y_of(value: float) -> float:
        return round(100 * (high - value) / (high - low), 1)

    for name in (name for name in drawn if name in kept):
        corners = ((at, y) for at, pair in drawn[name].items() for y in dict.fromkeys(reversed(pair)))
        made.lines[name] = " ".join(f"{100 * at / _COLUMNS:g},{y_of(scaled(y)):g}" for at, y in corners)
    made.y_ticks = [
        (y_of(y), f"{10**y if made.is_log else y:.3g}") for y in _round_ticks(low, high, float(made.is_log))
    ]
    made.x_ticks = [(x_of(x), str(int(x))) for x in _round_ticks(first, last, 1.0)]
    # One mark of a kind for each place, or a long run's would be thousands.
    marks = {(x.kind, round(x_of(x.last))): x for x in events if x.last >= first and x.first <= last}
    made.marks = [(event, x_of(event.first), x_of(event.last)) for event in marks.values()]
    return made
