"""Reads CSV and TSV: one column per metric as from W&B and TensorBoard, or one row per metric as from MLflow."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, repeat

import numpy as np

from composer_lossguard.checks.logs.cells import is_cut_number, is_number, optional_value, parse_step, parse_value
from composer_lossguard.checks.logs.columns import Wanted, find_column, find_companions
from composer_lossguard.checks.logs.curve import Curve
from composer_lossguard.checks.logs.header import Header, find_header, split_rows
from composer_lossguard.checks.logs.series import Points, join_series
from composer_lossguard.checks.logs.source import Source
from composer_lossguard.errors import InputError

_METRIC_COLUMN_NAMES = ("key", "metric", "metric name", "tag", "split")
_RUN_COLUMN_NAMES = ("run", "run name", "run id", "run uuid")
_GUARD_HISTORY_COLUMNS = ["batch", "loss", "grad_norm"]
# A float holds every whole number up to this one.
_LARGEST_EXACT_STEP = 2**53

_NumberedRow = tuple[int, list[str]]
"""A row's number in the file, from 1, and its cells."""


class _Table:
    """A file whose header has been found."""

    def __init__(self, source: Source, header: Header, wanted: Wanted) -> None:
        self._source = source
        self._header = header
        header_row = next(islice(self._all_rows(), header.row_index, None))
        self.columns = [cell.strip() for cell in header_row]
        self.names = list(filter(None, self.columns))
        """The columns that have a name."""
        self._step_column = self.index_of(wanted.choose_step(self.names))
        self.is_guard_history = self.columns[:3] == _GUARD_HISTORY_COLUMNS
        self.torn_rows = 0
        """The number of rows that `rows` has left out of the guard's history."""

    def index_of(self, name: str | None) -> int | None:
        if name is None:
            return None
        return self.columns.index(name)

    def _all_rows(self) -> Iterator[list[str]]:
        return split_rows(self._source.lines(), self._header.delimiter)

    def rows(self) -> Iterator[_NumberedRow]:
        """Yield the rows below the header, padded to its width, apart from empty ones and comments."""
        numbered_rows = enumerate(self._all_rows(), start=1)
        for number, row in islice(numbered_rows, self._header.row_index + 1, None):
            if not any(row) or row[0].startswith("#"):
                continue
            if self.is_guard_history and self._is_torn_history_row(row):
                self.torn_rows += 1
                continue
            missing_cells = len(self.columns) - len(row)
            if missing_cells > 0:
                row += [""] * missing_cells
            yield number, row

    def _is_torn_history_row(self, row: list[str]) -> bool:
        """Return whether a crash has cut the row short, perhaps within its loss, or has run it into another."""
        return len(row) < len(_GUARD_HISTORY_COLUMNS) or any(row[len(self.columns) :]) or not is_number(row[1])

    def read_at_once(self, curve: Curve, value_column: int, norm_column: int | None, rate_column: int | None) -> bool:
        """Fill the curve and return True, if these columns hold only plain numbers and the steps rise.

        This is many times quicker than `read_into`, and gives the same curve.
        """
        if self._step_column is None:
            return False
        wanted = (self._step_column, value_column, norm_column, rate_column)
        # Of any other column one byte is kept, so that numpy still checks the width of each row.
        fields = [(str(index), "f8" if index in wanted else "S1") for index in range(len(self.columns))]
        lines = islice(self._source.lines(), self._header.row_index + 1, None)
        try:
            rows = np.loadtxt(lines, fields, comments=None, delimiter=self._header.delimiter, ndmin=1)
        except ValueError:
            return False

        steps = rows[str(self._step_column)]
        are_whole = (steps == steps.round()) & (abs(steps) < _LARGEST_EXACT_STEP)
        has_comment = rows["0"].dtype == "S1" and b"#" in rows["0"]
        if self._source.is_torn or has_comment or not are_whole.all() or not (np.diff(steps) > 0).all():
            return False
        norms, rates = [None if index is None else rows[str(index)] for index in (norm_column, rate_column)]
        curve.fill(steps, rows[str(value_column)], norms, rates)
        return True

    def read_into(
        self,
        curve: Curve,
        rows: Iterable[_NumberedRow],
        value_column: int,
        companion_columns: Sequence[int | None] = (),
    ) -> None:
        """Add these rows to the curve. `companion_columns` are those of the norm, the rate and the epoch."""
        decimal_mark = "."
        cell_before = ""
        problem_in_row_before = None
        for number, row in rows:
            cell = row[value_column]
            if cell.strip() == self.columns[value_column]:
                continue  # Files that were joined repeat their header.
            # A crash can tear the last row, so a damaged row is an error only once another follows it.
            if problem_in_row_before:
                raise InputError(problem_in_row_before)
            if "," in cell:
                decimal_mark = ","

            try:
                step = self._parse_step(row, decimal_mark)
            except ValueError:
                self._refuse_fractional_step(row, number)
                curve.unreadable += 1  # This is a remark, or a row of totals.
                continue
            extra_cells = row[len(self.columns) :]
            if any(map(str.strip, extra_cells)):
                raise InputError(f"has more cells in row {number} than column names. Are decimal commas left unquoted?")

            try:
                value = parse_value(cell)
                if value is None:
                    curve.unreadable += 1  # pandas writes NaN as an empty cell.
                    continue
                companions = [_number_in(row, column) for column in companion_columns]
                curve.add(step, value, *companions)
            except ValueError:
                curve.unreadable += 1
                if not is_cut_number(cell):  # A resumed run may have written on below a torn row.
                    place = f"row {number} of {curve.name!r}"
                    problem_in_row_before = f"has {cell[:40]!r} in {place}, which is not a number"
                continue

            ends_the_file = self._source.is_torn and not any(row[value_column + 1 :])
            if ends_the_file:
                curve.drop_if_torn(cell, cell_before)
            cell_before = cell

    def _parse_step(self, row: list[str], decimal_mark: str) -> int | None:
        if self._step_column is None:
            return None
        return parse_step(row[self._step_column], decimal_mark)

    def _refuse_fractional_step(self, row: list[str], number: int) -> None:
        """Raise InputError if a step that could not be parsed is a number, since the column then holds no steps."""
        if self._step_column is not None and is_number(row[self._step_column]):
            cell = row[self._step_column]
            raise InputError(f"has the step {cell!r} in row {number}, which is no whole number") from None


