"""Sends incidents and metrics to the console, the run's folder, its copies and alerts.

Every rank makes the same calls, so that the counts agree. Only rank 0 prints and writes.
"""

import math
import shlex
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from composer_lossguard.reporting.background import Background
from composer_lossguard.reporting.causes import Action, Cause
from composer_lossguard.reporting.console import Console
from composer_lossguard.reporting.facts import Facts
from composer_lossguard.reporting.folder import Folder
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.reporting.run_log import HISTORY_NAME, LOG_NAME, MEASUREMENTS_NAME, RunLog
from composer_lossguard.reporting.store import Store
from composer_lossguard.reporting.stored_state import Stored
from composer_lossguard.reporting.uploads import Uploader
from composer_lossguard.utils.error_text import describe_error
from composer_lossguard.utils.text import as_cell, printable, say

if TYPE_CHECKING:
    from composer_lossguard.reporting.alerts import Alerts

T = TypeVar("T")

# A halt's message lists this many of the latest incidents, the halt included,
_RECENT_INCIDENTS = 6
# and this many of the latest rollbacks.
_RECENT_ROLLBACKS = 8
_STEPS_PER_WRITE = 100
_SECONDS_PER_WRITE = 30
_SECONDS_PER_UPLOAD = 300
# Of a long error message, this many characters are kept from its start and from its end.
_ERROR_HEAD = 600
_ERROR_TAIL = 1200


class Peers(Protocol):
    """The part of `Ranks` that the reporter uses. Naming it here keeps torch out of this package."""

    rank: int
    count: int
    nodes: int

    def broadcast(self, value: T) -> T: ...


@dataclass
class IncidentCounts(Stored):
    """The reporter's part of a checkpoint."""

    run: str | None = None
    """The run's id, which stays the same through all its restarts."""
    incidents: int = 0
    recent_incidents: list[str] = field(default_factory=list)
    recent_rollbacks: list[str] = field(default_factory=list)
    saved_batches: int = 0
    transients_by_host: dict[str, int] = field(default_factory=dict)
    is_from_first_release: bool = False


@dataclass
class RunSummary:
    """The run's current totals, for run.json and for the message of a halt."""

    facts: Facts = field(default_factory=Facts)
    last_good_checkpoint: str | None = None
    is_export: bool = False
    """Whether that checkpoint is only an export, from which Composer cannot resume."""
    skipped_steps: int = 0
    dropped_rows: int = 0
    undone_steps: int = 0
    """Steps that were taken, and then rolled back."""
    is_diverged: bool = False
    dataset: str | None = None
    """Describes the dataset, for the head of a quarantine file."""
    lost: list[float] = field(default_factory=list)
    """The steps, samples, tokens and seconds that were lost."""
    clock: list[float] = field(default_factory=list)
    """The steps, samples, tokens and seconds that Composer has counted."""


@dataclass
class Outlets:
    """Where metrics and incidents go, besides the console and the folder."""

    log_metrics: Callable[[dict[str, float]], None]
    log_layer_metrics: Callable[[dict[str, float]], None]
    """Logs to every logger but the console."""
    stores: Sequence[Store] = ()
    sends_batches: bool = False
    """Whether saved microbatches, which hold training data, are copied to the stores too."""
    alerts: "Alerts | None" = None
    on_incident: Callable[[dict[str, Any]], object] | None = None


