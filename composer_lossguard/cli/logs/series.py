"""Logs that keep each metric as a series of its own: MLflow's files, TensorBoard's, and lines such as `5 train 2.1`."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from composer_lossguard.cli.logs.columns import Wanted, companions, optional_value
from composer_lossguard.cli.logs.curve import Curve
from composer_lossguard.cli.logs.source import Source
from composer_lossguard.errors import InputError

_MLFLOW_LINE = re.compile(r"\d{12,14} (\S+) (-?\d+)\b")
_STEP_NAME_VALUE = re.compile(r"^[ \t]*(\d+)[ \t]+([A-Za-z_][\w/.-]*)[ \t]+(\S+)[ \t]*$", re.MULTILINE)


def join(name: str, names: list[str], points: Callable[[str], Iterable[tuple[int, float]]]) -> Curve:
    """The series called `name`, with those of `names` that go with it."""
    curve = Curve(name)
    for step, value in points(name):
        curve.add(step, value)
    curve.finish()
    for other, column in zip(companions(name, names), (curve.norms, curve.rates), strict=False):
        for step, value in points(other) if other else ():
            if (at := bisect_left(curve.steps, step)) < len(curve.steps) and curve.steps[at] == step:
                column[at] = value
    return curve


def is_mlflow_metric(head: str) -> bool:
    return _MLFLOW_LINE.match(head) is not None


def _mlflow_points(source: Source) -> Iterator[tuple[int, float]]:
    """Each line holds the time, the value and the step."""
    for line in source.lines():
        if found := _MLFLOW_LINE.match(line):
            try:
                yield int(found[2]), float(found[1])
            except ValueError:
                raise InputError(f"has {found[1][:40]!r} at step {found[2]}, which is not a number") from None


def read_mlflow_metric(source: Source, name: str) -> Curve:
    return join(name, [], lambda _: _mlflow_points(source))


def read_mlflow_run(metrics: Path, wanted: Wanted) -> Curve:
    names = sorted(file.relative_to(metrics).as_posix() for file in metrics.rglob("*") if file.is_file())
    return join(wanted.choose_loss(names), names, lambda name: _mlflow_points(Source(metrics / name)))


def is_step_name_value(head: str) -> bool:
    """Return whether most lines hold a step, a name and a value, as build-nanogpt writes them."""
    lines = list(filter(str.strip, head.splitlines()))
    return 2 * len(_STEP_NAME_VALUE.findall(head)) > len(lines)


def read_step_name_value(source: Source, wanted: Wanted) -> Curve:
    """Read lines that each hold a step, the name of a metric or a split, and its value."""

    def points(name: str) -> Iterator[tuple[int, float]]:
        for found in filter(None, map(_STEP_NAME_VALUE.match, source.lines())):
            value = optional_value(found[3])
            if found[2] == name and value is not None:
                yield int(found[1]), value

    names = sorted({name for _, name, _ in _STEP_NAME_VALUE.findall(source.head)})
    return join(wanted.choose_loss(names), names, points)


def read_tensorboard(files: Sequence[Path], wanted: Wanted) -> Curve:
    try:
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise InputError(
            "is a TensorBoard event file. Install composer-lossguard with its `tensorboard` extra"
        ) from None
    # Reading is slow, so it is done once. Only what may turn out to be wanted is kept.
    found: dict[str, Curve] = {}
    for event in (event for file in files for event in EventFileLoader(str(file)).Load()):
        for value in event.summary.value:
            if value.metadata.plugin_data.plugin_name in ("scalars", "") and not value.tensor.tensor_shape.dim:
                series = found.setdefault(value.tag, Curve(value.tag))
                if wanted.loss_candidates([value.tag]) or any(companions("", [value.tag])):
                    series.add(event.step, float(make_ndarray(value.tensor)))
    if not found:
        raise InputError("is a TensorBoard event file with no scalars that can be read")
    return join(
        wanted.choose_loss(list(found)), list(found), lambda x: zip(found[x].steps, found[x].losses, strict=True)
    )
