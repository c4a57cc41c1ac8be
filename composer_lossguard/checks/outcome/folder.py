"""Reads a run's folder, whatever state a crash has left it in."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from composer_lossguard.checks.logs.columns import Wanted
from composer_lossguard.checks.logs.curve import Curve
from composer_lossguard.checks.logs.reading import read_curve
from composer_lossguard.checks.outcome.entries import Entry, as_int, dicts_in
from composer_lossguard.checks.outcome.episodes import Episode, group_into_episodes
from composer_lossguard.checks.outcome.evaluation import EvalLoss, eval_losses
from composer_lossguard.checks.outcome.measurements import read_measurements
from composer_lossguard.errors import InputError
from composer_lossguard.reporting.console import EPISODE_GAP
from composer_lossguard.reporting.facts import Facts
from composer_lossguard.reporting.incidents import parse_line
from composer_lossguard.reporting.log_copy import name_for_start
from composer_lossguard.reporting.run_log import HISTORY_NAME, MEASUREMENTS_NAME, RUN_NAME, parse_run_file
from composer_lossguard.utils.files import read_whole
from composer_lossguard.utils.text import decode

_INCIDENT_LOGS = "incidents*.jsonl"

Folder = TypeVar("Folder", bound="RunFolder")


def is_guard_folder(folder: Path) -> bool:
    """Return whether the folder holds any of the files that the guard writes."""
    return any(folder.glob(_INCIDENT_LOGS)) or (folder / HISTORY_NAME).exists() or (folder / RUN_NAME).exists()


@dataclass
class RunFolder:
    """What the guard's folder holds about one run."""

    folder: Path
    label: str
    """The folder as the user named it."""
    start: str | None = None
    """The id in the names of the run's files, or None for the latest run, whose files have the usual names."""
    about: dict[str, Any] = field(default_factory=dict)
    """The content of run.json."""
    entries: list[Entry] = field(default_factory=list)
    """The run's incidents, in the order of their batches."""
    damaged_lines: int = 0
    incidents_of_earlier_runs: int = 0

    @classmethod
    def at(cls: type[Folder], path: Path, label: str | None = None) -> Folder:
        """Read the run at `path`: the guard's folder, the folder above it, an incident log or a run.of-run-ID.json."""
        if not path.exists():
            raise InputError(f"the folder {path} does not exist. By default the guard writes to RUN_NAME/lossguard")

        log = None
        start = None
        other_run = re.fullmatch(name_for_start(RUN_NAME, r"(\w+)"), path.name)
        if other_run:
            folder = path.parent
            start = other_run[1]
        elif not path.is_dir():
            folder = path.parent
            log = path
        elif not is_guard_folder(path) and (path / "lossguard").is_dir():
            folder = path / "lossguard"
        else:
            folder = path

        run = cls(folder, label or str(folder), start)
        run.read(log)
        return run

    def read(self, log: Path | None) -> None:
        """Read run.json and the incidents. If `log` is given, it is read instead of the folder's incident logs."""
        run_files = self._files(RUN_NAME)
        if run_files:
            self.about = parse_run_file(read_whole(run_files[-1]))

        if log is None:
            logs = sorted(self.folder.glob(_INCIDENT_LOGS))
        else:
            logs = [log]
        records = self._read_records(logs)

        run_ids = self._own_run_ids(records)
        self.entries = [Entry.from_record(record) for record in records if record.get("run") in run_ids]
        self.entries.sort(key=lambda entry: entry.batch)
        self.incidents_of_earlier_runs = len(records) - len(self.entries)

    def _read_records(self, logs: list[Path]) -> list[dict[str, Any]]:
        """Return the records in these incident logs, and count the lines that are damaged."""
        records: list[dict[str, Any]] = []
        earlier_lines: set[str] = set()  # Uploads from before and after a resume can overlap.
        for log in logs:
            lines = _nonempty_lines(log)
            parsed = [parse_line(line) for line in lines if line not in earlier_lines]
            earlier_lines.update(lines)

            is_one_torn_record = len(parsed) == 1 and lines[0].startswith("{")
            if parsed and not any(parsed) and not is_one_torn_record:
                raise InputError(f"{log} is not an incident log: none of its lines is a JSON record with a cause")
            self.damaged_lines += parsed.count(None)
            records += filter(None, parsed)
        return records

    def _own_run_ids(self, records: list[dict[str, Any]]) -> list[Any]:
        """Return the values of `run` that mark a record as the latest run's."""
        latest = self.about.get("run") or None
        if latest is None and records:
            latest = records[-1].get("run")
        if self.about.get("adopts"):
            # The run was resumed from the first release, whose records name no run.
            return [latest, None]
        return [latest]

    @cached_property
    def facts(self) -> Facts:
        """What the guard noted about the model, the optimizer and its own options."""
        return Facts.from_json(self.about.get("facts"))

    @property
    def starts(self) -> list[dict[str, Any]]:
        """One record for the run's first start, and one for each restart."""
        return dicts_in(self.about.get("starts"))

    @cached_property
    def checkpoints(self) -> dict[str, int]:
        """The batch of each checkpoint by its path, from old to new. An earlier release's folder lists none."""
        stored = self.about.get("checkpoints")
        if not isinstance(stored, dict):
            return {}
        return {str(path): as_int(batch) or 0 for batch, path in stored.items()}

    @cached_property
    def eval_losses(self) -> list[EvalLoss]:
        return eval_losses(self.measurements.get("eval", {}))

    @cached_property
    def counts(self) -> dict[str, Counter[str]]:
        """The number of incidents by cause, by action, by rank and by host."""
        counts: dict[str, Counter[str]] = {
            "cause": Counter(),
            "action": Counter(),
            "rank": Counter(),
            "host": Counter(),
        }
        for entry in self.entries:
            counts["cause"][entry.cause] += 1
            counts["action"][entry.action] += 1
            counts["rank"].update(map(str, entry.ranks))
            counts["host"].update(entry.hosts)
        return counts

    @cached_property
    def episodes(self) -> list[Episode]:
        return group_into_episodes(self.entries, EPISODE_GAP)

    @cached_property
    def history(self) -> Curve | None:
        """The curve in history.csv, or None if there is none that can be read."""
        parts = []
        for path in self._files(HISTORY_NAME):
            with suppress(InputError):  # A report without curves is better than none.
                parts.append(read_curve(path, Wanted(loss="loss", step="batch")))
        if not parts:
            return None
        if len(parts) == 1:
            return parts[0]

        curve = Curve("loss", is_one_run=True)
        for part in parts:
            for row in part.rows():
                curve.add(*row)
        curve.finish()
        return curve

    @cached_property
    def measurements(self) -> dict[str, dict[str, dict[int, float]]]:
        """The values in measurements.csv, as `measurements[name][part][batch]`. A part is a layer or a metric."""
        measurements: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
        for path in self._files(MEASUREMENTS_NAME):
            for batch, name, part, value in read_measurements(_nonempty_lines(path)):
                measurements[name][part][batch] = value
        return measurements

    def _files(self, name: str) -> list[Path]:
        """Return the run's file of this name and its continuations, oldest first, as far as they exist.

        A node that resumes without the file writes a continuation, such as history.from-ba500.csv.
        """
        if self.start is not None:
            name = name_for_start(name, self.start)
        stem, suffix = name.rsplit(".", 1)
        continuations = list(self.folder.glob(f"{stem}.from-ba*.{suffix}"))
        continuations.sort(key=lambda path: (len(path.name), path.name))  # This puts ba90 before ba100.
        return [path for path in (self.folder / name, *continuations) if path.is_file()]


def _nonempty_lines(path: Path) -> list[str]:
    """Return the lines of a file, without the NUL bytes that a crash can leave around them."""
    text = decode(read_whole(path)).replace("\r", "\n")
    lines = [line.strip("\0 \t") for line in text.split("\n")]
    return list(filter(None, lines))
