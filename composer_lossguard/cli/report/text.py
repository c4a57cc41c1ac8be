"""`lossguard report` in the terminal."""

from composer_lossguard.cli.report.summary import Run
from composer_lossguard.cli.terminal import say, show_table
from composer_lossguard.utils.text import listed, printable

_EPISODES_AT_EACH_END = 10
_SAMPLES_SHOWN = 8


def show(run: Run) -> None:
    say(f"{run.label}: {run.verdict}. {run.headline}", "bold")
    for name, value in run.key_facts.items():
        say(f"{name}: {value}")
    if run.entries:
        counted = ((name, [f"{key} ({n})" for key, n in counts.most_common()]) for name, counts in run.counts.items())
        show_table(("By", "Incidents"), ((name, listed(items, shown=12)) for name, items in counted if items))
        _show_episodes(run)
    if again := run.returning_samples:
        named = (
            f"{x['fingerprint'] if x['sample'] is None else x['sample']} ({len(x['batches'])} times)" for x in again
        )
        say(f"Samples that came back: {listed([*named], _SAMPLES_SHOWN)}. --quarantine FILE lists every bad sample.")
    if run.advice:
        say("Advice", "bold")
    for line in run.advice:
        say(f"- {line}")
    for note in run.notes:
        say(note, "yellow")


def _show_episodes(run: Run) -> None:
    episodes, each = run.episodes, _EPISODES_AT_EACH_END
    hidden = len(episodes) - 2 * each
    rows = [
        (x.span, x.summary, printable(x.worst.message, 400))
        for x in (episodes[:each] + episodes[-each:] if hidden > 0 else episodes)
    ]
    if hidden > 0:
        rows.insert(each, ("...", "", f"{hidden} more; --json lists all"))
    show_table(("Batches", "Episode", "What happened"), rows)
