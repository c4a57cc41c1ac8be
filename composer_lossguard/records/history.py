"""What the report needs beside the incidents: each step's loss and gradient norm, and the run's size."""

import json
from pathlib import Path

from composer_lossguard.records.incidents import append_lines

HISTORY_NAME = "history.csv"
RUN_NAME = "run.json"
_HEADER = "batch,loss,grad_norm\n"
_ROWS_PER_WRITE = 100

Row = tuple[int, float, float]


class History:
    def __init__(self, folder: Path) -> None:
        self._path = folder / HISTORY_NAME
        self._rows: list[Row] = []

    @property
    def is_full(self) -> bool:
        return len(self._rows) >= _ROWS_PER_WRITE

    def add(self, row: Row) -> None:
        self._rows.append(row)

    def flush(self) -> None:
        rows, self._rows = self._rows, []
        text = "".join(f"{batch},{loss:.6g},{norm:.5g}\n" for batch, loss, norm in rows)
        append_lines(self._path, text if self._path.exists() else _HEADER + text)


def read_history(folder: Path) -> list[Row]:
    """Rows in batch order. Where a resumed run repeated a batch, the later row stands."""
    rows = {}
    path = folder / HISTORY_NAME
    if path.is_file():
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for line in file:
                try:
                    batch, loss, norm = line.split(",")[:3]
                    rows[int(batch)] = (int(batch), float(loss), float(norm))
                except ValueError:
                    continue  # the header, or a line torn by a crash
    return sorted(rows.values())


def write_run_size(folder: Path, ranks: int, nodes: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / RUN_NAME).write_text(json.dumps({"ranks": ranks, "nodes": nodes}) + "\n")


def read_run_size(folder: Path) -> tuple[int | None, int | None]:
    """Ranks and nodes, where they are known."""
    try:
        run = json.loads((folder / RUN_NAME).read_bytes())
        return int(run["ranks"]), int(run["nodes"])
    except (OSError, ValueError, KeyError, TypeError):
        return None, None
