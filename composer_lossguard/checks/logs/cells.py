"""Parses the numbers in a log, as programs and spreadsheets in any locale write them."""

import math
import re

_EMPTY = {"", "-", "--", "na", "n/a", "#n/a", "null", "none", "undefined", "\N{EN DASH}", "\N{EM DASH}"}
_NAN = {"#num!", "#div/0!", "nan(ind)", "-nan(ind)"}
_DECORATION = re.compile(r"[\s'\"=\u200b]")
_THOUSANDS = re.compile(r"\d{1,3}(?P<separator>[.,])\d{3}(?:(?P=separator)\d{3})*")


def parse_value(cell: str) -> float | None:
    """Return the number in a cell, or None if the cell is empty. Raise ValueError if it holds text."""
    try:
        return float(cell)
    except ValueError:
        text = _undecorated(cell)
    if text in _EMPTY:
        return None
    if text in _NAN:
        return math.nan
    has_decimal_comma = text.rfind(",") > text.rfind(".")
    if has_decimal_comma:
        return float(text.replace(".", "").replace(",", "."))
    return float(text.replace(",", "").replace("\N{INFINITY}", "inf"))


def optional_value(cell: object) -> float | None:
    """Return the number in a cell, or None if it holds anything else. Use it where text is no error."""
    if cell is None or type(cell) is float:
        return cell
    try:
        return parse_value(str(cell))
    except ValueError:
        return None


def is_number(cell: str) -> bool:
    return optional_value(cell) is not None


def is_cut_number(cell: str) -> bool:
    """Return whether the cell is only the beginning of a number, as `7.76e-` and `in` are."""
    return is_number(cell + "0") or "nan".startswith(cell) or "inf".startswith(cell.removeprefix("-"))


def parse_step(cell: str, decimal_mark: str = ".") -> int:
    """Return the whole number in a cell, such as 1200, `1,200`, 1200.0 or 1200ba. Raise ValueError for all else."""
    try:
        return int(cell)
    except ValueError:
        text = _undecorated(cell).removesuffix("ba")

    thousands = _THOUSANDS.fullmatch(text)
    # `1.000` is 1 if the decimal mark is a point, and 1000 if it is a comma. `1.200` is always 1200, because 1.2
    # cannot be a step.
    if thousands and not text.endswith(f"{decimal_mark}000"):
        return int(text.replace(thousands["separator"], ""))

    value = parse_value(text)
    if value is None or not value.is_integer():
        raise ValueError(cell)
    return int(value)


def _undecorated(cell: str) -> str:
    """Return the cell in lower case, without the spaces, quotes and `=` that spreadsheets put around a number."""
    text = cell.replace("\N{MINUS SIGN}", "-")
    return _DECORATION.sub("", text).lower()