def has_known_columns(head: str, wanted: Wanted) -> bool:
    """Return whether the text has a header that names a loss and a step, above rows of the same width."""
    header = find_header(head, wanted)
    return header is not None and header.score.known_columns == 2 and header.score.is_as_wide_as_data


def read(source: Source, wanted: Wanted) -> Curve:
    """Read the curve from a table of either layout."""
    header = find_header(source.head, wanted)
    if header is None:
        raise InputError(
            "has no row of column names with numbers below it, and no lines with a loss in them. scan reads CSV and "
            "TSV with a header such as step,loss, JSON Lines, and text with pairs such as `step: 5 loss: 2.1`"
        )
    table = _Table(source, header, wanted)
    metric_column = table.index_of(find_column(table.names, _METRIC_COLUMN_NAMES))
    value_column = table.index_of(find_column(table.names, ["value"]))
    if metric_column is None or value_column is None:
        return _read_column_per_metric(table, wanted)
    return _read_row_per_metric(table, wanted, metric_column, value_column)


def _read_column_per_metric(table: _Table, wanted: Wanted) -> Curve:
    """Read a table such as `step,loss,grad_norm`."""
    loss = wanted.choose_loss(table.names)
    norm_column, rate_column, epoch_column = map(table.index_of, find_companions(loss, table.names))
    curve = Curve(loss, is_one_run=table.is_guard_history)
    value_column = table.columns.index(loss)
    if table.read_at_once(curve, value_column, norm_column, rate_column):
        return curve
    table.read_into(curve, table.rows(), value_column, (norm_column, rate_column, epoch_column))
    curve.unreadable += table.torn_rows
    return curve


def _read_row_per_metric(table: _Table, wanted: Wanted, metric_column: int, value_column: int) -> Curve:
    """Read a table such as `step,key,value`. If it holds several runs, a series is labelled `RUN - METRIC`."""
    run_column = table.index_of(find_column(table.names, _RUN_COLUMN_NAMES))

    def series_of(row: list[str]) -> tuple[str, str]:
        if run_column is None:
            return "", row[metric_column]
        return row[run_column], row[metric_column]

    all_series = dict.fromkeys(series_of(row) for _, row in table.rows() if is_number(row[value_column]))
    runs = {run for run, _ in all_series}
    series_by_label = {}
    for run, metric in all_series:
        if len(runs) == 1:
            series_by_label[metric] = (run, metric)
        else:
            series_by_label[f"{run} - {metric}"] = (run, metric)

    def points_of(label: str) -> Points:
        own_rows = ((number, row) for number, row in table.rows() if series_of(row) == series_by_label[label])
        series = Curve(label)
        table.read_into(series, own_rows, value_column)
        return chain(zip(series.steps, series.losses, strict=True), repeat(None, series.unreadable))

    labels = list(series_by_label)
    return join_series(wanted.choose_loss(labels), labels, points_of)


def _number_in(row: list[str], column: int | None) -> float | None:
    if column is None:
        return None
    return optional_value(row[column])
