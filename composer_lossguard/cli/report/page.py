"""`lossguard report --html`: one page with no script and nothing to fetch."""

import json
from collections.abc import Mapping
from importlib.resources import files
from itertools import cycle
from pathlib import Path
from string import Template

from composer_lossguard.base.text import listed
from composer_lossguard.cli.report.patterns import Entry
from composer_lossguard.cli.report.plots import as_text, plot
from composer_lossguard.cli.report.summary import Run
from composer_lossguard.errors import InputError
from composer_lossguard.records.history import read_history

_PALETTE = ("#d55e00", "#8e5bd0", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#8c6d31", "#7f7f7f")
_ROWS_AT_EACH_END = 250
_COUNTS_SHOWN = 8


def write_page(run: Run, path: Path) -> None:
    if path.suffix in (".jsonl", ".csv", ".json", ".safetensors") and path.exists():
        raise InputError(f"--html would overwrite {path}, which is not a page")
    colours = dict(zip((cause for cause, _ in run.counts["cause"].most_common()), cycle(_PALETTE), strict=False))
    page = Template((files("composer_lossguard.cli.report") / "page.html").read_text(encoding="utf-8")).substitute(
        folder=as_text(run.folder),
        headline=as_text(run.headline),
        notes="".join(f'<p class="note">{as_text(note)}</p>' for note in run.notes),
        plots=_plots(run, colours),
        findings=_counts(run, colours) + _advice(run) + _timeline(run, colours) if run.entries else "",
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, encoding="utf-8")


def _plots(run: Run, colours: Mapping[str, str]) -> str:
    history = read_history(run.folder)
    if not history:
        return '<p class="note">The folder has no history.csv, so there are no curves to plot.</p>'
    batches = [history[0][0], history[-1][0], *(entry.batch for entry in run.entries)]
    span = min(batches), max(batches)
    losses, norms = [(batch, loss) for batch, loss, _ in history], [(batch, norm) for batch, _, norm in history]
    return plot("Loss", losses, span, run.entries, colours) + plot("Gradient norm", norms, span, run.entries, colours)


def _cause(cause: str, colours: Mapping[str, str]) -> str:
    return f'<span class="dot" style="background:{colours[cause]}"></span>{as_text(cause)}'


def _counts(run: Run, colours: Mapping[str, str]) -> str:
    tables = []
    for name, counts in run.counts.items():
        shown = 2 * _COUNTS_SHOWN if name == "cause" else _COUNTS_SHOWN
        rows = "".join(
            f"<tr><td>{_cause(key, colours) if name == 'cause' else as_text(key)}</td><td>{count}</td></tr>"
            for key, count in counts.most_common(shown)
        )
        if len(counts) > shown:
            rows += f'<tr><td colspan="2">and {len(counts) - shown} more</td></tr>'
        tables.append(
            f'<table id="by-{name}"><caption>By {name}</caption>{rows or "<tr><td>not known</td></tr>"}</table>'
        )
    return f'<div class="counts">{"".join(tables)}</div>'


def _advice(run: Run) -> str:
    items = "".join(f"<li>{as_text(line)}</li>" for line in run.advice)
    return f'<h2>Advice</h2><ul id="advice">{items}</ul>' if items else ""


def _row(entry: Entry, colours: Mapping[str, str]) -> str:
    message = as_text(entry.message)
    if entry.details:
        details = "\n".join(as_text(json.dumps(detail, ensure_ascii=False)) for detail in entry.details)
        message = f"<details><summary>{message}</summary><pre>{details}</pre></details>"
    cells = (entry.batch, _cause(entry.cause, colours), as_text(entry.action), listed(entry.ranks), message)
    return "<tr>" + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>"


def _timeline(run: Run, colours: Mapping[str, str]) -> str:
    hidden = len(run.entries) - 2 * _ROWS_AT_EACH_END
    shown = run.entries[:_ROWS_AT_EACH_END] + run.entries[-_ROWS_AT_EACH_END:] if hidden > 0 else run.entries
    rows = [_row(entry, colours) for entry in shown]
    if hidden > 0:
        rows.insert(_ROWS_AT_EACH_END, f'<tr><td colspan="5">{hidden} more are in the log</td></tr>')
    head = "".join(f"<th>{name}</th>" for name in ("Batch", "Cause", "Action", "Ranks", "What happened"))
    return f'<h2>Timeline</h2><table id="timeline"><thead><tr>{head}</tr></thead><tbody>{"".join(rows)}</tbody></table>'
