"""Logs that keep each metric as a series of its own: MLflow's files, TensorBoard's, and lines such as `5 train 2.1`."""

import re
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from composer_lossguard.checks.logs.cells import optional_value
from composer_lossguard.checks.logs.columns import Wanted, find_companions
from composer_lossguard.checks.logs.curve import Curve
from composer_lossguard.checks.logs.source import Source
from composer_lossguard.errors import InputError

Points = Iterable[tuple[int, float] | None]
"""Pairs of a step and a value, with None for each line of the series that holds no such pair."""

_MLFLOW_LINE = re.compile(r"(?P<time>\d{12,14}) (?P<value>\S+) (?P<step>-?\d+)\b")
_STEP_NAME_VALUE = re.compile(
    r"^[ \t]*(?P<step>\d+)[ \t]+(?P<name>[A-Za-z_][\w/.-]*)[ \t]+(?P<value>\S+)[ \t]*$", re.MULTILINE
)


def join_series(loss: str, names: list[str], points_of: Callable[[str], Points]) -> Curve:
    """Build a curve from the series of the loss, with the gradient norm and the rate if `names` has them.

    `points_of` reads the series of one name.
    """
    curve = Curve(loss)
    for point in points_of(loss):
        if point is None:
            curve.unreadable += 1
        else:
            curve.add(*point)
    curve.finish()

    companions = find_companions(loss, names)
    if companions.norm:
        _fill_column(curve.norms, curve.steps, points_of(companions.norm))
    if companions.rate:
        _fill_column(curve.rates, curve.steps, points_of(companions.rate))
    return curve


def _fill_column(column: array, steps: array, points: Points) -> None:
    """Write each point into the row that has its step. A point at a step that has no loss is left out."""
    for step, value in filter(None, points):
        row = bisect_left(steps, step)
        if row < len(steps) and steps[row] == step:
            column[row] = value


def is_mlflow_metric(head: str) -> bool:
    """Return whether a file that begins with this text is one metric in MLflow's file store."""
    return _MLFLOW_LINE.match(head) is not None


def read_mlflow_metric(source: Source, name: str) -> Curve:
    """Read the file of one MLflow metric as the loss."""
    return join_series(name, [], lambda _: _mlflow_points(source))


def read_mlflow_run(metrics: Path, wanted: Wanted) -> Curve:
    """Read the `metrics` folder of an MLflow run, where the path of each file is a metric's name."""
    names = sorted(file.relative_to(metrics).as_posix() for file in metrics.rglob("*") if file.is_file())
    return join_series(wanted.choose_loss(names), names, lambda name: _mlflow_points(Source(metrics / name)))


def _mlflow_points(source: Source) -> Points:
    """Yield the points in the file of one MLflow metric."""
    for line in filter(str.strip, source.lines()):
        match = _MLFLOW_LINE.match(line)
        if match is None:
            yield None
            continue
        try:
            yield int(match["step"]), float(match["value"])
        except ValueError:
            raise InputError(f"has {match['value'][:40]!r} at step {match['step']}, which is not a number") from None


def is_step_name_value(head: str) -> bool:
    """Return whether most lines hold a step, a name and a value, as build-nanogpt writes them."""
    lines = list(filter(str.strip, head.splitlines()))
    matches = _STEP_NAME_VALUE.findall(head)
    return len(matches) > len(lines) / 2


def read_step_name_value(source: Source, wanted: Wanted) -> Curve:
    """Read lines that each hold a step, the name of a metric or a split, and its value."""

    def points_of(name: str) -> Points:
        for line in source.lines():
            match = _STEP_NAME_VALUE.match(line)
            if match is None or match["name"] != name:
                continue
            value = optional_value(match["value"])
            if value is None:
                yield None
            else:
                yield int(match["step"]), value

    names = sorted({match["name"] for match in _STEP_NAME_VALUE.finditer(source.head)})
    return join_series(wanted.choose_loss(names), names, points_of)


def read_tensorboard(files: Sequence[Path], wanted: Wanted) -> Curve:
    """Read the event files of one TensorBoard run."""
    # Reading is slow, so it is done once, before the loss is chosen. Only the series that may be needed keep points.
    series: dict[str, Curve] = {}
    for tag, step, read_value in _tensorboard_scalars(files):
        if tag not in series:
            series[tag] = Curve(tag)
        may_be_loss = bool(wanted.loss_candidates([tag]))
        may_be_companion = any(find_companions("", [tag]))
        if may_be_loss or may_be_companion:
            series[tag].add(step, float(read_value()))
    if not series:
        raise InputError("is a TensorBoard event file with no scalars that can be read")

    def points_of(tag: str) -> Points:
        return zip(series[tag].steps, series[tag].losses, strict=True)

    tags = list(series)
    return join_series(wanted.choose_loss(tags), tags, points_of)


def _tensorboard_scalars(files: Sequence[Path]) -> Iterator[tuple[str, int, Callable[[], float]]]:
    """Yield the tag and the step of each scalar in these event files, with a function that decodes its value."""
    try:
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise InputError(
            "is a TensorBoard event file. Install composer-lossguard with its `tensorboard` extra"
        ) from None

    for file in files:
        for event in EventFileLoader(str(file)).Load():
            for value in event.summary.value:
                plugin = value.metadata.plugin_data.plugin_name
                if plugin in ("scalars", "") and not value.tensor.tensor_shape.dim:
                    yield value.tag, event.step, partial(make_ndarray, value.tensor)
