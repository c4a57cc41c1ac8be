"""A line plot with incidents marked on it, as inline SVG."""

import math
from collections.abc import Callable, Mapping, Sequence
from html import escape

from composer_lossguard.base.text import printable
from composer_lossguard.cli.report.patterns import Entry

_WIDTH, _HEIGHT = 1000, 190
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 988, 16, 166


def as_text(value: object) -> str:
    return escape(printable(str(value), 2000))


def _round_ticks(low: float, high: float, least_step: float = 0.0) -> list[float]:
    rough = max((high - low) / 5, least_step)
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [step * index for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: start + (value - low) / (high - low) * (end - start)


def plot(
    title: str,
    points: Sequence[tuple[int, float]],
    batches: tuple[int, int],
    entries: Sequence[Entry],
    colours: Mapping[str, str],
) -> str:
    points = [(batch, value) for batch, value in points if abs(value) < 1e300]
    values = [value for _, value in points] or [0.0]
    is_log = min(values) > 0 and max(values) > 30 * min(values)
    if is_log:
        points = [(batch, math.log10(value)) for batch, value in points]
        values = [value for _, value in points]
    margin = 0.06 * (max(values) - min(values)) + 1e-6 * abs(max(values)) or 1.0
    low, high = min(values) - margin, max(values) + margin
    first, last = batches[0], max(batches[1], batches[0] + 1)
    x_of, y_of = _scale(first, last, _LEFT, _RIGHT), _scale(low, high, _BOTTOM, _TOP)

    parts = []
    for tick in _round_ticks(low, high, 1.0 if is_log else 0.0):
        y = y_of(tick)
        parts.append(f'<path class="grid" d="M{_LEFT} {y:.1f}H{_RIGHT}"/>')
        parts.append(
            f'<text x="{_LEFT - 8}" y="{y + 4:.1f}" text-anchor="end">{10**tick if is_log else tick:.4g}</text>'
        )
    for tick in _round_ticks(first, last, 1.0):
        parts.append(f'<text x="{x_of(tick):.1f}" y="{_HEIGHT - 6}" text-anchor="middle">{int(tick)}</text>')

    # However long the run, each pixel column keeps its extremes, so that no spike is lost.
    columns: dict[int, list[float]] = {}
    for batch, value in points:
        columns.setdefault(round(x_of(batch)), []).append(value)
    corners = (f"{x},{y_of(y):.1f}" for x, ys in columns.items() for y in dict.fromkeys((max(ys), min(ys))))
    parts.append(f'<polyline class="curve" points="{" ".join(corners)}"/>')

    marks: dict[tuple[int, str], list[Entry]] = {}
    for entry in entries:
        marks.setdefault((round(x_of(entry.batch) / 4) * 4, colours[entry.cause]), []).append(entry)
    for (_, colour), group in marks.items():
        x, more = x_of(group[0].batch), f" (and {len(group) - 1} more)" if group[1:] else ""
        parts.append(
            f'<g class="mark" color="{colour}"><title>{as_text(group[0].message)}{more}</title>'
            f'<path d="M{x:.1f} {_TOP - 6}V{_BOTTOM}"/><circle cx="{x:.1f}" cy="{_TOP - 8}" r="5"/></g>'
        )
    return (
        f"<figure><figcaption>{title} by batch{', log scale' if is_log else ''}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title} by batch">'
        f"{''.join(parts)}</svg></figure>"
    )
