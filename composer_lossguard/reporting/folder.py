"""Writes the guard's files: incidents.jsonl, history.csv, measurements.csv and run.json.

A run keeps its id through all resumes from its checkpoints, and each launch of it is a "start" with an id of its own.
Rank 0 writes the files. Any other rank writes only the error that ends the run.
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
_CSV_HEADERS = {HISTORY_NAME: "batch,loss,grad_norm,lr", MEASUREMENTS_NAME: "batch,name,part,value"}
_MAX_STARTS = 200


class Folder:
    """One run's files, which an earlier start may have begun. The upload threads use them too, under a lock."""

    def __init__(self, path: Path, run: str, start: str, first_batch: int, adopts: bool) -> None:
        """With `adopts`, treat files that hold no run id as this run's. The first release wrote such files."""
        self.path = path
        self._lock = threading.Lock()
        self._start_id = start
        self._first_batch = first_batch
        self._own_run_ids: set[str | None] = {run}
        if adopts:
            self._own_run_ids.add(None)
        self._error_name = f"error-{start}.txt"
        # The identities of incidents that an earlier start has logged, at batches that this start will repeat.
        self._already_logged: Counter[str] = Counter()
        # The content of run.json.
        self._run_info: dict[str, Any] = {
            "run": run,
            "adopts": adopts,
            "starts": [{"start": start, "batch": first_batch, "time": time.time()}],
        }

    @property
    def from_batch(self) -> int | None:
        """The batch at which the files begin, if the run resumed on a node that lacks the earlier part."""
        return self._run_info.get("from_batch")

    def open(self, is_resumed: bool) -> None:
        """Continue the files that this run has left in the folder, and rename the CSV files of any other run."""
        with self._lock:
            earlier_info = parse_run_file(self._read(RUN_NAME))
            if self._is_this_run(earlier_info):
                self._run_info["from_batch"] = earlier_info.get("from_batch")
                self._run_info["starts"] = [*earlier_info.get("starts", []), *self._run_info["starts"]]
                self._upgrade_csv_files()
            else:
                self._run_info["from_batch"] = self._first_batch if is_resumed else None
                self._archive_csv_files(earlier_info)
            self._note_already_logged(_split_lines(self._read(LOG_NAME)))

    def _is_this_run(self, run_info: Mapping[str, Any]) -> bool:
        return bool(run_info) and run_info.get("run") in self._own_run_ids

    def _upgrade_csv_files(self) -> None:
        """Rewrite any CSV file that has the columns of an older release."""
        for name, header in _CSV_HEADERS.items():
            content = self._read(name)
            if content and not content.startswith(header.encode()):
                self._write(name, [header, *_csv_rows(name, content)])

    def _archive_csv_files(self, run_info: Mapping[str, Any]) -> None:
        for name in _CSV_HEADERS:
            if self._read(name):
                (self.path / name).rename(self.path / _archive_name(name, run_info))

    def _note_already_logged(self, lines: Iterable[str]) -> None:
        """Remember the logged incidents that this start may meet again, so that it does not log them twice."""
        for line in lines:
            record = parse_line(line)
            if record is None or record.get("run") not in self._own_run_ids:
                continue
            batch = record.get("batch")
            will_be_repeated = isinstance(batch, int) and batch >= self._first_batch
            # Each start that halts logs its own halt.
            if will_be_repeated and record.get("action") != "halt":
                record["run"] = self._run_info["run"]
                self._already_logged[identity(record)] += 1

    def add_record(self, record: dict[str, Any]) -> None:
        """Append an incident's record to the log, unless an earlier start has logged the same incident."""
        key = identity(record)
        with self._lock:
            if self._already_logged[key] > 0:
                self._already_logged[key] -= 1
            else:
                self._append(LOG_NAME, json.dumps(record, allow_nan=False) + "\n")

    def add_rows(self, name: str, rows: Iterable[Sequence[Any]]) -> None:
        """Append rows to one of the CSV files."""
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(rows)
        with self._lock:
            self._append(name, text.getvalue())

    def update_run_file(self, updates: Mapping[str, Any]) -> None:
        """Write run.json with these values and the current time."""
        with self._lock:
            # From each start's first and latest clock, the report finds the work that a restart did again.
            clock = updates.get("clock")
            if clock:
                this_start = self._run_info["starts"][-1]
                this_start.setdefault("began", clock)
                this_start["reached"] = clock
            self._run_info.update(updates)
            self._run_info["heard_at"] = time.time()
            self._run_info["starts"] = self._run_info["starts"][-_MAX_STARTS:]
            self._write_run_file(self._run_info)

    def add_error(self, error: str) -> None:
        """Record the error that ends the run, unless a rank that shares this folder has failed first.

        Any rank may call it. The error gets a file of its own, so that it survives rank 0's next write of run.json.
        """
        with self._lock:
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                with (self.path / self._error_name).open("xb") as file:
                    file.write(error.encode(errors="replace"))
            except FileExistsError:
                return
            # The launcher may kill rank 0 before it writes again, so update run.json now if it is this start's.
            run_info = parse_run_file(self._read(RUN_NAME))
            start_ids = [start.get("start") for start in run_info.get("starts", [])]
            if self._start_id in start_ids:
                self._write_run_file(run_info)

    def forget_error(self) -> None:
        """Delete the recorded error, because training goes on after it."""
        (self.path / self._error_name).unlink(missing_ok=True)

    def _write_run_file(self, run_info: Mapping[str, Any]) -> None:
        """Write run.json, with the error that any rank has recorded."""
        content = dict(run_info)
        error = self._read(self._error_name).decode(errors="replace")
        if error:
            content["status"] = "failed"
        content["error"] = error or None
        self._write(RUN_NAME, [json.dumps(content)])

    def contents(self) -> dict[str, bytes]:
        """Return the content of each file that exists, by its name."""
        contents = {}
        with self._lock:
            for name in NAMES:
                content = self._read(name)
                if content:
                    contents[name] = content
        return contents

    def merge(self, stored: Mapping[str, bytes]) -> dict[str, bytes]:
        """Merge the files that earlier nodes have left in a store into the local ones.

        Another run's CSV files are not merged. They are returned under the names that the store should keep them by.
        """
        stored_info = parse_run_file(stored.get(RUN_NAME, b""))
        with self._lock:
            self._merge_log(stored.get(LOG_NAME, b""))
            if not self._is_this_run(stored_info):
                return {_archive_name(name, stored_info): stored[name] for name in _CSV_HEADERS if name in stored}
            for name in _CSV_HEADERS:
                self._merge_csv(name, stored.get(name, b""))
            self._merge_starts(stored_info)
        self.update_run_file({})
        return {}

    def _merge_log(self, stored: bytes) -> None:
        local_lines = _split_lines(self._read(LOG_NAME))
        local_keys = {_line_key(line) for line in local_lines}
        new_lines = [line for line in _split_lines(stored) if _line_key(line) not in local_keys]
        if new_lines:
            self._write(LOG_NAME, new_lines + local_lines)
            self._note_already_logged(new_lines)

    def _merge_csv(self, name: str, stored: bytes) -> None:
        local_rows = dict.fromkeys(_csv_rows(name, self._read(name)))  # An ordered set.
        new_rows = [row for row in _csv_rows(name, stored) if row not in local_rows]
        if new_rows:
            self._write(name, [_CSV_HEADERS[name], *new_rows, *local_rows])

    def _merge_starts(self, stored_info: Mapping[str, Any]) -> None:
        local_starts = self._run_info["starts"]
        local_ids = {start.get("start") for start in local_starts}
        new_starts = [start for start in stored_info.get("starts", []) if start.get("start") not in local_ids]
        self._run_info["starts"] = new_starts + local_starts
        self._run_info["from_batch"] = stored_info.get("from_batch")

    def _read(self, name: str) -> bytes:
        """Return a file's content, which is empty if the file does not exist."""
        path = self.path / name
        if not path.is_file():
            return b""
        return path.read_bytes()

    def _write(self, name: str, lines: Iterable[str]) -> None:
        """Replace a file atomically, so that a reader never sees half of it."""
        self.path.mkdir(parents=True, exist_ok=True)
        temporary = self.path / f".{name}.{os.getpid()}.part"
        temporary.write_text("".join(line + "\n" for line in lines), encoding="utf-8")
        temporary.replace(self.path / name)

    def _append(self, name: str, text: str) -> None:
        """Append text to a file. Begin a new line first if a crash has cut the last one short."""
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / name).open("a+b") as file:
            is_empty = file.tell() == 0
            if not is_empty:
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":
                    text = "\n" + text
            elif name in _CSV_HEADERS:
                text = _CSV_HEADERS[name] + "\n" + text
            file.write(text.encode(errors="replace"))


