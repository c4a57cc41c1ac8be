"""`--html`: one page with no script and nothing to fetch, from a template that escapes whatever it is given."""

import json
from bisect import bisect_left, bisect_right
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from composer_lossguard.cli.logs.curve import Curve
from composer_lossguard.cli.report.entries import Episode, whole
from composer_lossguard.cli.report.evaluation import is_loss
from composer_lossguard.cli.report.plots import Chart, Event, chart
from composer_lossguard.cli.report.summary import Run
from composer_lossguard.cli.scan import headline
from composer_lossguard.errors import InputError
from composer_lossguard.utils.text import printable

_EPISODES_AT_EACH_END = 20
_RECORDS_AN_EPISODE = 5
_STEPS_BEFORE, _STEPS_AFTER = 60, 20
_MEASURED = {
    "expert_load": "Load of the busiest expert, over its share",
    "attention_logit": "Largest attention logit",
    "output_logit": "Largest output logit",
    "weight_size": "Typical weight size",
    "update_ratio": "Update size over weight size",
    "grad_over_eps": "Gradient size over Adam's eps",
}


def _write(path: Path, **content: Any) -> None:
    is_other_file = path.exists() and path.suffix not in (".html", ".htm")
    if is_other_file and not path.read_bytes()[:15].lower().startswith(b"<!doctype html"):
        raise InputError(f"--html would overwrite {path}, which is not a page")
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: printable(value, 2000) if type(value) is str else value,
    )
    environment.filters["json"] = lambda value: json.dumps(value, ensure_ascii=False)
    source = (files("composer_lossguard.cli.report") / "page.html").read_text(encoding="utf-8")
    empty: dict[str, Any] = {name: {} for name in ("facts", "advice", "counts", "episodes", "samples", "flagged")}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(environment.from_string(source).render({**empty, "hidden": 0, **content}), encoding="utf-8")


def _curves(curve: Curve, span: tuple[int, int], events: list[Event]) -> list[Chart | None]:
    columns = {"Loss": curve.losses, "Gradient norm": curve.norms, "Learning rate": curve.rates}
    points = {title: zip(curve.steps, values, strict=True) for title, values in columns.items()}
    return [chart(title, {"": points[title]}, span, events) for title in columns]


def _events(run: Run) -> list[Event]:
    events = [Event("episode", x.first, x.last, f"{x.span}: {x.summary}") for x in run.episodes]
    events += [Event("restart", batch, batch, f"restarted at batch {batch}") for batch in run.restarts]
    for entry in run.entries:
        if entry.action in ("rollback", "halt"):
            restored = next((x for x in map(whole, entry.values("restored_batch")) if x is not None), entry.batch)
            events.append(Event(entry.action, restored, entry.batch, entry.message))
    return events


def _chart_around(history: Curve | None, episode: Episode, events: list[Event]) -> Chart | None:
    if history is None:
        return None
    start = bisect_left(history.steps, episode.first - _STEPS_BEFORE)
    end = bisect_right(history.steps, episode.last + _STEPS_AFTER)
    steps, losses = history.steps[start:end], history.losses[start:end]
    if not steps:
        return None
    return chart("The loss around it", {"": zip(steps, losses, strict=True)}, (steps[0], steps[-1]), events)


def write_page(run: Run, path: Path) -> None:
    history, events, charts = run.history, _events(run), []
    if history is not None:
        batches = [history.steps[0], history.steps[-1], *(at for x in events for at in (x.first, x.last))]
        for values in run.measurements.get("eval", {}).values():
            batches += values.keys()  # An evaluation counts finished batches, so the last is past the last step.
        span = min(batches), max(batches)
        loss, *others = _curves(history, span, events)
        measured = {name: {part: x.items() for part, x in parts.items()} for name, parts in run.measurements.items()}
        evaluated = measured.get("eval", {})
        losses = {part: x for part, x in evaluated.items() if is_loss(part)}
        evaluation = chart("Evaluation loss" if losses else "Evaluation", losses or evaluated, span, events)
        charts = [loss, evaluation, *others]
        charts += [chart(title, measured.get(name, {}), span, events) for name, title in _MEASURED.items()]
    each = _EPISODES_AT_EACH_END
    hidden = max(0, len(run.episodes) - 2 * each)
    shown = run.episodes[:each] + run.episodes[-each:] if hidden else run.episodes
    _write(
        path,
        source=f"lossguard report of {run.label}",
        verdict=run.verdict,
        headline=run.headline,
        facts=run.key_facts,
        notes=run.notes if history else [*run.notes, "The folder has no history.csv, so there are no curves to plot."],
        charts=[*filter(None, charts)],
        advice=run.advice,
        counts={name: counts for name, counts in run.counts.items() if counts},
        episodes=[(x, _chart_around(history, x, events), x.highlights(_RECORDS_AN_EPISODE)) for x in shown],
        hidden=hidden,
        samples=run.returning_samples[:50],
    )


def write_scan_page(curve: Curve, result: dict[str, Any], label: str, path: Path) -> None:
    steps = (curve.step_at(row["step"], row.get("epoch", 0)) for row in result["flagged"])
    events = [Event("episode", step, step, f"flagged at step {step}") for step in steps]
    _write(
        path,
        source=f"lossguard scan of {label}",
        verdict=result["verdict"],
        headline=result["reason"],
        notes=[headline(result), *result["notes"]],
        charts=[*filter(None, _curves(curve, (curve.steps[0], curve.steps[-1]), events))],
        flagged=result["flagged"][:200],
    )
