"""What the report says of a run: its verdict, what it lost, and what a dry run would have done."""

import math
import time
from collections import Counter
from datetime import datetime, timezone
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from composer_lossguard.cli.report.entries import BURST_GAP, as_list, grouped, likeliest_cause, whole
from composer_lossguard.cli.report.folder import RunFolder, is_guard_folder
from composer_lossguard.cli.report.patterns import advice_for
from composer_lossguard.cli.report.samples import bad_samples
from composer_lossguard.cli.scan import scan
from composer_lossguard.curves.trend import ends_above_its_start
from composer_lossguard.errors import InputError
from composer_lossguard.options.sections import SpikeOptions
from composer_lossguard.reporting.lost_work import UNITS
from composer_lossguard.utils.text import counted, listed, one_line

_FIXES = ("skip", "rollback", "drop", "retry", "clip", "replace", "halt")
# Warnings about one step, or about a rise that the run has come back from if it is not `diverged`.
_PASSING = ("spike", "divergence", "transient", "nonfinite_eval")
_FIXED_BY_ROLLBACK = ("instability", "nonfinite_state")
# A running guard writes at least twice a minute, apart from during an evaluation or a save.
_SILENT_FOR = 600
_LOSES_STEP = ("skip", "rollback", "halt")
_DONE_TO_STEPS = {"skip": "skipped", "drop": "dropped rows from", "clip": "clipped"}


def judge(run: RunFolder) -> tuple[str, str]:
    status, halts = run.about.get("status"), [entry for entry in run.entries if entry.action == "halt"]
    if status == "halted" or (status is None and halts and halts[-1] is run.entries[-1]):
        return "halted", f"The guard stopped the run{f' at batch {halts[-1].batch}' if halts else ''}."
    if _has_diverged(run):
        return "diverged", "The loss is far above the best that the run has held, or is not finite."
    if status == "failed":
        return "unfinished", "It ended with an error or an interrupt."
    if status == "running" and time.time() - (whole(run.about.get("heard_at")) or 0) > _SILENT_FOR:
        return "unfinished", "It has gone silent, and may have been killed."
    if status == "running":
        return "unfinished", "It seems to be still going."
    if "flat_loss" in run.counts["cause"]:
        return "flat", "The loss has not moved."
    if unfixed := _unfixed(run):
        return "warned", f"The run finished with a fault that was not fixed: {listed(unfixed)}."
    if any(run.counts["action"][action] for action in _FIXES):
        return "recovered", "The run met faults, and came through them."
    if "spike" in run.counts["cause"]:
        return "spiky", "The run had spikes, and came back from them."
    return "healthy", "The guard only warned." if run.entries else "No incidents were recorded."


def _has_diverged(run: RunFolder) -> bool:
    if run.entries and (run.entries[-1].cause, run.entries[-1].action) == ("nonfinite_state", "warn"):
        return True
    # A guard that was watching knows more than the curve shows, because it has compared the weights.
    if run.facts.option("divergence.action") in ("warn", "raise"):
        return bool(run.about.get("is_diverged"))
    if run.history is None or not math.isfinite(run.history.losses[-1]):
        return False
    return scan(run.history, SpikeOptions())["verdict"] == "diverged"


def _unfixed(run: RunFolder, batch: float = math.inf) -> list[str]:
    """Return the faults that were named and are still there, and a rise of the evaluation loss up to `batch`.

    A rollback fixes the signs that came before it.
    """
    rolled_back_at = max((entry.batch for entry in run.entries if entry.action == "rollback"), default=-1)
    lasting = [
        entry.cause
        for entry in run.entries
        if entry.action == "warn"
        and entry.cause not in _PASSING
        and not (entry.cause in _FIXED_BY_ROLLBACK and entry.batch <= rolled_back_at)
    ]
    lasting += [entry.cause for entry in run.entries if entry.would in ("rollback", "halt")]
    if rolled_back_at >= 0 and run.history and ends_above_its_start(run.history.losses):
        lasting.append("divergence")
    if any(loss.has_risen(batch) for loss in run.eval_losses):
        lasting.append("an evaluation loss well above its best")
    return list(dict.fromkeys(lasting))


def _amounts(value: Any) -> list[float]:
    """One for each of UNITS, or none if the file holds anything else."""
    numbers = [x for x in as_list(value) if isinstance(x, int | float) and abs(x) < 1e30]
    return numbers if len(numbers) == len(UNITS) else []