def parse_run_file(content: bytes) -> dict[str, Any]:
    """Return what run.json holds, or an empty dict if it is damaged."""
    try:
        run_info = json.loads(content)
    except (ValueError, RecursionError):
        return {}
    if not isinstance(run_info, dict):
        return {}
    return run_info


def _split_lines(content: bytes) -> list[str]:
    """Return the lines that are not empty."""
    text = content.decode("utf-8-sig", errors="replace").replace("\r", "")
    return [line for line in text.split("\n") if line]


def _line_key(line: str) -> str:
    """Return the key by which two lines of the log are the same: the incident's identity, or a damaged line's text."""
    record = parse_line(line)
    if record is None:
        return line
    return identity(record)


def _csv_rows(name: str, content: bytes) -> list[str]:
    """Return the lines below the header, with empty cells for any columns that an older release did not write."""
    lines = _split_lines(content)
    if not lines:
        return []
    header, *rows = lines
    missing_columns = _CSV_HEADERS[name].count(",") - header.count(",")
    return [row + "," * missing_columns for row in rows]


def _archive_name(name: str, run_info: Mapping[str, Any]) -> str:
    """Return the name under which another run's CSV file is kept, such as history.of-run-5f0c2a9e41b7.csv."""
    run_id = str(run_info.get("run") or "earlier")
    safe_id = "".join(filter(str.isalnum, run_id))
    path = Path(name)
    return f"{path.stem}.of-run-{safe_id}{path.suffix}"