class IncidentReporter:
    """Reports one start of a run. Create it on all ranks, after any checkpoint has been loaded into `counts`."""

    def __init__(
        self, path: Path, name: str, first_batch: int, ranks: Peers, counts: IncidentCounts, outlets: Outlets
    ) -> None:
        self.path = path
        self.counts = counts
        self._ranks = ranks
        self._outlets = outlets

        # `loss_guard` replaces these hooks. Their defaults serve `moe_monitor` in a run without the guard.
        self.summarize: Callable[[], RunSummary] = RunSummary
        self.list_checkpoints: Callable[[], dict[int, str]] = dict
        self.verdict_tags: Callable[[Path], dict[str, str]] = lambda path: {}
        self.plan_restart: Callable[[Incident], dict[str, Any]] = lambda end: {}
        self.before_halt: Callable[[], None] = lambda: None
        self.after_halt: Callable[[], None] = lambda: None

        is_resumed = counts.run is not None or counts.is_from_first_release
        self._start_id = ranks.broadcast(uuid.uuid4().hex[:12])
        if not counts.run:
            counts.run = self._start_id
        self._log = RunLog(counts.run, self._start_id, first_batch, is_resumed, counts.is_from_first_release)
        self._folder = Folder(self._log, path)
        self._background = Background()
        batch_folder = path if outlets.sends_batches else None
        self._uploaders = [Uploader(self._log, store, batch_folder, self._background) for store in outlets.stores]
        self._console = Console()

        # What the reporter itself knows for run.json. `summarize` gives the rest.
        self._run_info: dict[str, Any] = {
            "name": name,
            "ranks": ranks.count,
            "nodes": ranks.nodes,
            "batch": first_batch,
        }
        self._error: str | None = None
        self._steps_since_write = 0
        self._last_write_time = time.monotonic()
        self._last_upload_time = time.monotonic()
        self.causes_seen: set[Cause] = set()
        """The causes of the incidents in this start."""
        self._failed_tasks: set[str] = set()
        self._has_unsent_records = False

    @property
    def places(self) -> list[str]:
        """The local folder, followed by each place that it is copied to."""
        copies = [store.place for store in self._outlets.stores]
        return [str(self.path), *copies]

    @property
    def _status(self) -> str | None:
        """`running`, `finished`, `halted` or `failed`, or None before the first fit."""
        return self._run_info.get("status")

    @contextmanager
    def only_warning(self, task: str) -> Iterator[None]:
        """Turn an exception into a warning, once for each task. Raising it on one rank would hang the others."""
        try:
            yield
        except Exception as error:
            if task not in self._failed_tasks:
                self._failed_tasks.add(task)
                say(f"could not {task}: {error}. Training goes on")

    def note(self, text: str) -> None:
        """Print a line on rank 0."""
        if self._ranks.rank == 0:
            say(text)

    def metrics(self, values: Mapping[str, float]) -> None:
        """Log the metrics under `lossguard/`. Those of single layers, SECTION/LAYER/NAME, stay off the console."""
        model_metrics = {}
        layer_metrics = {}
        for name, value in values.items():
            if name.count("/") > 1:
                layer_metrics[f"lossguard/{name}"] = value
            else:
                model_metrics[f"lossguard/{name}"] = value
        self._outlets.log_metrics(model_metrics)
        if layer_metrics:
            self._outlets.log_layer_metrics(layer_metrics)

    def begin_fit(self) -> None:
        """Mark the run as running, even if an earlier fit of the same Trainer has failed."""
        has_failed = self._status == "failed"
        self._run_info["status"] = "running"
        self._run_info["restart"] = None
        self._error = None
        self._log.has_begun_training = True
        if self._ranks.rank != 0:
            return
        if has_failed:
            with self.only_warning(f"write in {self.path}"):
                self._folder.forget_error()
        self._write_files()
        # The loader is about to fork its workers, and would wait for an upload. So the first step starts that.
        self._last_upload_time = -math.inf

    def step(self, batch: int, loss: float, grad_norm: float, rate: float) -> None:
        """Add a step to history.csv."""
        if self._ranks.rank != 0:
            return
        self._run_info["batch"] = batch + 1
        self._log.add_rows(HISTORY_NAME, [(batch, f"{loss:.6g}", f"{grad_norm:.5g}", f"{rate:.5g}")])
        self._steps_since_write += 1
        self._console.after_batch(batch)
        self._write_if_due()

    def measure(self, batch: int, name: str, by_part: Mapping[str, float]) -> None:
        """Add a measurement to measurements.csv, with one value for each layer or evaluation metric."""
        if self._ranks.rank != 0:
            return
        self._has_unsent_records = True
        rows = [(batch, name, as_cell(part), f"{value:.5g}") for part, value in by_part.items()]
        self._log.add_rows(MEASUREMENTS_NAME, rows)
        if self._status == "running":
            self._write_if_due()
        elif self._status == "finished":
            self.flush()  # Composer runs the last evaluation after the end of the fit, when no step follows.

    def _write_if_due(self) -> None:
        now = time.monotonic()
        if now > self._last_upload_time + _SECONDS_PER_UPLOAD:
            self.flush()
        elif self._steps_since_write >= _STEPS_PER_WRITE or now > self._last_write_time + _SECONDS_PER_WRITE:
            self._write_files()

    def incident(self, incident: Incident) -> None:
        """Count an incident on every rank, and publish it on rank 0."""
        self._count(incident)
        self.metrics({"incidents": self.counts.incidents})
        if incident.action is Action.HALT:
            self.before_halt()
        if self._ranks.rank == 0:
            self._publish(incident)

    def _count(self, incident: Incident) -> None:
        counts = self.counts
        counts.incidents += 1
        self.causes_seen.add(incident.cause)
        counts.recent_incidents = [*counts.recent_incidents, incident.message][-_RECENT_INCIDENTS:]
        if incident.action is Action.ROLLBACK:
            counts.recent_rollbacks = [*counts.recent_rollbacks, incident.message][-_RECENT_ROLLBACKS:]
        if incident.cause is Cause.TRANSIENT:
            faulty_hosts = {detail["host"] for detail in incident.details if detail.get("rank") in incident.ranks}
            for host in faulty_hosts:
                counts.transients_by_host[host] = counts.transients_by_host.get(host, 0) + 1

    def _publish(self, incident: Incident) -> None:
        """Send an incident to the console, the log, the user's function, the alerts and the stores."""
        record = incident.as_record(run=self.counts.run, start=self._start_id)
        self._console.send(incident, lambda: _advice_for(incident, self.summarize()))
        self._has_unsent_records = True
        with self.only_warning(f"write {self.path / LOG_NAME}"):
            self._log.add_record(record)
            self._folder.update_incidents()
        if self._outlets.on_incident:
            with self.only_warning("call on_incident"):
                self._outlets.on_incident(record)

        if not incident.is_alerted:
            self._request_uploads()
            return
        self.flush()
        if self._outlets.alerts:
            summary = self.summarize()
            footer = [_checkpoint_line(summary), self._report_line()]
            self._outlets.alerts.send(incident, _advice_for(incident, summary), footer)

    def was_halted_before(self, cause: Cause) -> bool:
        """Return whether an earlier start was halted for this cause, after the batch where this one began.

        Call it on all ranks. It waits for the log's copies to be read, since the run may be on a new node.
        """
        self.flush()
        self._background.finish()
        return self._ranks.broadcast(cause.value in self._log.earlier_halts)

    def end_with_halt(self, incident: Incident) -> str:
        """End the run as halted, and return the message for the exception. Call it on all ranks."""
        lines = []
        if self._ranks.rank == 0:
            lines = self._describe_halt(incident)
        self.end("halted")
        text = "\n".join(map(printable, lines))
        # The broadcast also makes the other ranks wait for rank 0's uploads. The launcher kills all when one exits.
        message = self._ranks.broadcast(text)
        self.after_halt()
        return message

    def _describe_halt(self, incident: Incident) -> list[str]:
        from composer_lossguard.reporting.restart import as_yaml

        without_advice = replace(incident, advice="")
        lines = [f"lossguard stopped the run with {incident.cause}: {without_advice.message}"]

        rollbacks = self.counts.recent_rollbacks
        before_the_halt = self.counts.recent_incidents[:-1]
        other_incidents = [message for message in before_the_halt if message not in rollbacks]
        if other_incidents:
            lines.append("Recent incidents:")
            lines += [f"  {message}" for message in other_incidents]
        if rollbacks:
            lines.append("Rollbacks tried:")
            lines += [f"  {message}" for message in rollbacks]

        summary = self.summarize()
        lines.append(_checkpoint_line(summary))
        lines.append("What to try: " + " ".join(_advice_for(incident, summary)))
        settings = self.record_restart_settings(incident)
        if settings:
            lines.append("To restart, set these in the YAML:")
            lines += [f"  {line}" for line in as_yaml(settings)]
        lines.append(self._report_line())
        return lines

    def record_restart_settings(self, end: Incident) -> dict[str, Any]:
        """Work out the settings that restart the run after this end, keep them for run.json, and return them."""
        self._run_info["restart"] = {}
        if self._ranks.rank == 0:
            with self.only_warning("work out how to restart"):
                self._run_info["restart"] = self.plan_restart(end)
        return self._run_info["restart"]

    def _report_line(self) -> str:
        return f"For the full report, run: lossguard report {shlex.quote(str(self._folder.report_path))}"

    def fail(self, error: BaseException, shows_text: bool = False) -> None:
        """Record the exception that has ended the fit. Any rank may call it alone, as it makes no collective."""
        if self._status == "halted":
            return  # The exception is the guard's own.
        text = _shorten(describe_error(error, shows_text))
        if self._ranks.rank != 0:
            text += f" (on rank {self._ranks.rank})"
        self._error = text
        with self.only_warning(f"write the error in {self.path}"):
            self._folder.add_error(text)
        self.end("failed")

    def end(self, status: str | None = None) -> None:
        """Write everything, and wait for the uploads and alerts. Pass a `status` if the fit is over."""
        if status:
            self._run_info["status"] = status
        if self._ranks.rank != 0:
            return
        self._has_unsent_records = False
        self._console.print_summary()
        self.flush()
        self._send_verdict()
        for task in self._background.finish():
            say(f"{task} has not finished yet, and may not")
        if self._uploaders:
            self._write_files()  # An upload may have found the records of an earlier node.
        if self._outlets.alerts:
            self._outlets.alerts.wait()

    def _send_verdict(self) -> None:
        """Judge the run from its files, and start to tag it in each logger that takes tags."""
        taggers = {store.place: store.tag for store in self._outlets.stores if store.tag is not None}
        if not taggers or not self._log.has_begun_training:
            return
        with self.only_warning("judge the run"):
            tags = self.verdict_tags(self._folder.report_path)
            for place, tag in taggers.items():
                self._background.start(partial(self._tag, tag, tags), f"the tagging of the run beside {place}")

    def _tag(self, tag: Callable[[dict[str, str]], object], tags: dict[str, str]) -> None:
        with self.only_warning("tag the run with its verdict"):
            tag(tags)

    def close(self) -> None:
        """Send what has been recorded since the last fit ended, as by `Trainer.eval()`."""
        if self._has_unsent_records:
            self.end()

    def flush(self) -> None:
        """Write the files and start to upload them, without waiting for the uploads."""
        if self._ranks.rank != 0:
            return
        self._write_files()
        self._request_uploads()
        self._background.hurry()
        self._last_upload_time = time.monotonic()

    def _request_uploads(self) -> None:
        for uploader in self._uploaders:
            uploader.request()

    def _write_files(self) -> None:
        """Bring the log's run.json up to date, and write the local folder."""
        self._last_write_time = time.monotonic()
        self._steps_since_write = 0
        with self.only_warning("list the checkpoints"):
            self._run_info["checkpoints"] = self._complete_checkpoints()
        with self.only_warning(f"write the history in {self.path}"):
            error = self._folder.read_error() or self._error
            run_info = {**self._run_info, **asdict(self.summarize()), "error": error}
            if error:
                run_info["status"] = "failed"  # The error may be another rank's.
            self._log.update_run_info(run_info)
            self._folder.update()

    def _complete_checkpoints(self) -> dict[int, str]:
        """Return the checkpoints by batch. After a crash, leave out the last batch's, whose save may have crashed."""
        checkpoints = self.list_checkpoints()
        if self._status == "failed":
            checkpoints.pop(self._run_info["batch"], None)
        return checkpoints


def _advice_for(incident: Incident, summary: RunSummary) -> list[str]:
    if incident.advice:
        return [incident.advice]
    # A run without incidents never needs this module.
    from composer_lossguard.reporting.advice import advise

    return advise(incident.cause, summary.facts, incident.details)


def _checkpoint_line(summary: RunSummary) -> str:
    checkpoint = summary.last_good_checkpoint or "none has been saved and then trained from"
    kind = "export" if summary.is_export else "checkpoint"
    return f"Last good {kind}: {checkpoint}"


def _shorten(text: str) -> str:
    """Cut the middle out of a long error message. A DataLoader puts the cause last."""
    if len(text) <= _ERROR_HEAD + _ERROR_TAIL:
        return text
    return f"{text[:_ERROR_HEAD]} ... {text[-_ERROR_TAIL:]}"
