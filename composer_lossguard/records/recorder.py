"""Tells the user: the console line, the log, the history and their upload. Only rank 0 writes."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import NoReturn

from composer import Logger, State
from composer.utils import dist, format_name_with_dist

from composer_lossguard.agreement.ranks import Ranks
from composer_lossguard.base.text import printable, say
from composer_lossguard.errors import TrainingHalted
from composer_lossguard.policy.policy import Counters
from composer_lossguard.records.advice import what_to_try
from composer_lossguard.records.history import History, Row, write_run_size
from composer_lossguard.records.incidents import LOG_NAME, Incident, IncidentLog

_RECENT_INCIDENTS = 5
# Each upload sends the whole log, so a storm of incidents is sent in portions.
_SECONDS_BETWEEN_UPLOADS = 30


class Recorder:
    """Every rank calls it alike. It is made after any load, when the clock and `counters` say what came before."""

    def __init__(self, state: State, logger: Logger, ranks: Ranks, folder: str, counters: Counters) -> None:
        self._logger, self._ranks, self._counters = logger, ranks, counters
        self._name = format_name_with_dist(folder, str(state.run_name))
        self.folder = Path(self._name).expanduser().absolute()
        self._first_batch = int(state.timestamp.batch)
        self._incidents_before = counters.incidents
        self._history = History(self.folder)
        self._upload_is_owed = False
        self._uploaded_at = -float("inf")
        self._failures: set[str] = set()
        self._log_is_partial = False
        self.last_good_checkpoint: str | None = None
        self.replays = False

    @cached_property
    def _log(self) -> IncidentLog:
        log = IncidentLog(self.folder, self._first_batch)
        self._log_is_partial = log.count < self._incidents_before
        return log

    @contextmanager
    def only_warning(self, what: str) -> Iterator[None]:
        """An error here would stop rank 0 alone, and over a log at that."""
        try:
            yield
        except Exception as error:
            if what not in self._failures:
                self._failures.add(what)
                say(f"could not {what}: {error}. Training goes on")

    def begin_fit(self) -> None:
        if self._ranks.rank == 0:
            with self.only_warning(f"write the history in {self.folder}"):
                write_run_size(self.folder, self._ranks.count, self._ranks.count // dist.get_local_world_size())

    def note(self, text: str) -> None:
        if self._ranks.rank == 0:
            say(text)

    def step(self, row: Row) -> None:
        if self._ranks.rank == 0:
            self._history.add(row)
            if self._history.is_full:
                self._write_history()
            self._upload(force=False)

    def incident(self, incident: Incident) -> None:
        counters = self._counters
        counters.incidents += 1
        counters.recent_incidents = [*counters.recent_incidents, incident.message][-_RECENT_INCIDENTS:]
        self._logger.log_metrics({"lossguard/incidents": counters.incidents})
        if self._ranks.rank == 0:
            say(f"{incident.message} [{incident.cause}]")
            with self.only_warning(f"write {self.folder / LOG_NAME}"):
                self._log.append(incident)
                self._upload_is_owed = True
            self._upload(force=False)

    def halt(self, incident: Incident) -> NoReturn:
        earlier = list(self._counters.recent_incidents)
        self.incident(incident)
        self.flush()
        lines = [f"lossguard stopped the run with {incident.cause}: {incident.message}"]
        if earlier:
            lines += ["Recent incidents:", *(f"  {message}" for message in earlier)]
        lines += [
            f"Last good checkpoint: {self.last_good_checkpoint or 'none was saved or loaded'}",
            f"What to try: {what_to_try(incident.cause, self.replays)}",
            f"For the whole story, run: lossguard report {self.folder}",
        ]
        # This also holds the other ranks until the log is written: the launcher ends all when one exits.
        raise TrainingHalted(self._ranks.broadcast("\n".join(map(printable, lines))), incident.cause)

    def flush(self) -> None:
        if self._ranks.rank == 0:
            self._write_history()
            self._upload(force=True)

    def _write_history(self) -> None:
        with self.only_warning(f"write the history in {self.folder}"):
            self._history.flush()

    def _upload(self, force: bool) -> None:
        if not self._upload_is_owed or not (force or time.monotonic() > self._uploaded_at + _SECONDS_BETWEEN_UPLOADS):
            return
        self._upload_is_owed, self._uploaded_at = False, time.monotonic()
        # A run that resumed on a new node has only the tail of the log, which must not replace the uploaded head.
        name = f"incidents.from-ba{self._log.first_logged_batch}.jsonl" if self._log_is_partial else LOG_NAME
        with self.only_warning("upload the incident log"):
            remote = os.path.join(self._name, name).lstrip("/")
            self._logger.upload_file(_literal(remote), _literal(str(self._log.path)), overwrite=True)


def _literal(name: str) -> str:
    """Composer formats both names of an upload."""
    return name.replace("{", "{{").replace("}", "}}")
