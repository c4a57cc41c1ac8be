"""Reads what Composer's ConsoleLogger and FileLogger print, with anything else in between.

Each metric has a line of its own. The console prints `[batch=5/100]:` and then lines such as `Train loss: 2.1`.
A file log has lines such as `[metric][batch=5]: loss: 2.1`.
"""

import re
from collections.abc import Iterator
from itertools import islice

from composer_lossguard.checks.logs.cells import parse_value
from composer_lossguard.checks.logs.columns import Wanted, find_companions
from composer_lossguard.checks.logs.curve import Curve
from composer_lossguard.checks.logs.source import Source

_CONSOLE_HEADER = re.compile(r"(?P<epoch>\[epoch=\d+\])?\[(?P<unit>batch|token|sample)=(?P<count>\d+)/[^\]\s]*\]:")
_METRIC = re.compile(r"(?:Train|\[metric\]\[batch=(?P<batch>\d+)\]:) (?P<name>\S+): (?P<value>\S+)")
# Composer prints every float with four decimals.
_WHOLE_FLOAT = re.compile(r"-?(\d+\.\d{4}|nan|inf)")
_FILE_LOG_MARKER = "[metric][batch="
_LINES_SAMPLED = 200_000
_STEPS_SAMPLED = 1000

_LoggedStep = tuple[int | None, dict[str, str]]
"""A step, if the log tells it, and the text of each metric that was logged at it."""


def recognises(source: Source) -> bool:
    """Return whether one of Composer's loggers wrote any of the first lines."""
    lines = islice(source.lines(), _LINES_SAMPLED)
    return any(_FILE_LOG_MARKER in line or _find_console_header(line) for line in lines)


def read(source: Source, wanted: Wanted) -> Curve:
    """Read the curve from a log of either kind."""
    first_lines = islice(source.lines(), _LINES_SAMPLED)
    if any(_FILE_LOG_MARKER in line for line in first_lines):
        read_steps = _file_log_steps
    else:
        read_steps = _console_steps

    seen: dict[str, str] = {}
    for _, metrics in islice(read_steps(source), _STEPS_SAMPLED):
        seen.update(metrics)
    names = list(seen)
    curve = Curve(wanted.choose_loss(names), is_one_run=True)
    companions = find_companions(curve.name, names)

    for step, metrics in read_steps(source):
        if curve.name not in metrics:
            continue
        try:
            loss = _value_of(curve.name, metrics)
            norm = _value_of(companions.norm, metrics)
            rate = _value_of(companions.rate, metrics)
        except ValueError:  # Another process may have written into the line.
            loss = None
        if loss is None:
            curve.unreadable += 1
        else:
            curve.add(step, loss, norm, rate)
    return curve


def _file_log_steps(source: Source) -> Iterator[_LoggedStep]:
    """Yield the metrics of each step in a FileLogger's log."""
    step = None
    metrics: dict[str, str] = {}
    for line in source.lines():
        metric = _METRIC.search(line)
        if metric is None or metric["batch"] is None:
            continue
        if int(metric["batch"]) != step:
            yield step, metrics
            step = int(metric["batch"])
            metrics = {}
        metrics[metric["name"]] = _whole_value(metric, source)
    yield step, metrics


def _console_steps(source: Source) -> Iterator[_LoggedStep]:
    """Yield the metrics of each step in a ConsoleLogger's output."""
    step = None
    metrics: dict[str, str] = {}
    for line in source.lines():
        metric = _METRIC.search(line)
        if metric is None:
            header = _find_console_header(line)
            if header:
                yield step, metrics
                step = _step_in_header(header)
                metrics = {}
        elif metric["batch"] is None:
            value = _whole_value(metric, source)
            metrics[metric["name"]] = value
            if metric["name"] == "time/batch" and value.isdecimal():
                step = int(value)
    yield step, metrics


def _find_console_header(line: str) -> re.Match[str] | None:
    if "]:" not in line:  # This is much quicker than the search.
        return None
    return _CONSOLE_HEADER.search(line)


def _step_in_header(header: re.Match[str]) -> int | None:
    """Return the step that a console header stands for, or None if it counts tokens, samples or within an epoch."""
    if header["unit"] != "batch" or header["epoch"]:
        return None
    return int(header["count"]) - 1  # The header counts finished batches.


def _whole_value(metric: re.Match[str], source: Source) -> str:
    """Return the text of the metric's value, or "" if it is the last thing in the file and is not a whole float."""
    value = metric["value"]
    ends_the_file = source.is_torn and metric.string.endswith(value)
    if ends_the_file and _WHOLE_FLOAT.fullmatch(value) is None:
        return ""
    return value.rstrip(",")


def _value_of(name: str | None, metrics: dict[str, str]) -> float | None:
    if name is None or name not in metrics:
        return None
    return parse_value(metrics[name])
