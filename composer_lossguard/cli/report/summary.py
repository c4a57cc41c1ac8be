"""Reads a run's folder, and comes to a verdict."""

import csv
import math
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from composer_lossguard.cli.logs import read_curve
from composer_lossguard.cli.logs.columns import Wanted
from composer_lossguard.cli.logs.curve import Curve
from composer_lossguard.cli.report.patterns import (
    BURST_GAP,
    Entry,
    Episode,
    advice_for,
    grouped,
    likeliest_cause,
    noisy_rows,
    noisy_shards,
    whole,
)
from composer_lossguard.cli.scan import scan
from composer_lossguard.data.quarantine import Entry as QuarantineEntry
from composer_lossguard.errors import InputError
from composer_lossguard.options.sections import SpikeOptions
from composer_lossguard.reporting.advice import Facts
from composer_lossguard.reporting.console import EPISODE_GAP
from composer_lossguard.reporting.folder import HISTORY_NAME, RUN_NAME, parse_run_file
from composer_lossguard.reporting.incidents import parse_line
from composer_lossguard.reporting.lost_work import UNITS
from composer_lossguard.utils.text import counted, decode, listed

_LOGS = "incidents*.jsonl"
_LOSES_STEP = ("skip", "rollback", "halt")
_MENDS = ("skip", "rollback", "drop", "retry", "clip", "replace")
# Warnings about one step, or about a rise that the run has come back from if it is not `diverged`.
_PASSING = ("spike", "divergence", "transient", "nonfinite_eval")
_MENDED_BY_ROLLBACK = ("instability", "nonfinite_state")
_DONE_TO_STEPS = {"skip": "skipped", "drop": "dropped rows from", "clip": "clipped"}
_START_STEPS, _END_STEPS = 3, 16
# A running guard writes at least twice a minute, apart from during an evaluation or a save.
_SILENT_FOR = 600


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _amounts(value: Any) -> list[float]:
    """One for each of UNITS, or none if the file holds anything else."""
    numbers = [x for x in _list(value) if isinstance(x, int | float) and abs(x) < 1e30]
    return numbers if len(numbers) == len(UNITS) else []


def is_loss(metric: str) -> bool:
    return any(word in metric.lower() for word in ("loss", "entropy"))


def _parts(folder: Path, name: str) -> list[Path]:
    """A file, and what a node that resumed without it has added."""
    stem, suffix = name.split(".")
    parts = sorted(folder.glob(f"{stem}.from-ba*.{suffix}"), key=lambda part: (len(part.name), part.name))
    return [path for path in (folder / name, *parts) if path.is_file()]


