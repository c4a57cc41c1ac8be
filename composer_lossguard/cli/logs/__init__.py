"""Reads a loss curve from the logs that people already have, with the gradient norm and the rate if they are there."""

from pathlib import Path

from composer_lossguard.cli.logs import composer_text, json_logs, pairs, series, tables
from composer_lossguard.cli.logs.columns import Wanted
from composer_lossguard.cli.logs.curve import Curve
from composer_lossguard.cli.logs.source import Source
from composer_lossguard.errors import InputError
from composer_lossguard.reporting.folder import HISTORY_NAME


def read_curve(path: Path, wanted: Wanted) -> Curve:
    """A file's format is told from its content, never from its name."""
    try:
        curve = _read_folder(path, wanted) if path.is_dir() else _read_file(path, wanted)
        curve.finish()
        return curve
    except InputError as error:
        raise InputError(f"{path} {error}") from None


def _read_folder(path: Path, wanted: Wanted) -> Curve:
    for history in (path / HISTORY_NAME, path / "lossguard" / HISTORY_NAME):
        if history.is_file():
            return _read_file(history, wanted)
    if (path / "metrics").is_dir():
        return series.read_mlflow_run(path / "metrics", wanted)
    events = sorted(path.rglob("*tfevents*"))
    if len({file.parent for file in events}) > 1:
        raise InputError(f"holds several TensorBoard runs. Name one, such as {events[0].parent}")
    if not events:
        raise InputError(
            "is a folder, but not one of the guard, of an MLflow run or of TensorBoard. Name the log file in it"
        )
    return series.read_tensorboard(events, wanted)


def _read_file(path: Path, wanted: Wanted) -> Curve:
    source = Source(path)
    if source.is_tensorboard:
        return series.read_tensorboard([path], wanted)
    if json_logs.recognises(source.head):
        return json_logs.read(source, wanted)
    if series.is_mlflow_metric(source.head):
        return series.read_mlflow_metric(source, path.name)
    if tables.has_known_columns(source.head, wanted):
        return tables.read(source, wanted)
    if series.is_step_name_value(source.head):
        return series.read_step_name_value(source, wanted)
    if composer_text.recognises(source):
        return composer_text.read(source, wanted)
    return pairs.read(source, wanted) or tables.read(source, wanted)
