"""CSV and TSV: one column per metric as from W&B and TensorBoard, or one row per metric as from MLflow."""

import csv
import io
from collections.abc import Iterator
from itertools import islice

from composer_lossguard.cli.logs.columns import Curve, Wanted, named, parse_step, parse_value
from composer_lossguard.errors import InputError

# The comma comes late, so that it loses a tie when it is only a decimal mark.
_DELIMITERS = "\t;|, "
_HEAD_LINES = 60


def _rows(text: str, delimiter: str) -> Iterator[list[str]]:
    try:
        yield from csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    except csv.Error as error:
        raise InputError(f"cannot be read as a table: {error}. Is a quotation mark left open?") from None


def _is_number(cell: str) -> bool:
    try:
        return parse_value(cell) is not None
    except ValueError:
        return False


def _find_header(text: str, wanted: Wanted) -> tuple[str, int]:
    """The delimiter and the row that together look most like column names above numbers."""
    best: tuple[tuple[int, ...], str, int] | None = None
    for delimiter in _DELIMITERS:
        try:
            rows = list(islice(_rows(text[:1_000_000], delimiter), _HEAD_LINES))
        except InputError:
            continue
        has_numbers = [any(map(_is_number, row)) for row in rows]
        for index, row in enumerate(rows):
            names = [cell for cell in row if cell.strip()]
            below = next((at for at in range(index + 1, len(rows)) if has_numbers[at]), None)
            if names and not has_numbers[index] and below is not None:
                known = bool(wanted.loss_candidates(names)) + bool(wanted.step_candidates(names))
                score = (known, len(row) == len(rows[below]), delimiter != " ", len(names), index + 1 == below)
                if best is None or score > best[0]:
                    best = score, delimiter, index
    if best is None:
        raise InputError(
            "has no row of column names with numbers below it. scan reads Composer's console log, CSV and TSV with a "
            "header such as step,loss, JSON Lines and trainer_state.json"
        )
    return best[1], best[2]


def read(text: str, wanted: Wanted) -> Curve:
    delimiter, header_at = _find_header(text, wanted)
    header = [cell.strip() for cell in next(islice(_rows(text, delimiter), header_at, None))]
    names = [name for name in header if name]

    def body() -> Iterator[tuple[int, list[str]]]:
        for line, row in islice(enumerate(_rows(text, delimiter), 1), header_at + 1, None):
            if any(row) and not row[0].startswith("#"):
                yield line, row if len(row) >= len(header) else row + [""] * (len(header) - len(row))

    step_name = wanted.choose_step(names)
    step_at = None if step_name is None else header.index(step_name)
    value_name, metric_name = named(names, "value"), named(names, "key", "metric", "metric name", "tag")
    if value_name is None or metric_name is None:
        name = wanted.choose_loss(names)
        return _collect(name, body(), header, step_at, header.index(name))

    metric_at, value_at = header.index(metric_name), header.index(value_name)
    run_name = named(names, "run", "run name", "run id", "run uuid")
    run_at = metric_at if run_name is None else header.index(run_name)
    series = list(dict.fromkeys((row[run_at], row[metric_at]) for _, row in body() if _is_number(row[value_at])))
    has_one_run = run_name is None or len({run for run, _ in series}) == 1
    labels = {metric if has_one_run else f"{run} - {metric}": (run, metric) for run, metric in series}
    name = wanted.choose_loss(list(labels))
    rows = ((line, row) for line, row in body() if (row[run_at], row[metric_at]) == labels[name])
    return _collect(name, rows, header, step_at, value_at)


def _collect(
    name: str, rows: Iterator[tuple[int, list[str]]], header: list[str], step_at: int | None, value_at: int
) -> Curve:
    curve = Curve(name)
    problem, decimal_mark = None, "."
    for line, row in rows:
        cell = row[value_at]
        if cell.strip() == header[value_at]:
            continue  # files that were joined repeat their header
        if problem:  # only the last line may be damaged: a crash tears that one
            raise InputError(problem)
        if "," in cell:
            decimal_mark = ","
        try:
            step = None if step_at is None else parse_step(row[step_at], decimal_mark)
        except ValueError:
            if _is_number(row[step_at or 0]):
                raise InputError(
                    f"has the step {row[step_at or 0]!r} in row {line}, which is no whole number"
                ) from None
            curve.unreadable += 1  # a remark, or a row of totals
            continue
        if any(cell.strip() for cell in row[len(header) :]):
            raise InputError(f"has more cells in row {line} than column names. Are decimal commas left unquoted?")
        try:
            if (value := parse_value(cell)) is not None:
                curve.add(step, value)
        except ValueError:
            problem = f"has {cell[:40]!r} in row {line} of {name!r}, which is not a number"
            curve.unreadable += 1
    return curve
