"""Tells the user: the console, the files, their copies, and alerts. Every rank calls it alike, and rank 0 writes."""

import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NoReturn, Protocol, TypeVar

from composer_lossguard.errors import TrainingHalted
from composer_lossguard.reporting.advice import Facts, advise
from composer_lossguard.reporting.alerts import Alerts
from composer_lossguard.reporting.causes import Action, Cause
from composer_lossguard.reporting.console import Console
from composer_lossguard.reporting.folder import HISTORY_NAME, LOG_NAME, MEASUREMENTS_NAME, Folder
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.reporting.uploads import Store, Uploads
from composer_lossguard.utils.stored import Stored
from composer_lossguard.utils.text import printable, say

T = TypeVar("T")

_RECENT_INCIDENTS = 5
_ROWS_PER_WRITE, _SECONDS_PER_WRITE = 100, 30
_SECONDS_PER_UPLOAD = 300
# How long the end of a run waits for a store, and for an alert.
_PATIENCE = 10


class Peers(Protocol):
    rank: int
    count: int
    nodes: int

    def broadcast(self, value: T) -> T: ...


@dataclass
class IncidentCounts(Stored):
    run: str | None = None
    """Names the run through all its restarts."""
    incidents: int = 0
    recent_incidents: list[str] = field(default_factory=list)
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


@dataclass
class Outlets:
    log_metrics: Callable[[dict[str, float]], None]
    stores: Sequence[Store] = ()
    sends_batches: bool = False
    alerts: Alerts | None = None
    on_incident: Callable[[dict[str, Any]], object] | None = None


class IncidentReporter:
    """It is made after any load, when `first_batch` and `tally` say what came before."""

    def __init__(
        self, path: Path, name: str, first_batch: int, ranks: Peers, tally: IncidentCounts, outlets: Outlets
    ) -> None:
        self.path, self.tally, self._ranks, self._outlets = path, tally, ranks, outlets
        self.standing: Callable[[], RunSummary] = RunSummary
        self.before_halt: Callable[[], None] = lambda: None
        is_resumed = tally.run is not None or tally.is_from_first_release
        self._start = ranks.broadcast(uuid.uuid4().hex[:12])
        tally.run = tally.run or self._start
        self._folder = Folder(path, tally.run, self._start, first_batch, tally.is_from_first_release)
        self._uploads = Uploads(outlets.stores, self._folder, outlets.sends_batches)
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
        self._outlets.log_metrics({f"lossguard/{name}": value for name, value in values.items()})

    def begin_fit(self) -> None:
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

    def incident(self, incident: Incident) -> None:
        """An incident whose action is to halt raises TrainingHalted."""
        tally = self.tally
        earlier = tally.recent_incidents
        tally.incidents += 1
        tally.recent_incidents = [*earlier, incident.message][-_RECENT_INCIDENTS:]
        if incident.cause is Cause.TRANSIENT:
            for host in {detail["host"] for detail in incident.details if detail.get("rank") in incident.ranks}:
                tally.transients_by_host[host] = tally.transients_by_host.get(host, 0) + 1
        self.metrics({"incidents": tally.incidents})
        if incident.action is Action.HALT:
            self._halt(incident, earlier)
        if self._ranks.rank == 0:
            self._tell(incident)

    def _tell(self, incident: Incident) -> None:
        outlets, is_grave = self._outlets, incident.is_grave
        record = incident.as_record(run=self.tally.run, start=self._start)
        self._console.tell(incident)
        self._is_unsent = True
        with self.only_warning(f"write {self.path / LOG_NAME}"):
            self._folder.add_record(record)
        if outlets.on_incident:
            with self.only_warning("call on_incident"):
                outlets.on_incident(record)
        if is_grave and outlets.alerts:
            standing = self.standing()
            outlets.alerts.tell(
                incident, advise(incident.cause, standing.facts, incident.details), self._footer(standing)
            )
        if is_grave:
            self.flush()
        else:
            self._uploads.request()

    def _footer(self, standing: RunSummary) -> list[str]:
        return [
            f"Last good checkpoint: {standing.last_good_checkpoint or 'none has been saved and then trained from'}",
            f"For the whole story, run: lossguard report {self.path}",
        ]

    def _halt(self, incident: Incident, earlier: list[str]) -> NoReturn:
        self.before_halt()
        lines = [f"lossguard stopped the run with {incident.cause}: {incident.message}"]
        if self._ranks.rank == 0:
            self._tell(incident)
            standing = self.standing()
            for title, items in (("Recent incidents", earlier), ("Rollbacks tried", standing.facts.tried)):
                lines += [f"{title}:", *(f"  {item}" for item in items)] if items else []
            checkpoint, report = self._footer(standing)
            lines += [
                checkpoint,
                "What to try: " + " ".join(advise(incident.cause, standing.facts, incident.details)),
                report,
            ]
        self.end("halted")
        # This also holds the other ranks until the log is safe: the launcher ends all when one exits.
        raise TrainingHalted(self._ranks.broadcast("\n".join(map(printable, lines))), incident.cause.value)

    def flush(self) -> None:
        if self._ranks.rank == 0:
            self._write()
            self._uploads.request(urgent=True)
            self._uploaded_at = time.monotonic()

    def end(self, status: str | None = None) -> None:
        """With a `status`, the fit is over. A halt also leaves the fit with an error, and stays a halt."""
        if status == "failed" and self._run.get("status") != "running":
            return
        if self._ranks.rank == 0:
            self._run.update({"status": status} if status else {})
            self._is_unsent = False
            self._console.sum_up()
            self.flush()
            self._uploads.wait(_PATIENCE)
            if self._outlets.alerts:
                self._outlets.alerts.wait(_PATIENCE)

    def close(self) -> None:
        """An evaluation outside a fit, or after it, may have left something to send."""
        if self._is_unsent:
            self.end()

    def _write(self) -> None:
        self._written_at = time.monotonic()
        rows, self._rows = self._rows, {name: [] for name in self._rows}
        with self.only_warning(f"write the history in {self.path}"):
            self._folder.describe_run({**self._run, **asdict(self.standing())})
            for name in rows:
                if rows[name]:
                    self._folder.add_rows(name, rows[name])
