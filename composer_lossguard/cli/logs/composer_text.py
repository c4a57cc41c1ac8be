"""What Composer's console logger and file logger print, with anything else in between. Each metric has its own line."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from composer_lossguard.cli.logs.columns import Wanted, companions, parse_value
from composer_lossguard.cli.logs.curve import Curve
from composer_lossguard.cli.logs.source import Source

_HEADER = re.compile(r"(\[epoch=\d+\])?\[(batch|token|sample)=(\d+)/[^\]\s]*\]:")
_METRIC = re.compile(r"(?:Train|\[metric\]\[batch=(\d+)\]:) (\S+): (\S+)")
_LINES_SAMPLED = 200_000


def recognises(source: Source) -> bool:
    lines = islice(source.lines(), _LINES_SAMPLED)
    return any("[metric][batch=" in line or ("]:" in line and _HEADER.search(line)) for line in lines)


def _steps(source: Source, is_file_log: bool) -> Iterator[tuple[int | None, dict[str, str]]]:
    """Each step's metrics."""
    step: int | None = None
    metrics: dict[str, str] = {}
    for line in source.lines():
        found = _METRIC.search(line)
        header = None if found or is_file_log or "]:" not in line else _HEADER.search(line)
        found = found if found and bool(found[1]) == is_file_log else None
        if header:
            yield step, metrics
            counts_batches = header[2] == "batch" and not header[1]
            step, metrics = int(header[3]) - 1 if counts_batches else None, {}  # it counts finished batches
        elif found and found[1] and int(found[1]) != step:
            yield step, metrics
            step, metrics = int(found[1]), {}
        if found and not (source.is_torn and line.endswith(found[3])):
            metrics[found[2]] = found[3].rstrip(",")
            if found[2] == "time/batch" and not is_file_log and found[3].isdecimal():
                step = int(found[3])
    yield step, metrics


def read(source: Source, wanted: Wanted) -> Curve:
    is_file_log = any("[metric][batch=" in line for line in islice(source.lines(), _LINES_SAMPLED))
    names = list(dict.fromkeys(name for _, metrics in islice(_steps(source, is_file_log), 1000) for name in metrics))
    curve = Curve(wanted.choose_loss(names), is_one_run=True)
    others = companions(curve.name, names)[:2]
    for step, metrics in _steps(source, is_file_log):
        if curve.name in metrics:
            curve.unreadable += 1  # unless it parses: another process may have written into the line
            with suppress(ValueError):
                loss, *more = (parse_value(metrics.get(name or "", "")) for name in (curve.name, *others))
                if loss is not None:
                    curve.add(step, loss, *more)
                curve.unreadable -= 1
    return curve