@dataclass
class Run:
    """What a run's folder holds, and what follows from it."""

    folder: Path
    label: str
    """The folder as the user named it."""
    about: dict[str, Any] = field(default_factory=dict)
    """What run.json holds."""
    entries: list[Entry] = field(default_factory=list)
    damaged_lines: int = 0
    of_earlier_runs: int = 0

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
        for path in _parts(self.folder, "measurements.csv"):
            with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
                for row in csv.reader(line.replace("\0", "") for line in file):
                    try:
                        batch, value = int(row[0]), float(row[3])
                    except (ValueError, IndexError):
                        continue  # the header, or a line torn by a crash
                    found[row[1]][row[2]][batch] = value
        return found

    @property
    def restarts(self) -> list[int]:
        starts = self.about.get("starts")
        return (
            [whole(start.get("batch")) or 0 for start in starts[1:] if isinstance(start, dict)]
            if isinstance(starts, list)
            else []
        )

    @cached_property
    def verdict(self) -> str:
        status, actions = self.about.get("status"), self.counts["action"]
        if status == "halted" or (status is None and self.entries and self.entries[-1].action == "halt"):
            return "halted"
        if self._has_diverged():
            return "diverged"
        if status in ("running", "failed"):
            return "unfinished"
        if "flat_loss" in self.counts["cause"]:
            return "flat"
        if self.unmended:
            return "warned"
        if any(actions[action] for action in (*_MENDS, "halt")):
            return "recovered"
        return "spiky" if "spike" in self.counts["cause"] else "healthy"

    @cached_property
    def unmended(self) -> list[str]:
        """The faults that were named and are still there. A rollback mends the signs that came before it."""
        rolled_back_at = max((x.batch for x in self.entries if x.action == "rollback"), default=-1)
        lasting = [
            entry.cause
            for entry in self.entries
            if entry.action == "warn"
            and entry.cause not in _PASSING
            and not (entry.cause in _MENDED_BY_ROLLBACK and entry.batch <= rolled_back_at)
        ]
        lasting += [x.cause for x in self.entries if x.would in ("rollback", "halt")]
        if rolled_back_at >= 0 and self._ends_above_its_start():
            lasting.append("divergence")
        return list(dict.fromkeys(lasting))

    def _ends_above_its_start(self) -> bool:
        losses = [x for x in self.history.losses if math.isfinite(x)] if self.history else []
        first, last = losses[:_START_STEPS], losses[_START_STEPS:][-_END_STEPS:]
        return len(last) > 1 and fmean(last) - fmean(first) > 2 * stdev(last)

    def _has_diverged(self) -> bool:
        last = self.entries[-1] if self.entries else None
        if last and (last.cause, last.action) == ("nonfinite_state", "warn"):
            return True
        # A guard that was watching knows more than the curve shows: it has experimented.
        if self._facts.option("divergence.action") in ("warn", "raise"):
            return bool(self.about.get("is_diverged"))
        is_finite = self.history is not None and math.isfinite(self.history.losses[-1])
        return is_finite and self.history is not None and scan(self.history, SpikeOptions())["verdict"] == "diverged"

    @cached_property
    def _facts(self) -> Facts:
        return Facts.from_json(self.about.get("facts"))

    @property
    def lost(self) -> dict[str, float | None]:
        """To skips, dropped rows, rollbacks and restarts. An earlier release's folder knows only the steps."""
        starts = [x for x in _list(self.about.get("starts")) if isinstance(x, dict)]
        redone = [
            [max(0.0, a - b) for a, b in zip(reached, began, strict=True)]
            for earlier, later in pairwise(starts)
            if (reached := _amounts(earlier.get("reached"))) and (began := _amounts(later.get("began")))
        ]
        steps = self.lost_counts["skipped_steps"] + self.lost_counts["undone_steps"]
        if not (own := _amounts(self.about.get("lost"))):
            return {**dict.fromkeys(UNITS), "steps": steps}
        own[0] = max(own[0], steps)
        totals = dict(zip(UNITS, map(sum, zip(own, *redone, strict=True)), strict=True))
        return {unit: round(total, 3) if unit == "seconds" else round(total) for unit, total in totals.items()}

    @property
    def eval_losses(self) -> dict[str, dict[str, float]]:
        """The first, best and last of each evaluator's loss."""
        curves = {
            part: [values[batch] for batch in sorted(values) if math.isfinite(values[batch])]
            for part, values in self.measurements.get("eval", {}).items()
            if is_loss(part)
        }
        return {part: {"first": x[0], "best": min(x), "last": x[-1]} for part, x in curves.items() if x}

    @property
    def would(self) -> list[str]:
        """What the guard would have done, if this was a dry run."""
        planned = [entry for entry in self.entries if entry.would]
        actions = [
            f"would have rolled back at batch {x.batch}, undoing {counted(x.number('steps_undone') or 0, 'step')}"
            for x in planned
            if x.would == "rollback"
        ]
        actions += [f"would have halted at batch {x.batch}" for x in planned if x.would == "halt"][:1]
        steps = Counter(x.would for x in planned)
        return actions + [
            f"would have {did} {counted(steps[x], 'step')}" for x, did in _DONE_TO_STEPS.items() if steps[x]
        ]

    @property
    def lost_counts(self) -> dict[str, int]:
        """The log may be newer than run.json, and the first release's run.json has no counts."""
        skipped = len({entry.batch for entry in self.entries if entry.action == "skip"})
        counts = {key: whole(self.about.get(key)) for key in ("skipped_steps", "undone_steps", "dropped_rows")}
        if counts["skipped_steps"] is None:
            skipped = len({entry.batch for entry in self.entries if entry.action in _LOSES_STEP})
        return {key: max(count or 0, skipped if key == "skipped_steps" else 0) for key, count in counts.items()}

    @cached_property
    def cause(self) -> str | None:
        return likeliest_cause(self.entries) or ("divergence" if self.verdict == "diverged" else None)

    @cached_property
    def advice(self) -> list[str]:
        return advice_for(
            self.entries, self.cause, self._facts, whole(self.about.get("ranks")), whole(self.about.get("nodes"))
        )

    @property
    def last_heard(self) -> str | None:
        written_at = self.about.get("heard_at")
        if not isinstance(written_at, int | float) or not 0 < written_at < 1e11:
            return None
        minutes = max(0, time.time() - written_at) / 60
        ago = f"{minutes:.0f} minutes" if minutes < 120 else f"{minutes / 60:.0f} hours"
        when = datetime.fromtimestamp(written_at, timezone.utc)
        return f"{when:%Y-%m-%d %H:%M} UTC, {ago} ago, at batch {self.about.get('batch')}"

    @property
    def headline(self) -> str:
        halts = [entry for entry in self.entries if entry.action == "halt"]
        is_silent = time.time() - (whole(self.about.get("heard_at")) or 0) > _SILENT_FOR
        unfinished = "It has gone silent, and may have been killed." if is_silent else "It seems to be still going."
        return {
            "halted": f"The guard stopped the run at batch {halts[-1].batch}."
            if halts
            else "The guard stopped the run.",
            "diverged": "The loss is far above the best that the run has held, or is not finite.",
            "unfinished": "It ended with an error or an interrupt."
            if self.about.get("status") == "failed"
            else unfinished,
            "flat": "The loss has not moved.",
            "warned": f"The run finished with a fault that was not mended: {listed(self.unmended)}.",
            "recovered": "The run met faults, and came through them.",
            "spiky": "The run had spikes, and came back from them.",
            "healthy": "The guard only warned." if self.entries else "No incidents were recorded.",
        }[self.verdict]

    @property
    def key_facts(self) -> dict[str, str]:
        (steps, undone, rows), count, lost = self.lost_counts.values(), len(self.entries), self.lost
        amounts = ", ".join(f"{amount:,.0f} {unit}" for unit, amount in lost.items() if amount is not None)
        evaluated = (
            f"{name}: {x['first']:.4g} first, {x['best']:.4g} best, {x['last']:.4g} last"
            for name, x in self.eval_losses.items()
        )
        has_ended_well = self.about.get("status") == "finished" and self.verdict != "diverged"
        facts = {
            "Dry run": self.would and f"The guard {'; '.join(self.would)}",
            "Lost": f"{amounts} ({counted(steps, 'step')} skipped, {undone} undone, {counted(rows, 'row')} dropped)",
            "Evaluation loss": "; ".join(evaluated),
            "Incidents": f"{count}, in {len(self.episodes)} episode{'s' * (len(self.episodes) > 1)}" if count else None,
            "Likeliest cause": self.advice[0] if self.cause and self.advice else self.cause,
            "Resume from": self.about.get("last_good_checkpoint")
            or (None if has_ended_well else "no checkpoint is known to be good"),
            "Last heard from": self.last_heard if self.about.get("status") in ("running", "failed") else None,
        }
        return {name: str(value) for name, value in facts.items() if value}

    @cached_property
    def samples(self) -> dict[QuarantineEntry, list[int]]:
        """Each bad sample, and the batches that it was in. A row that merely had a high loss is none."""
        batches: dict[tuple[int | None, str | None], list[int]] = defaultdict(list)
        remarks = {}
        for entry in self.entries:
            for detail in entry.details if entry.cause not in ("spike", "transient") else ():
                key = whole(detail.get("sample")), str(detail.get("fingerprint") or "") or None
                if key != (None, None) and entry.batch not in batches[key]:
                    batches[key].append(entry.batch)
                    remarks[key] = f"{entry.cause} at batch {entry.batch}"
        return {QuarantineEntry(*key, remarks[key]): met_at for key, met_at in batches.items()}

    @property
    def to_quarantine(self) -> list[QuarantineEntry]:
        """The bad samples, and all that the noise came from."""
        shards = noisy_shards(self.entries)
        noise = [QuarantineEntry(x, None, f"noise in {name}") for name, samples in shards.items() for x in samples]
        rows = ((whole(x.get("sample")), x.get("fingerprint")) for x in noisy_rows(self.entries))
        return [*self.samples, *(noise or dict.fromkeys(QuarantineEntry(*row, "noise") for row in rows))]

    @property
    def returning_samples(self) -> list[dict[str, Any]]:
        again = sorted(
            ((x, met_at) for x, met_at in self.samples.items() if met_at[1:]), key=lambda pair: -len(pair[1])
        )
        return [{"sample": x.sample, "fingerprint": x.fingerprint, "batches": met_at} for x, met_at in again]

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.damaged_lines:
            notes += [f"Damaged lines in the log were left out: {self.damaged_lines}. A crash can tear the last one."]
        if self.of_earlier_runs:
            notes += [f"The log also holds {self.of_earlier_runs} incidents of earlier runs in this folder."]
        if not (self.entries or _is_guard_folder(self.folder)):
            notes += ["The folder holds none of the guard's files. Is it the one that its `folder` option names?"]
        return notes

    def as_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "folder": self.label,
            **self.lost_counts,
            "lost": self.lost,
            "eval_loss": self.eval_losses,
            "would": self.would,
            "likeliest_cause": self.cause,
            "last_good_checkpoint": self.about.get("last_good_checkpoint"),
            "last_heard": self.last_heard,
            "restarts": self.restarts,
            "incidents": len(self.entries),
            **{f"by_{name}": dict(counts.most_common()) for name, counts in self.counts.items()},
            "episodes": [episode.as_json() for episode in self.episodes],
            "timeline": [burst.as_json() for burst in grouped(self.entries, BURST_GAP)],
            "returning_samples": self.returning_samples,
            "advice": self.advice,
            "damaged_lines": self.damaged_lines,
            "incidents_of_earlier_runs": self.of_earlier_runs,
        }


