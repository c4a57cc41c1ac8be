"""CSV and TSV: one column per metric as from W&B and TensorBoard, or one row per metric as from MLflow."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from composer_lossguard.cli.logs.columns import Wanted, companions, named, optional_value, parse_step, parse_value
from composer_lossguard.cli.logs.curve import Curve
from composer_lossguard.cli.logs.series import join
from composer_lossguard.cli.logs.source import Source
from composer_lossguard.errors import InputError

# The comma comes late, so that it loses a tie when it is only a decimal mark.
_DELIMITERS = "\t;|, "
_HEAD_LINES = 60


def _rows(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    try:
        yield from csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    except csv.Error as error:
        raise InputError(f"cannot be read as a table: {error}. Is a quotation mark left open?") from None


def _is_number(cell: str) -> bool:
    try:
        return parse_value(cell) is not None
    except ValueError:
        return False


def _find_header(text: str, wanted: Wanted) -> tuple[tuple[int, ...], str, int] | None:
    """The score, the delimiter and the row that together look most like column names above numbers."""
    best: tuple[tuple[int, ...], str, int] | None = None
    for delimiter in _DELIMITERS:
        try:
            rows = list(islice(_rows(io.StringIO(text), delimiter), _HEAD_LINES))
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
    return best


def has_known_columns(head: str, wanted: Wanted) -> bool:
    """Whether it names a loss and a step, above rows of the same width."""
    best = _find_header(head, wanted)
    return best is not None and best[0][:2] == (2, True)


def read(source: Source, wanted: Wanted) -> Curve:
    if (best := _find_header(source.head, wanted)) is None:
        raise InputError(
            "has no row of column names with numbers below it, and no lines with a loss in them. scan reads CSV and "
            "TSV with a header such as step,loss, JSON Lines, and text with pairs such as `step: 5 loss: 2.1`"
        )
    _, delimiter, header_at = best
    header = [cell.strip() for cell in next(islice(_rows(source.lines(), delimiter), header_at, None))]
    names = [name for name in header if name]

    def body() -> Iterator[tuple[int, list[str]]]:
        for line, row in islice(enumerate(_rows(source.lines(), delimiter), 1), header_at + 1, None):
            if any(row) and not row[0].startswith("#"):
                yield line, row if len(row) >= len(header) else row + [""] * (len(header) - len(row))

    step_name = wanted.choose_step(names)
    step_at = None if step_name is None else header.index(step_name)
    value_name, metric_name = named(names, "value"), named(names, "key", "metric", "metric name", "tag", "split")
    if value_name is None or metric_name is None:
        name = wanted.choose_loss(names)
        beside = [header.index(other) if other else None for other in companions(name, names)]
        # The guard's own history counts through all epochs.
        curve = Curve(name, is_one_run=header[:3] == ["batch", "loss", "grad_norm"])
        return _collect(curve, source, body(), header, step_at, header.index(name), beside)

    metric_at, value_at = header.index(metric_name), header.index(value_name)
    run_name = named(names, "run", "run name", "run id", "run uuid")
    run_at = metric_at if run_name is None else header.index(run_name)
    series = list(dict.fromkeys((row[run_at], row[metric_at]) for _, row in body() if _is_number(row[value_at])))
    has_one_run = run_name is None or len({run for run, _ in series}) == 1
    labels = {metric if has_one_run else f"{run} - {metric}": (run, metric) for run, metric in series}
    name = wanted.choose_loss(list(labels))

    def points(label: str) -> Iterator[tuple[int, float]]:
        rows = ((line, row) for line, row in body() if (row[run_at], row[metric_at]) == labels[label])
        curve = _collect(Curve(label), source, rows, header, step_at, value_at, [])
        return zip(curve.steps, curve.losses, strict=True)

    return join(name, list(labels), points)


def _collect(
    curve: Curve,
    source: Source,
    rows: Iterator[tuple[int, list[str]]],
    header: list[str],
    step_at: int | None,
    value_at: int,
    beside: Sequence[int | None],
) -> Curve:
    name, cell_before, beside = curve.name, "", beside if any(at is not None for at in beside) else []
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
                curve.add(step, value, *(None if at is None else optional_value(row[at]) for at in beside))
                if source.is_torn and not any(row[value_at + 1 :]):
                    curve.drop_if_torn(cell, cell_before)
                cell_before = cell
        except ValueError:
            problem = f"has {cell[:40]!r} in row {line} of {name!r}, which is not a number"
            curve.unreadable += 1
    return curve
