"""Tells the user: the console, the files, their copies, and alerts. Every rank calls it alike, and rank 0 writes."""

import time
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

from composer_lossguard.reporting.advice import Facts, advise
from composer_lossguard.reporting.alerts import Alerts
from composer_lossguard.reporting.causes import Action, Cause
from composer_lossguard.reporting.console import Console
from composer_lossguard.reporting.folder import HISTORY_NAME, LOG_NAME, MEASUREMENTS_NAME, Folder
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.reporting.stored_state import Stored
from composer_lossguard.reporting.uploads import Store, Uploader
from composer_lossguard.utils.text import printable, say

T = TypeVar("T")

_RECENT_INCIDENTS, _RECENT_ROLLBACKS = 5, 8
_ROWS_PER_WRITE, _SECONDS_PER_WRITE = 100, 30
_SECONDS_PER_UPLOAD = 300
# How long the end of a run waits for a store, and for an alert.
_PATIENCE = 10
_ERROR_HEAD = 600
_ERROR_TAIL = 1200


def _describe_error(error: BaseException) -> str:
    """Return the type and the message. A long one keeps both ends: a loader's worker puts the cause last."""
    text = "".join(traceback.format_exception_only(error)).strip()
    if len(text) <= _ERROR_HEAD + _ERROR_TAIL:
        return text
    return f"{text[:_ERROR_HEAD]} ... {text[-_ERROR_TAIL:]}"


class Peers(Protocol):
    """What the reporter needs of the ranks."""

    rank: int
    count: int
    nodes: int

    def broadcast(self, value: T) -> T: ...


@dataclass
class IncidentCounts(Stored):
    """The reporter's part of a checkpoint."""

    run: str | None = None
    """Names the run through all its restarts."""
    incidents: int = 0
    recent_incidents: list[str] = field(default_factory=list)
    recent_rollbacks: list[str] = field(default_factory=list)
    saved_batches: int = 0
    transients_by_host: dict[str, int] = field(default_factory=dict)
    is_from_first_release: bool = False


@dataclass
class RunSummary:
    """Where the run stands, for run.json and for a halt."""

    facts: Facts = field(default_factory=Facts)
    last_good_checkpoint: str | None = None
    skipped_steps: int = 0
    dropped_rows: int = 0
    undone_steps: int = 0
    """Steps that were taken, and then rolled back."""
    is_diverged: bool = False
    dataset: str | None = None
    lost: list[float] = field(default_factory=list)
    """In the units of `LostWork`, as `clock` is."""
    clock: list[float] = field(default_factory=list)


@dataclass
class Outlets:
    """Where incidents go, besides the console and the folder."""

    log_metrics: Callable[[dict[str, float]], None]
    log_layer_metrics: Callable[[dict[str, float]], None]
    """Logs to every logger but the console."""
    stores: Sequence[Store] = ()
    sends_batches: bool = False
    alerts: Alerts | None = None
    on_incident: Callable[[dict[str, Any]], object] | None = None


