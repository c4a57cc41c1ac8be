"""`lossguard report` in the terminal."""

from pathlib import Path

from composer_lossguard.base.text import listed, printable
from composer_lossguard.cli.report.summary import Run
from composer_lossguard.cli.terminal import say, show_table

_BURSTS_AT_EACH_END = 10


def show(run: Run, page: Path | None = None) -> None:
    say(f"{run.folder}: {run.headline}", "bold")
    if run.entries:
        counted = ((name, [f"{key} ({n})" for key, n in counts.most_common()]) for name, counts in run.counts.items())
        show_table(("By", "Incidents"), ((name, listed(items, shown=12)) for name, items in counted if items))
        _show_timeline(run)
    if run.advice:
        say("Advice", "bold")
    for line in run.advice:
        say(f"- {line}")
    for note in run.notes:
        say(note, "yellow")
    if page is not None:
        say(f"Wrote {page}")


def _show_timeline(run: Run) -> None:
    hidden = len(run.timeline) - 2 * _BURSTS_AT_EACH_END
    shown = run.timeline[:_BURSTS_AT_EACH_END] + run.timeline[-_BURSTS_AT_EACH_END:] if hidden > 0 else run.timeline
    rows = [
        (
            burst.span,
            listed([f"{cause} ({count})" if count > 1 else cause for cause, count in burst.causes.items()]),
            printable(burst.entries[0].message, 400),
        )
        for burst in shown
    ]
    if hidden > 0:
        rows.insert(_BURSTS_AT_EACH_END, ("...", "", f"{hidden} more; --json lists all"))
    show_table(("Batches", "Causes", "First message"), rows)
