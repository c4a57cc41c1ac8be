"""`lossguard scan` in the terminal."""

from typing import Any

from composer_lossguard.cli.terminal import say, show_table

_ROWS_SHOWN = 50
_COLUMNS = ("epoch", "step", "kind", "signal", "value", "expected", "score", "lr")


def show(result: dict[str, Any]) -> None:
    """Print the result of a scan."""
    flagged = result["flagged"]
    say(f"Verdict: {result['verdict']}. {result['reason']}", "bold")
    say(describe_flagged(result))
    if flagged:
        _show_flagged(flagged)
    for note in result["notes"]:
        say(note)


def describe_flagged(result: dict[str, Any]) -> str:
    """Say how many steps were flagged, in which column and with which settings."""
    settings = f"window {result['window']}, threshold {result['threshold']}"
    return f"{len(result['flagged'])} of {result['steps']} steps of {result['column']!r} flagged ({settings})"


def _show_flagged(flagged: list[dict[str, Any]]) -> None:
    """Print a table of the first flagged steps, without the columns that no flagged step has."""
    columns = []
    for column in _COLUMNS:
        if any(column in flag for flag in flagged):
            columns.append(column)
    rows = []
    for flag in flagged[:_ROWS_SHOWN]:
        rows.append([_format_cell(flag.get(column, "")) for column in columns])
    show_table(columns, rows)
    if len(flagged) > _ROWS_SHOWN:
        say(f"These are the first {_ROWS_SHOWN}. --json lists all.")


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    return str(value)