class IncidentReporter:
    """It is made after any load, when `first_batch` and `counts` say what came before."""

    def __init__(
        self, path: Path, name: str, first_batch: int, ranks: Peers, counts: IncidentCounts, outlets: Outlets
    ) -> None:
        self.path, self.counts, self._ranks, self._outlets = path, counts, ranks, outlets
        self.summarize: Callable[[], RunSummary] = RunSummary
        self.list_checkpoints: Callable[[], dict[int, str]] = dict
        self.before_halt: Callable[[], None] = lambda: None
        self.after_halt: Callable[[], None] = lambda: None
        is_resumed = counts.run is not None or counts.is_from_first_release
        self._start = ranks.broadcast(uuid.uuid4().hex[:12])
        counts.run = counts.run or self._start
        self._folder = Folder(path, counts.run, self._start, first_batch, counts.is_from_first_release)
        self._uploaders = [Uploader(store, self._folder, outlets.sends_batches) for store in outlets.stores]
        self._console = Console()
        self._run: dict[str, Any] = {"name": name, "ranks": ranks.count, "nodes": ranks.nodes, "batch": first_batch}
        self._rows: dict[str, list[Sequence[Any]]] = {HISTORY_NAME: [], MEASUREMENTS_NAME: []}
        self._written_at = self._uploaded_at = time.monotonic()
        self._failures: set[str] = set()
        self._is_unsent = False
        if ranks.rank == 0:
            with self.only_warning(f"read {path}"):
                self._folder.open(is_resumed)

    @property
    def places(self) -> list[str]:
        return [str(self.path), *(store.place for store in self._outlets.stores)]

    @contextmanager
    def only_warning(self, what: str) -> Iterator[None]:
        """An error here would stop one rank alone, and over a log at that."""
        try:
            yield
        except Exception as error:
            if what not in self._failures:
                self._failures.add(what)
                say(f"could not {what}: {error}. Training goes on")

    def note(self, text: str) -> None:
        if self._ranks.rank == 0:
            say(text)

    def metrics(self, values: Mapping[str, float]) -> None:
        """Log the metrics. Those of single layers, which are named SECTION/LAYER/FIGURE, stay off the console."""
        of_model: dict[str, float] = {}
        of_layers: dict[str, float] = {}
        for name, value in values.items():
            group = of_layers if name.count("/") > 1 else of_model
            group[f"lossguard/{name}"] = value
        self._outlets.log_metrics(of_model)
        if of_layers:
            self._outlets.log_layer_metrics(of_layers)

    def begin_fit(self) -> None:
        if self._ranks.rank == 0 and self._run.get("status") == "failed":
            with self.only_warning(f"write in {self.path}"):
                self._folder.forget_error()
        self._run["status"] = "running"
        self.flush()

    def step(self, batch: int, loss: float, grad_norm: float, rate: float) -> None:
        if self._ranks.rank != 0:
            return
        self._run["batch"], now = batch + 1, time.monotonic()
        self._rows[HISTORY_NAME].append((batch, f"{loss:.6g}", f"{grad_norm:.5g}", f"{rate:.5g}"))
        self._console.after_batch(batch)
        if now > self._uploaded_at + _SECONDS_PER_UPLOAD:
            self.flush()
        elif len(self._rows[HISTORY_NAME]) >= _ROWS_PER_WRITE or now > self._written_at + _SECONDS_PER_WRITE:
            self._write()

    def measure(self, batch: int, name: str, by_part: Mapping[str, float]) -> None:
        if self._ranks.rank == 0:
            self._is_unsent = True
            self._rows[MEASUREMENTS_NAME] += [(batch, name, printable(x), f"{y:.5g}") for x, y in by_part.items()]
            if self._run.get("status") == "finished":  # Composer runs the last evaluation after the end of the fit.
                self.flush()

    def incident(self, incident: Incident) -> None:
        counts = self.counts
        counts.incidents += 1
        counts.recent_incidents = [*counts.recent_incidents[-_RECENT_INCIDENTS:], incident.message]
        if incident.action is Action.ROLLBACK:
            counts.recent_rollbacks = [*counts.recent_rollbacks[1 - _RECENT_ROLLBACKS :], incident.message]
        if incident.cause is Cause.TRANSIENT:
            for host in {detail["host"] for detail in incident.details if detail.get("rank") in incident.ranks}:
                counts.transients_by_host[host] = counts.transients_by_host.get(host, 0) + 1
        self.metrics({"incidents": counts.incidents})
        if incident.action is Action.HALT:
            self.before_halt()
        if self._ranks.rank == 0:
            self._write_incident(incident)

    def _write_incident(self, incident: Incident) -> None:
        outlets, is_alerted = self._outlets, incident.is_alerted
        record = incident.as_record(run=self.counts.run, start=self._start)
        self._console.send(incident, lambda: self._advice(incident, self.summarize()))
        self._is_unsent = True
        with self.only_warning(f"write {self.path / LOG_NAME}"):
            self._folder.add_record(record)
        if outlets.on_incident:
            with self.only_warning("call on_incident"):
                outlets.on_incident(record)
        if is_alerted and outlets.alerts:
            summary = self.summarize()
            outlets.alerts.send(incident, self._advice(incident, summary), self._footer(summary))
        if is_alerted:
            self.flush()
        else:
            self._upload(is_urgent=False)

    def _upload(self, is_urgent: bool) -> None:
        for uploader in self._uploaders:
            uploader.request(is_urgent)

    def _footer(self, summary: RunSummary) -> list[str]:
        return [
            f"Last good checkpoint: {summary.last_good_checkpoint or 'none has been saved and then trained from'}",
            f"For the full report, run: lossguard report {self.path}",
        ]

    def end_with_halt(self, incident: Incident) -> str:
        """The message to raise, once the log and the alert are out and the checkpoints have been uploaded."""
        lines = [f"lossguard stopped the run with {incident.cause}: {replace(incident, advice='').message}"]
        if self._ranks.rank == 0:
            summary, counts = self.summarize(), self.counts
            others = [x for x in counts.recent_incidents[:-1] if x not in counts.recent_rollbacks]
            for title, items in (("Recent incidents", others), ("Rollbacks tried", counts.recent_rollbacks)):
                lines += [f"{title}:", *(f"  {item}" for item in items)] if items else []
            checkpoint, report = self._footer(summary)
            lines += [checkpoint, "What to try: " + " ".join(self._advice(incident, summary)), report]
        self.end("halted")
        # This also holds the other ranks until the log is safe: the launcher ends all when one exits.
        message = self._ranks.broadcast("\n".join(map(printable, lines)))
        self.after_halt()
        return message

    def _advice(self, incident: Incident, summary: RunSummary) -> list[str]:
        return [incident.advice] if incident.advice else advise(incident.cause, summary.facts, incident.details)

    def flush(self) -> None:
        if self._ranks.rank == 0:
            self._write()
            self._upload(is_urgent=True)
            self._uploaded_at = time.monotonic()

    def end(self, status: str | None = None) -> None:
        """With a `status`, the fit is over. A halt also leaves the fit with an error, and stays a halt."""
        if status == "failed" and self._run.get("status") != "running":
            return
        if status:
            self._run["status"] = status
        if self._ranks.rank == 0:
            self._is_unsent = False
            self._console.sum_up()
            self.flush()
            deadline = time.monotonic() + _PATIENCE
            for uploader in self._uploaders:
                uploader.wait(deadline)
            if self._outlets.alerts:
                self._outlets.alerts.wait(_PATIENCE)

    def fail(self, error: BaseException) -> None:
        """Record the exception that has ended the fit. Any rank may call it alone: it makes no collective."""
        if self._run.get("status") == "halted":
            return
        text = _describe_error(error)
        if self._ranks.rank != 0:
            text += f" (on rank {self._ranks.rank})"
        with self.only_warning(f"write the error in {self.path}"):
            self._folder.add_error(text)
        self._run["status"] = "failed"
        self.end()

    def close(self) -> None:
        """An evaluation outside a fit, or after it, may have left something to send."""
        if self._is_unsent:
            self.end()

    def _whole_checkpoints(self) -> dict[int, str]:
        """Return the checkpoints by batch, without one whose save may be what ended the run."""
        checkpoints = self.list_checkpoints()
        if self._run.get("status") == "failed":
            checkpoints.pop(self._run["batch"], None)
        return checkpoints

    def _write(self) -> None:
        self._written_at = time.monotonic()
        rows, self._rows = self._rows, {name: [] for name in self._rows}
        with self.only_warning("list the checkpoints"):
            self._run["checkpoints"] = self._whole_checkpoints()
        with self.only_warning(f"write the history in {self.path}"):
            self._folder.describe_run({**self._run, **asdict(self.summarize())})
            for name in rows:
                if rows[name]:
                    self._folder.add_rows(name, rows[name])
