"""The places that the log is copied to: beside the checkpoints, and into the run's loggers."""

import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from composer import Logger, State
from composer.loggers import (
    ConsoleLogger,
    LoggerDestination,
    MLFlowLogger,
    ProgressBarLogger,
    RemoteUploaderDownloader,
    WandBLogger,
)
from composer.utils import format_name_with_dist, maybe_create_object_store_from_uri, parse_uri

from composer_lossguard.errors import InputError
from composer_lossguard.hosts.ranks import Ranks
from composer_lossguard.hosts.saved_checkpoints import saved_checkpoints
from composer_lossguard.hosts.savers import ComposerSaver, Saver, find_savers
from composer_lossguard.reporting.folder import LOG_NAME
from composer_lossguard.reporting.reporter import IncidentCounts, IncidentReporter, Outlets
from composer_lossguard.reporting.store import Store
from composer_lossguard.utils.text import say

_SUBFOLDER = "lossguard"


def _download(fetch_to: Callable[[Path], Any]) -> bytes | None:
    with tempfile.TemporaryDirectory() as folder:
        try:
            fetch_to(Path(folder, "file"))
        except FileNotFoundError:
            return None
        return Path(folder, "file").read_bytes()


def _in_folder(folder: Path) -> Store:
    def put(name: str, source: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        Path(shutil.copyfile(source, folder / f".{name}.part")).replace(folder / name)

    return Store(str(folder), put, lambda name: _download(partial(shutil.copyfile, folder / name)))


def _in_object_store(place: str, store: Callable[[], Any], prefix: str) -> Store:
    return Store(
        place,
        lambda name, source: store().upload_object(f"{prefix}/{name}", source),
        lambda name: _download(lambda target: store().download_object(f"{prefix}/{name}", target)),
    )


def _in_mlflow(logger: Any) -> Store:
    client, run = logger._mlflow_client, logger._run_id

    def fetch(name: str) -> bytes | None:
        if f"{_SUBFOLDER}/{name}" not in [file.path for file in client.list_artifacts(run, _SUBFOLDER)]:
            return None
        with tempfile.TemporaryDirectory() as folder:
            return Path(client.download_artifacts(run, f"{_SUBFOLDER}/{name}", folder)).read_bytes()

    return Store("MLflow's artifacts", lambda name, source: client.log_artifact(run, str(source), _SUBFOLDER), fetch)


def _in_wandb(run: Any) -> Store:
    files = _in_folder(Path(run.dir, _SUBFOLDER))

    def put(name: str, source: Path) -> None:
        files.put(name, source)
        run.save(str(Path(run.dir, _SUBFOLDER, name)), base_path=run.dir, policy="now")

    return Store("W&B's files", put)


def _through_upload_file(logger: LoggerDestination, state: State, prefix: str) -> Store:
    def put(name: str, source: Path) -> None:
        if name.startswith(Path(LOG_NAME).stem):
            logger.upload_file(state, f"{prefix}/{name}", source, overwrite=True)

    return Store(type(logger).__name__, put)


def find_stores(state: State, logger: Logger, savers: list[Saver], folder: Path, prefix: str) -> list[Store]:
    """For rank 0. `prefix` is the guard's folder as the user named it."""
    stores = []
    if saver := next((saver for saver in savers if isinstance(saver, ComposerSaver)), None):
        beside = str(Path(saver.folder, _SUBFOLDER))
        if saver.store is not None:
            stores.append(_in_object_store(saver.uri(beside), partial(getattr, saver, "store"), beside))
        elif Path(beside).resolve() != folder.resolve():
            stores.append(_in_folder(Path(beside).absolute()))
    for destination in logger.destinations:
        if isinstance(destination, MLFlowLogger):
            stores += [_in_mlflow(destination)] if destination._enabled else []
        elif isinstance(destination, WandBLogger):
            stores += [_in_wandb(run)] if (run := sys.modules["wandb"].run) else []
        elif isinstance(destination, RemoteUploaderDownloader):
            # Not through its own queue, where a failed upload would be raised later, on rank 0 alone.
            place = f"{destination.remote_backend_name}://{destination.remote_bucket_name}/{prefix}"
            stores.append(_in_object_store(place, partial(getattr, destination, "remote_backend"), prefix))
        elif type(destination).upload_file is not LoggerDestination.upload_file:
            stores.append(_through_upload_file(destination, state, prefix))
    return stores


def download_folder(uri: str, target: Path) -> None:
    """Fetch the guard's files from the remote folder that holds them, or from one above it."""
    prefix = parse_uri(uri)[2].rstrip("/")
    try:
        store: Any = maybe_create_object_store_from_uri(uri)
        paths = [Path(name) for name in store.list_objects(prefix)]
        folders = {path.parent for path in paths if path.name in (LOG_NAME, "run.json") and path.is_relative_to(prefix)}
        if len(folders) != 1:
            raise InputError(f"{uri} holds {'the files of several runs' if folders else 'no files of the guard'}")
        for path in paths:
            if path.parent in folders and path.suffix in (".jsonl", ".csv", ".json"):
                store.download_object(str(path), target / path.name)
    except InputError:
        raise
    except Exception as error:  # each store has errors of its own
        raise InputError(f"{uri} cannot be read: {error}") from None


def _log_off_console(state: State, logger: Logger, metrics: dict[str, float]) -> None:
    """Log the metrics to every logger that does not print them."""
    for destination in logger.destinations:
        if not isinstance(destination, ConsoleLogger | ProgressBarLogger):
            destination.log_metrics(metrics, int(state.timestamp.batch))


def open_reporter(
    state: State, logger: Logger, ranks: Ranks, folder: str, counts: IncidentCounts, **more: Any
) -> IncidentReporter:
    name = format_name_with_dist(folder, str(state.run_name))
    path = Path(name).expanduser().absolute()
    outlets = Outlets(logger.log_metrics, partial(_log_off_console, state, logger), **more)
    if ranks.rank == 0:
        try:
            outlets.stores = find_stores(state, logger, find_savers(state, logger), path, name.strip("/"))
        except Exception as error:  # it would stop rank 0 alone
            say(f"the log stays on this node, because a place to copy it to failed: {error}")
    reporter = IncidentReporter(path, str(state.run_name), int(state.timestamp.batch), ranks, counts, outlets)
    reporter.list_checkpoints = partial(saved_checkpoints, state, logger)
    return reporter
