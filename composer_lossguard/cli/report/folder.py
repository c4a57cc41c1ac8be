"""Reads a run's folder, whatever state a crash has left it in."""

import csv
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from composer_lossguard.cli.logs import read_curve
from composer_lossguard.cli.logs.columns import Wanted
from composer_lossguard.cli.logs.curve import Curve
from composer_lossguard.cli.report.entries import Entry, Episode, as_list, grouped, whole
from composer_lossguard.cli.report.evaluation import EvalLoss, eval_losses
from composer_lossguard.errors import InputError
from composer_lossguard.reporting.console import EPISODE_GAP
from composer_lossguard.reporting.facts import Facts
from composer_lossguard.reporting.folder import HISTORY_NAME, MEASUREMENTS_NAME, RUN_NAME, parse_run_file
from composer_lossguard.reporting.incidents import parse_line
from composer_lossguard.utils.text import decode

_LOGS = "incidents*.jsonl"


def _parts(folder: Path, name: str) -> list[Path]:
    """A file, and what a node that resumed without it has added."""
    stem, suffix = name.split(".")
    parts = sorted(folder.glob(f"{stem}.from-ba*.{suffix}"), key=lambda part: (len(part.name), part.name))
    return [path for path in (folder / name, *parts) if path.is_file()]


def is_guard_folder(folder: Path) -> bool:
    return any(folder.glob(_LOGS)) or (folder / HISTORY_NAME).exists() or (folder / RUN_NAME).exists()


@dataclass
class RunFolder:
    """What the folder holds of its latest run."""

    folder: Path
    label: str
    """The folder as the user named it."""
    about: dict[str, Any] = field(default_factory=dict)
    """What run.json holds."""
    entries: list[Entry] = field(default_factory=list)
    damaged_lines: int = 0
    of_earlier_runs: int = 0

    def read(self, log: Path | None) -> None:
        """`log` stands in for the folder's own incident logs."""
        if paths := _parts(self.folder, RUN_NAME):
            self.about = parse_run_file(decode(paths[-1].read_bytes()).encode())
        records = self._read_records([log] if log else sorted(self.folder.glob(_LOGS)))
        latest = self.about.get("run") or (records[-1].get("run") if records else None)
        owners = [latest, None] if self.about.get("adopts") else [latest]
        self.entries = sorted((Entry.from_record(x) for x in records if x.get("run") in owners), key=lambda x: x.batch)
        self.of_earlier_runs = len(records) - len(self.entries)

    def _read_records(self, logs: list[Path]) -> list[dict[str, Any]]:
        records: list[dict[str, Any]] = []
        earlier_lines: set[str] = set()  # uploads from before and after a resume can overlap
        for log in logs:
            text = decode(log.read_bytes()).replace("\r", "\n")
            lines = [line for raw in text.split("\n") if (line := raw.strip("\0 \t"))]
            parsed = [parse_line(line) for line in lines if line not in earlier_lines]
            if not any(parsed) and (len(parsed) > 1 or (parsed and not lines[0].startswith("{"))):
                raise InputError(f"{log} is not an incident log: none of its lines is a JSON record with a cause")
            earlier_lines.update(lines)
            self.damaged_lines += parsed.count(None)
            records += filter(None, parsed)
        return records

    @cached_property
    def facts(self) -> Facts:
        return Facts.from_json(self.about.get("facts"))

    @property
    def starts(self) -> list[dict[str, Any]]:
        return [start for start in as_list(self.about.get("starts")) if isinstance(start, dict)]

    @cached_property
    def checkpoints(self) -> dict[str, int]:
        """The batch of each checkpoint, from old to new. An earlier release's folder lists none."""
        stored = self.about.get("checkpoints")
        if not isinstance(stored, dict):
            return {}
        return {str(path): whole(batch) or 0 for batch, path in stored.items()}

    @cached_property
    def eval_losses(self) -> list[EvalLoss]:
        return eval_losses(self.measurements.get("eval", {}))

    @cached_property
    def counts(self) -> dict[str, Counter[str]]:
        return {
            "cause": Counter(entry.cause for entry in self.entries),
            "action": Counter(entry.action for entry in self.entries),
            "rank": Counter(str(rank) for entry in self.entries for rank in entry.ranks),
            "host": Counter(host for entry in self.entries for host in entry.hosts),
        }

    @cached_property
    def episodes(self) -> list[Episode]:
        return grouped(self.entries, EPISODE_GAP)

    @cached_property
    def history(self) -> Curve | None:
        curve = Curve("loss", is_one_run=True)
        for path in _parts(self.folder, HISTORY_NAME):
            try:
                for row in read_curve(path, Wanted("loss", "batch")).rows():
                    curve.add(*row)
            except InputError:
                continue  # a report without curves is better than none
        if not curve.steps:
            return None
        curve.finish()
        return curve

    @cached_property
    def measurements(self) -> dict[str, dict[str, dict[int, float]]]:
        """By name, part and batch."""
        found: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
        for path in _parts(self.folder, MEASUREMENTS_NAME):
            with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
                for row in csv.reader(line.replace("\0", "") for line in file):
                    try:
                        batch, value = int(row[0]), float(row[3])
                    except (ValueError, IndexError):
                        continue  # the header, or a line torn by a crash
                    found[row[1]][row[2]][batch] = value
        return found
