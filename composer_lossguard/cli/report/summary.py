"""Reads a run's folder and counts what is in it."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from composer_lossguard.cli.report.patterns import Burst, Entry, advise, bursts
from composer_lossguard.errors import InputError
from composer_lossguard.records.history import HISTORY_NAME, RUN_NAME, read_run_size
from composer_lossguard.records.incidents import parse_line

_LOGS = "incidents*.jsonl"


@dataclass
class Run:
    folder: Path
    entries: list[Entry] = field(default_factory=list)
    damaged_lines: int = 0

    @cached_property
    def counts(self) -> dict[str, Counter[str]]:
        return {
            "cause": Counter(entry.cause for entry in self.entries),
            "action": Counter(entry.action for entry in self.entries),
            "rank": Counter(str(rank) for entry in self.entries for rank in entry.ranks),
            "host": Counter(host for entry in self.entries for host in entry.hosts),
        }

    @cached_property
    def timeline(self) -> list[Burst]:
        return bursts(self.entries)

    @cached_property
    def advice(self) -> list[str]:
        return advise(self.entries, self.timeline, *read_run_size(self.folder))

    @property
    def headline(self) -> str:
        if not self.entries:
            return "No incidents were recorded."
        count = len(self.entries)
        first, last = self.entries[0], self.entries[-1]
        span = f"at batch {first.batch}" if first.batch == last.batch else f"from batch {first.batch} to {last.batch}"
        ending = f" The last one halted the run with {last.cause}." if last.action == "halt" else ""
        return f"{count} incident{'s' if count > 1 else ''}, {span}.{ending}"

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.damaged_lines:
            notes.append(
                f"Damaged lines in the log were left out: {self.damaged_lines}. A crash can tear the last one."
            )
        if not _is_guard_folder(self.folder):
            notes.append("The folder holds none of the guard's files. Is it the one that its `folder` option names?")
        return notes

    def as_json(self) -> dict[str, Any]:
        return {
            "folder": str(self.folder),
            "incidents": len(self.entries),
            **{f"by_{name}": dict(counts.most_common()) for name, counts in self.counts.items()},
            "timeline": [
                {"first_batch": x.first, "last_batch": x.last, "causes": x.causes, "message": x.entries[0].message}
                for x in self.timeline
            ],
            "advice": self.advice,
            "damaged_lines": self.damaged_lines,
        }


def _is_guard_folder(folder: Path) -> bool:
    return any(folder.glob(_LOGS)) or (folder / HISTORY_NAME).exists() or (folder / RUN_NAME).exists()


def read_run(path: Path) -> Run:
    """`path` is the guard's folder, the run's folder above it, or the log itself."""
    if not path.exists():
        raise InputError(f"the folder {path} does not exist. By default the guard writes to RUN_NAME/lossguard")
    if path.is_dir() and not _is_guard_folder(path) and (path / "lossguard").is_dir():
        path = path / "lossguard"
    run = Run(path if path.is_dir() else path.parent)
    earlier_files: set[str] = set()
    for log in sorted(path.glob(_LOGS)) if path.is_dir() else [path]:
        content = log.read_bytes()
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8", errors="replace")
        lines = [line for raw in text.replace("\r", "\n").split("\n") if (line := raw.strip("\ufeff\0\x1a \t"))]
        # Uploads from before and after a resume can overlap.
        records = [parse_line(line) for line in lines if line not in earlier_files]
        if not any(records) and (len(records) > 1 or (records and not lines[0].startswith("{"))):
            raise InputError(f"{log} is not an incident log: none of its lines is a JSON record with a cause")
        earlier_files.update(lines)
        run.damaged_lines += records.count(None)
        run.entries += [Entry.from_record(record) for record in records if record]
    run.entries.sort(key=lambda entry: entry.batch)
    return run
