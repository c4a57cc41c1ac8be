"""The guard's files. Rank 0 writes them, and the threads that upload them read and complete them.

Another rank writes only the error that ends the run.
"""

import csv
import io
import json
import os
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from composer_lossguard.reporting.incidents import identity, parse_line

LOG_NAME = "incidents.jsonl"
HISTORY_NAME = "history.csv"
MEASUREMENTS_NAME = "measurements.csv"
RUN_NAME = "run.json"
NAMES = (LOG_NAME, HISTORY_NAME, MEASUREMENTS_NAME, RUN_NAME)
_HEADERS = {HISTORY_NAME: "batch,loss,grad_norm,lr", MEASUREMENTS_NAME: "batch,name,part,value"}
_STARTS_KEPT = 200


def parse_run_file(content: bytes) -> dict[str, Any]:
    try:
        run = json.loads(content)
    except (ValueError, RecursionError):
        return {}
    return run if isinstance(run, dict) else {}


def _lines(content: bytes) -> list[str]:
    return [line for line in content.decode("utf-8-sig", errors="replace").replace("\r", "").split("\n") if line]


def _rows(name: str, content: bytes) -> list[str]:
    """Without the header. The first release's history has no `lr`, so its rows get an empty cell."""
    header, *rows = _lines(content) or [""]
    return [row + "," * (_HEADERS[name].count(",") - header.count(",")) for row in rows]


