"""The incident record and the file that it is appended to."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from composer_lossguard.base.text import printable

SCHEMA = 1
LOG_NAME = "incidents.jsonl"
MAX_DETAILS = 16
MAX_RANKS = 64
MAX_TEXT = 300

_VERBS = {
    "skip": "skipped",
    "warn": "flagged",
    "replace": "repaired",
    "retry": "retried",
    "rollback": "rolled back",
    "halt": "halted",
}


@dataclass(frozen=True)
class Account:
    """What happened and where, before anything is decided about it."""

    text: str
    ranks: list[int] = field(default_factory=list)
    details: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Incident:
    batch: int
    cause: str
    action: str
    account: Account
    reason: str = ""

    @property
    def message(self) -> str:
        text = "; ".join(filter(None, [printable(self.account.text, 2 * MAX_TEXT), self.reason]))
        return f"batch {self.batch} {_VERBS[self.action]}: {text}"

    def as_record(self) -> dict[str, Any]:
        ranks = self.account.ranks
        details = self.account.details[:MAX_DETAILS]
        return {
            "schema": SCHEMA,
            "batch": self.batch,
            "cause": self.cause,
            "action": self.action,
            "ranks": ranks[:MAX_RANKS],
            **({"rank_count": len(ranks)} if len(ranks) > MAX_RANKS else {}),
            "message": self.message,
            "details": [{key: _storable(value) for key, value in detail.items()} for detail in details],
        }


def _storable(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # strict JSON has no NaN
    return value[:MAX_TEXT] if isinstance(value, str) else value


def parse_line(line: str) -> dict[str, Any] | None:
    """The record on a line, or None if the line is damaged."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and "cause" in record else None


def append_lines(path: Path, text: str) -> None:
    """Append, on a line of its own even if a crash tore the last one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        if file.tell():
            file.seek(-1, 2)
            if file.read(1) != b"\n":
                text = "\n" + text
        file.write(text.encode())


def _identity(record: dict[str, Any]) -> str:
    # The host may change when a run is resumed, and a message may name it.
    subjects = [(x.get("evaluator"), x.get("layer")) for x in record.get("details") or [] if isinstance(x, dict)]
    return repr([record.get(key) for key in ("batch", "cause", "action", "ranks")] + subjects[:1])


class IncidentLog:
    """Appends to the log. A run that resumes from before a logged incident, and meets it again, logs it once."""

    def __init__(self, folder: Path, first_batch: int) -> None:
        self.path = folder / LOG_NAME
        self.count = 0
        self.first_logged_batch: Any = None
        self._logged_ahead: Counter[str] = Counter()
        for record in self._existing():
            self._count(record)
            if isinstance(record.get("batch"), int) and record["batch"] >= first_batch:
                self._logged_ahead[_identity(record)] += 1

    def _existing(self) -> Iterator[dict[str, Any]]:
        try:
            with self.path.open(encoding="utf-8-sig", errors="replace") as file:
                yield from filter(None, map(parse_line, file))
        except OSError:
            return  # the first write reports whatever is wrong with the path

    def _count(self, record: dict[str, Any]) -> None:
        if not self.count:
            self.first_logged_batch = record.get("batch")
        self.count += 1

    def append(self, incident: Incident) -> None:
        record = incident.as_record()
        identity = _identity(record)
        if self._logged_ahead[identity]:
            self._logged_ahead[identity] -= 1
        else:
            append_lines(self.path, json.dumps(record, allow_nan=False) + "\n")
            self._count(record)
