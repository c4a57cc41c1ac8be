"""Terminal output in which users' text is never read as markup or as control codes."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from composer_lossguard.utils.text import printable


def terminal() -> Console:
    """Return a console for standard output that reads no markup in what it prints."""
    return Console(markup=False, emoji=False, highlight=False)


def plain(value: object, style: str = "") -> Text:
    """Return the value as text, with escapes for control codes and for what the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    encoded = printable(str(value)).encode(encoding, "backslashreplace")
    return Text(encoded.decode(encoding), style)


def say(value: object, style: str = "") -> None:
    """Print one line, and leave its wrapping to the terminal."""
    terminal().print(plain(value, style), soft_wrap=True)


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. A cell that is too long is folded, and never cut."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    terminal().print(table)
