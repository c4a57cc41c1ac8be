"""Chooses what the page plots: a run's curves and measurements, with its incidents marked on them."""

from bisect import bisect_left, bisect_right

from composer_lossguard.checks.logs.curve import Curve
from composer_lossguard.checks.outcome.entries import Entry, as_int
from composer_lossguard.checks.outcome.episodes import Episode
from composer_lossguard.checks.outcome.evaluation import is_loss
from composer_lossguard.cli.report.plots import Chart, Event, Points, make_chart
from composer_lossguard.cli.report.summary import Run

_STEPS_BEFORE_EPISODE = 60
_STEPS_AFTER_EPISODE = 20
_MEASUREMENT_TITLES = {
    "expert_load": "Load of the busiest expert, over its share",
    "attention_logit": "Largest attention logit",
    "output_logit": "Largest output logit",
    "weight_size": "Typical weight size",
    "update_ratio": "Update size over weight size",
    "grad_over_eps": "Gradient size over Adam's eps",
}


def events_of(run: Run) -> list[Event]:
    """Return the episodes, restarts, rollbacks and halts that the charts mark."""
    events = []
    for episode in run.episodes:
        events.append(Event("episode", episode.first, episode.last, f"{episode.span}: {episode.summary}"))
    for batch in run.restarts:
        events.append(Event("restart", batch, batch, f"restarted at batch {batch}"))
    for entry in run.entries:
        if entry.action in ("rollback", "halt"):
            events.append(Event(entry.action, _restored_batch(entry), entry.batch, entry.message))
    return events


def run_charts(run: Run, events: list[Event]) -> list[Chart]:
    """Return the charts of the whole run, which share one span of batches. A run without a history has none."""
    if run.history is None:
        return []
    span = _span_of(run, run.history, events)
    loss, norm, rate = _curve_charts(run.history, span, events)
    charts = [loss, _evaluation_chart(run, span, events), norm, rate]
    for name, title in _MEASUREMENT_TITLES.items():
        charts.append(make_chart(title, _measured_series(run, name), span, events))
    return list(filter(None, charts))


def scan_charts(curve: Curve, events: list[Event]) -> list[Chart]:
    """Return the charts of a scanned log."""
    span = (curve.steps[0], curve.steps[-1])
    return list(filter(None, _curve_charts(curve, span, events)))


def episode_chart(history: Curve | None, episode: Episode, events: list[Event]) -> Chart | None:
    """Return a chart of the loss around one episode, or None if the history has no steps there."""
    if history is None:
        return None
    start = bisect_left(history.steps, episode.first - _STEPS_BEFORE_EPISODE)
    end = bisect_right(history.steps, episode.last + _STEPS_AFTER_EPISODE)
    steps = history.steps[start:end]
    if not steps:
        return None
    points = (steps, history.losses[start:end])
    return make_chart("The loss around it", {"": points}, (steps[0], steps[-1]), events)


def _restored_batch(entry: Entry) -> int:
    """Return the batch that a rollback went back to, or the incident's own batch if it names none."""
    for value in entry.values("restored_batch"):
        batch = as_int(value)
        if batch is not None:
            return batch
    return entry.batch


def _span_of(run: Run, history: Curve, events: list[Event]) -> tuple[int, int]:
    """Return the first and the last batch of anything that is drawn."""
    batches = [history.steps[0], history.steps[-1]]
    for event in events:
        batches += [event.first, event.last]
    # An evaluation counts finished batches, so the last one comes after the last step.
    for values in run.measurements.get("eval", {}).values():
        batches += values.keys()
    return min(batches), max(batches)


def _curve_charts(curve: Curve, span: tuple[int, int], events: list[Event]) -> list[Chart | None]:
    """Return the charts of the loss, the gradient norm and the learning rate, with None for any that is not logged."""
    columns = {"Loss": curve.losses, "Gradient norm": curve.norms, "Learning rate": curve.rates}
    charts = []
    for title, values in columns.items():
        charts.append(make_chart(title, {"": (curve.steps, values)}, span, events))
    return charts


def _evaluation_chart(run: Run, span: tuple[int, int], events: list[Event]) -> Chart | None:
    """Return a chart of the evaluation losses, or of all evaluation metrics if none of them is a loss."""
    metrics = _measured_series(run, "eval")
    losses = {name: points for name, points in metrics.items() if is_loss(name)}
    if losses:
        return make_chart("Evaluation loss", losses, span, events)
    return make_chart("Evaluation", metrics, span, events)


def _measured_series(run: Run, name: str) -> dict[str, Points]:
    """Return the points of one measurement, for each layer or metric that it was taken of."""
    parts = run.measurements.get(name, {})
    return {part: (list(values), list(values.values())) for part, values in parts.items()}
