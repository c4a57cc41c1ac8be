"""Reads measurements.csv, also after a crash has torn it or a spreadsheet has saved it again."""

from collections.abc import Iterator
from functools import cache
from operator import itemgetter

from composer_lossguard.checks.logs.cells import parse_step, parse_value
from composer_lossguard.checks.logs.columns import Wanted
from composer_lossguard.checks.logs.curve import STEP_LIMIT
from composer_lossguard.checks.logs.header import find_header, split_rows
from composer_lossguard.errors import InputError
from composer_lossguard.reporting.run_log import CSV_HEADERS, MEASUREMENTS_NAME
from composer_lossguard.utils.text import from_cell

_COLUMNS = CSV_HEADERS[MEASUREMENTS_NAME].split(",")
_LINES_SEARCHED_FOR_HEADER = 20


def read_measurements(lines: list[str]) -> Iterator[tuple[int, str, str, float]]:
    """Yield the batch, name, part and value of each row that is whole."""
    delimiter, columns = _layout(lines)
    if not set(_COLUMNS).issubset(columns):
        return
    in_order = itemgetter(*map(columns.index, _COLUMNS))
    read_part = cache(from_cell)  # A run has few layers, and many rows.
    for line in lines:
        try:
            batch_cell, name, part, value_cell = in_order(_cells(line, delimiter))
            batch = parse_step(batch_cell)
            value = parse_value(value_cell)
        except (IndexError, ValueError, InputError):
            continue  # This is the header, or a line torn by a crash.
        if value is not None and abs(batch) < STEP_LIMIT:
            yield batch, name, read_part(part), value


def _layout(lines: list[str]) -> tuple[str, list[str]]:
    """Return the delimiter and the names of the columns. Without a header, they are those that the guard writes."""
    head = "\n".join(lines[:_LINES_SEARCHED_FOR_HEADER]).replace('"', "")
    header = find_header(head, Wanted(loss="value", step="batch"))
    if header is None or not header.score.known_columns:
        return ",", _COLUMNS
    return header.delimiter, _cells(lines[header.row_index].lower(), header.delimiter)


def _cells(line: str, delimiter: str) -> list[str]:
    """Split one line on its own, since a torn one may leave a quote open."""
    if '"' in line or delimiter == " ":
        cells = next(split_rows([line], delimiter))
    else:
        cells = line.split(delimiter)  # This is much quicker.
    return list(map(str.strip, cells))