class Run(RunFolder):
    """What follows from a run's folder."""

    verdict: str
    headline: str

    @property
    def restarts(self) -> list[int]:
        return [whole(start.get("batch")) or 0 for start in self.starts[1:]]

    @property
    def lost(self) -> dict[str, float | None]:
        """To skips, dropped rows, rollbacks and restarts. An earlier release's folder knows only the steps."""
        redone = [
            [max(0.0, a - b) for a, b in zip(reached, began, strict=True)]
            for earlier, later in pairwise(self.starts)
            if (reached := _amounts(earlier.get("reached"))) and (began := _amounts(later.get("began")))
        ]
        steps = self.lost_counts["skipped_steps"] + self.lost_counts["undone_steps"]
        if not (own := _amounts(self.about.get("lost"))):
            return {**dict.fromkeys(UNITS), "steps": steps}
        own[0] = max(own[0], steps)
        totals = dict(zip(UNITS, map(sum, zip(own, *redone, strict=True)), strict=True))
        return {unit: round(total, 3) if unit == "seconds" else round(total) for unit, total in totals.items()}

    @property
    def best_checkpoint(self) -> str | None:
        """The checkpoint nearest to the best evaluation loss."""
        if not self.eval_losses:
            return None
        best_batch = self.eval_losses[0].best_batch
        return min(self.checkpoints, key=lambda path: abs(self.checkpoints[path] - best_batch), default=None)

    def _with_warnings(self, checkpoint: str | None) -> str | None:
        """Return the checkpoint's path, followed by the open warnings that may apply to its weights."""
        if not checkpoint:
            return None
        batch = self.checkpoints.get(str(checkpoint), math.inf)
        warnings = _unfixed(self, batch)
        if self.verdict == "diverged" and any(x.cause == "divergence" and x.batch < batch for x in self.entries):
            warnings.append("divergence")
        if not warnings:
            return checkpoint
        return f"{checkpoint}, whose weights are under an open warning: {listed([*dict.fromkeys(warnings)])}"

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
        actions += [f"would have {did} {counted(steps[x], 'step')}" for x, did in _DONE_TO_STEPS.items() if steps[x]]
        return actions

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
        return advice_for(self, self.cause)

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
    def key_facts(self) -> dict[str, str]:
        steps, undone, rows = (self.lost_counts[key] for key in ("skipped_steps", "undone_steps", "dropped_rows"))
        amounts = ", ".join(counted(round(x), unit[:-1]) for unit, x in self.lost.items() if x is not None)
        has_ended_well = self.about.get("status") == "finished" and self.verdict != "diverged"
        facts = {
            "Error": one_line(self.about.get("error") or ""),
            "Dry run": self.would and f"The guard {'; '.join(self.would)}",
            "Lost": f"{amounts} ({counted(steps, 'step')} skipped, {undone} undone, {counted(rows, 'row')} dropped)",
            "Evaluation loss": "; ".join(map(str, self.eval_losses)),
            "Best checkpoint": self._with_warnings(self.best_checkpoint),
            "Incidents": self.entries and f"{len(self.entries)}, in {counted(len(self.episodes), 'episode')}",
            "Likeliest cause": self.advice[0] if self.cause and self.advice else self.cause,
            "Resume from": self._with_warnings(self.about.get("last_good_checkpoint"))
            or (None if has_ended_well else "no checkpoint is known to be good"),
            "Last heard from": self.last_heard if self.about.get("status") in ("running", "failed") else None,
        }
        return {name: str(value) for name, value in facts.items() if value}

    @property
    def returning_samples(self) -> list[dict[str, Any]]:
        by_count = sorted(bad_samples(self.entries).items(), key=lambda pair: -len(pair[1]))
        return [{"sample": x.sample, "fingerprint": x.fingerprint, "batches": at} for x, at in by_count if len(at) > 1]

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.damaged_lines:
            notes += [f"Damaged lines in the log were left out: {self.damaged_lines}. A crash can tear the last one."]
        if self.of_earlier_runs:
            notes += [f"The log also holds {self.of_earlier_runs} incidents of earlier runs in this folder."]
        if not (self.entries or is_guard_folder(self.folder)):
            notes += ["The folder holds none of the guard's files. Is it the one that its `folder` option names?"]
        return notes

    def as_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "folder": self.label,
            "error": self.about.get("error"),
            **self.lost_counts,
            "lost": self.lost,
            "eval_loss": {loss.name: loss.figures for loss in self.eval_losses},
            "best_checkpoint": self.best_checkpoint,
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


def read_run(path: Path, label: str | None = None) -> Run:
    """`path` is the guard's folder, the folder above it, or the log itself. Only the folder's latest run is told."""
    if not path.exists():
        raise InputError(f"the folder {path} does not exist. By default the guard writes to RUN_NAME/lossguard")
    if path.is_dir() and not is_guard_folder(path) and (path / "lossguard").is_dir():
        path = path / "lossguard"
    folder = path if path.is_dir() else path.parent
    run = Run(folder, label or str(folder))
    run.read(None if path.is_dir() else path)
    run.verdict, run.headline = judge(run)
    return run