def _is_guard_folder(folder: Path) -> bool:
    return any(folder.glob(_LOGS)) or (folder / HISTORY_NAME).exists() or (folder / RUN_NAME).exists()


def read_run(path: Path, label: str | None = None) -> Run:
    """`path` is the guard's folder, the folder above it, or the log itself. Only the folder's latest run is told."""
    if not path.exists():
        raise InputError(f"the folder {path} does not exist. By default the guard writes to RUN_NAME/lossguard")
    if path.is_dir() and not _is_guard_folder(path) and (path / "lossguard").is_dir():
        path = path / "lossguard"
    folder = path if path.is_dir() else path.parent
    about = next((parse_run_file(decode(x.read_bytes()).encode()) for x in reversed(_parts(folder, RUN_NAME))), {})
    run = Run(folder, label or str(folder), about)
    records: list[dict[str, Any]] = []
    earlier_files: set[str] = set()
    for log in sorted(path.glob(_LOGS)) if path.is_dir() else [path]:
        lines = [
            line for raw in decode(log.read_bytes()).replace("\r", "\n").split("\n") if (line := raw.strip("\0 \t"))
        ]
        # Uploads from before and after a resume can overlap.
        parsed = [parse_line(line) for line in lines if line not in earlier_files]
        if not any(parsed) and (len(parsed) > 1 or (parsed and not lines[0].startswith("{"))):
            raise InputError(f"{log} is not an incident log: none of its lines is a JSON record with a cause")
        earlier_files.update(lines)
        run.damaged_lines += parsed.count(None)
        records += filter(None, parsed)
    latest = about.get("run") or (records[-1].get("run") if records else None)
    owners = [latest, None] if about.get("adopts") else [latest]
    run.entries = sorted(
        (Entry.from_record(x) for x in records if x.get("run") in owners), key=lambda entry: entry.batch
    )
    run.of_earlier_runs = len(records) - len(run.entries)
    return run