class Folder:
    """One run's files, which earlier starts and other nodes may have begun."""

    def __init__(self, path: Path, run: str, start: str, first_batch: int, adopts: bool) -> None:
        """With `adopts`, files that name no run are this one's: it resumed from a checkpoint of the first release."""
        self.path = path
        self._lock = threading.Lock()
        self._first_batch, self._owners = first_batch, {run, None} if adopts else {run}
        self._start = start
        self._error_name = f"error-{start}.txt"
        self._logged_ahead: Counter[str] = Counter()
        self._run: dict[str, Any] = {
            "run": run,
            "adopts": adopts,
            "starts": [{"start": start, "batch": first_batch, "time": time.time()}],
        }

    def open(self, is_resumed: bool) -> None:
        with self._lock:
            earlier = parse_run_file(self._read(RUN_NAME))
            is_own = bool(earlier) and earlier.get("run") in self._owners
            self._run["from_batch"] = earlier.get("from_batch") if is_own else self._first_batch if is_resumed else None
            self._run["starts"][:0] = earlier.get("starts", []) if is_own else []
            for name in _HEADERS:
                if (content := self._read(name)) and not is_own:
                    (self.path / name).rename(self.path / _archived(name, earlier))
                elif content and not content.startswith(_HEADERS[name].encode()):
                    self._write(name, [_HEADERS[name], *_rows(name, content)])
            self._expect_again(_lines(self._read(LOG_NAME)))

    @property
    def from_batch(self) -> int | None:
        """Where the files begin, if the run resumed on a node that lacks the earlier part."""
        return self._run.get("from_batch")

    def _read(self, name: str) -> bytes:
        path = self.path / name
        return path.read_bytes() if path.is_file() else b""

    def _write(self, name: str, lines: Iterable[str]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        part = self.path / f".{name}.{os.getpid()}.part"
        part.write_text("".join(line + "\n" for line in lines), encoding="utf-8")
        part.replace(self.path / name)

    def _append(self, name: str, text: str) -> None:
        """On a line of its own, even if a crash tore the last one."""
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / name).open("a+b") as file:
            if file.tell():
                file.seek(-1, 2)
                text = text if file.read(1) == b"\n" else "\n" + text
            elif name in _HEADERS:
                text = _HEADERS[name] + "\n" + text
            file.write(text.encode(errors="replace"))

    def _expect_again(self, lines: Iterable[str]) -> None:
        """A run that resumes from before a logged incident, and meets it again, logs it once."""
        for record in filter(None, map(parse_line, lines)):
            is_ahead = isinstance(record.get("batch"), int) and record["batch"] >= self._first_batch
            if is_ahead and record.get("run") in self._owners and record.get("action") != "halt":
                self._logged_ahead[identity({**record, "run": self._run["run"]})] += 1

    def add_record(self, record: dict[str, Any]) -> None:
        with self._lock:
            if self._logged_ahead[key := identity(record)]:
                self._logged_ahead[key] -= 1
            else:
                self._append(LOG_NAME, json.dumps(record, allow_nan=False) + "\n")

    def add_rows(self, name: str, rows: Iterable[Sequence[Any]]) -> None:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(rows)
        with self._lock:
            self._append(name, text.getvalue())

    def describe_run(self, facts: Mapping[str, Any]) -> None:
        with self._lock:
            if clock := facts.get("clock"):  # what one start reached beyond the next one's beginning was done twice
                self._run["starts"][-1].setdefault("began", clock)
                self._run["starts"][-1]["reached"] = clock
            self._run.update(facts, heard_at=time.time(), starts=self._run["starts"][-_STARTS_KEPT:])
            self._write(RUN_NAME, [json.dumps(self._run | self._failure())])

    def add_error(self, error: str) -> None:
        """Record the error in run.json, unless a rank that shares this folder has failed first. Any rank may call it.

        The error also gets a file of its own, from which rank 0 takes it when it writes run.json again.
        """
        with self._lock:
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                with (self.path / self._error_name).open("xb") as file:
                    file.write(error.encode(errors="replace"))
            except FileExistsError:
                return
            run = parse_run_file(self._read(RUN_NAME))
            if any(start.get("start") == self._start for start in run.get("starts", [])):
                self._write(RUN_NAME, [json.dumps(run | self._failure())])

    def forget_error(self) -> None:
        (self.path / self._error_name).unlink(missing_ok=True)

    def _failure(self) -> dict[str, str | None]:
        """Return what run.json says of the first error on any rank."""
        error = self._read(self._error_name).decode(errors="replace")
        if not error:
            return {"error": None}
        return {"status": "failed", "error": error}

    def contents(self) -> dict[str, bytes]:
        with self._lock:
            return {name: content for name in NAMES if (content := self._read(name))}

    def absorb(self, stored: Mapping[str, bytes]) -> dict[str, bytes]:
        """Take in what a store holds from other nodes. Returns another run's curves, under names to keep them by."""
        earlier = parse_run_file(stored.get(RUN_NAME, b""))
        is_own = bool(earlier) and earlier.get("run") in self._owners
        with self._lock:
            local = _lines(self._read(LOG_NAME))
            known = {*local, *(identity(record) for record in map(parse_line, local) if record)}
            lines = [
                x for x in _lines(stored.get(LOG_NAME, b"")) if known.isdisjoint({x, identity(parse_line(x) or {})})
            ]
            if lines:
                self._write(LOG_NAME, lines + local)
                self._expect_again(lines)
            if not is_own:
                return {_archived(name, earlier): stored[name] for name in _HEADERS if name in stored}
            for name in _HEADERS:
                rows = dict.fromkeys(_rows(name, self._read(name)))
                if missing := [row for row in _rows(name, stored.get(name, b"")) if row not in rows]:
                    self._write(name, [_HEADERS[name], *missing, *rows])
            starts = self._run["starts"]
            known_starts = {start.get("start") for start in starts}
            self._run["starts"] = [x for x in earlier.get("starts", []) if x.get("start") not in known_starts] + starts
            self._run["from_batch"] = earlier.get("from_batch")
        self.describe_run({})
        return {}


def _archived(name: str, run: Mapping[str, Any]) -> str:
    label = "".join(filter(str.isalnum, str(run.get("run") or "earlier")))
    return f"{Path(name).stem}.of-run-{label}{Path(name).suffix}"
