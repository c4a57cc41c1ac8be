"""What the report says of a run, in a form that the terminal, the page and `--json` share."""

import math
import time
from collections import Counter
from datetime import datetime, timezone
from functools import cached_property
from pathlib import Path
from typing import Any

from composer_lossguard.checks.outcome.entries import as_int
from composer_lossguard.checks.outcome.episodes import BURST_GAP, group_into_episodes
from composer_lossguard.checks.outcome.folder import RunFolder, is_guard_folder
from composer_lossguard.checks.outcome.verdict import cause_of, judge, open_warnings
from composer_lossguard.cli.report.lost import Lost, count_lost
from composer_lossguard.cli.report.patterns import advice_for
from composer_lossguard.cli.report.samples import bad_samples
from composer_lossguard.reporting.log_copy import name_for_start
from composer_lossguard.reporting.restart import as_yaml
from composer_lossguard.reporting.run_log import RUN_NAME
from composer_lossguard.utils.text import counted, listed, one_line

_PAST_TENSE = {"skip": "skipped", "drop": "dropped rows from", "clip": "clipped"}


class Run(RunFolder):
    """A run's folder, with the conclusions that the report draws from it. Build one with `read_run`."""

    verdict: str
    headline: str
    """A sentence that explains the verdict."""

    @property
    def restarts(self) -> list[int]:
        """The batches at which the run was restarted."""
        return [as_int(start.get("batch")) or 0 for start in self.starts[1:]]

    @cached_property
    def lost(self) -> Lost:
        return count_lost(self)

    @property
    def best_checkpoint(self) -> str | None:
        """The checkpoint nearest to the best evaluation loss."""
        if not self.eval_losses:
            return None
        best_batch = self.eval_losses[0].best_batch
        return min(self.checkpoints, key=lambda path: abs(self.checkpoints[path] - best_batch), default=None)

    @property
    def would(self) -> list[str]:
        """What the guard would have done, if this was a dry run."""
        phrases = []
        for entry in self.entries:
            if entry.would == "rollback":
                undone = counted(entry.number("steps_undone") or 0, "step")
                phrases.append(f"would have rolled back at batch {entry.batch}, undoing {undone}")
        for entry in self.entries:
            if entry.would == "halt":
                phrases.append(f"would have halted at batch {entry.batch}")
                break
        steps = Counter(entry.would for entry in self.entries)
        for action, verb in _PAST_TENSE.items():
            if steps[action]:
                phrases.append(f"would have {verb} {counted(steps[action], 'step')}")
        return phrases

    @cached_property
    def cause(self) -> str | None:
        """The likeliest cause of the run's trouble, or None if it had none."""
        return cause_of(self, self.verdict)

    @cached_property
    def advice(self) -> list[str]:
        return advice_for(self, self.cause)

    @property
    def restart(self) -> dict[str, Any]:
        """The YAML settings that restart a run which has halted or diverged."""
        settings = self.about.get("restart")
        if not isinstance(settings, dict):
            return {}
        return settings

    @property
    def restart_lines(self) -> list[str]:
        if not self.restart:
            return []
        return as_yaml(self.restart)

    @property
    def last_heard(self) -> str | None:
        """When the guard last wrote run.json and at which batch, as text."""
        heard_at = self.about.get("heard_at")
        if not isinstance(heard_at, int | float) or not 0 < heard_at < 1e11:
            return None
        minutes = max(0, time.time() - heard_at) / 60
        if minutes < 120:
            ago = f"{minutes:.0f} minutes"
        else:
            ago = f"{minutes / 60:.0f} hours"
        when = datetime.fromtimestamp(heard_at, timezone.utc)
        return f"{when:%Y-%m-%d %H:%M} UTC, {ago} ago, at batch {self.about.get('batch')}"

    @cached_property
    def key_facts(self) -> dict[str, str]:
        """The lines at the top of the report, by their headings. A line with nothing to say is left out."""
        status = self.about.get("status")
        facts = {}

        error = one_line(self.about.get("error") or "")
        if error:
            facts["Error"] = error
        if self.would:
            facts["Dry run"] = f"The guard {'; '.join(self.would)}"
        facts["Lost"] = str(self.lost)

        if self.eval_losses:
            facts["Evaluation loss"] = "; ".join(map(str, self.eval_losses))
        if self.best_checkpoint:
            facts["Best checkpoint"] = self._describe_checkpoint(self.best_checkpoint)

        if self.entries:
            facts["Incidents"] = f"{len(self.entries)}, in {counted(len(self.episodes), 'episode')}"
        if self.cause and self.advice:
            facts["Likeliest cause"] = self.advice[0]
        elif self.cause:
            facts["Likeliest cause"] = self.cause

        last_good_checkpoint = self.about.get("last_good_checkpoint")
        has_ended_well = status == "finished" and self.verdict != "diverged"
        if last_good_checkpoint and self.about.get("is_export"):
            if not has_ended_well:
                facts["Last good export"] = self._describe_checkpoint(str(last_good_checkpoint))
        elif last_good_checkpoint:
            facts["Resume from"] = self._describe_checkpoint(str(last_good_checkpoint))
        elif not has_ended_well:
            facts["Resume from"] = "no checkpoint is known to be good"

        if status in ("running", "failed") and self.last_heard:
            facts["Last heard from"] = self.last_heard
        return facts

    def _describe_checkpoint(self, path: str) -> str:
        """Return the checkpoint's path, followed by the open warnings that may apply to its weights."""
        batch = self.checkpoints.get(path, math.inf)
        warnings = open_warnings(self, batch)
        is_after_divergence = any(entry.cause == "divergence" and entry.batch < batch for entry in self.entries)
        if self.verdict == "diverged" and is_after_divergence and "divergence" not in warnings:
            warnings.append("divergence")
        if not warnings:
            return path
        return f"{path}, whose weights are under an open warning: {listed(warnings)}"

    @cached_property
    def returning_samples(self) -> list[dict[str, Any]]:
        """The samples that caused a fault in more than one batch, with the most frequent first."""
        samples: list[dict[str, Any]] = []
        for sample, batches in bad_samples(self.entries).items():
            if len(batches) > 1:
                samples.append({"sample": sample.sample, "fingerprint": sample.fingerprint, "batches": batches})
        return sorted(samples, key=lambda sample: len(sample["batches"]), reverse=True)

    @property
    def notes(self) -> list[str]:
        """Remarks on what the report had to leave out, or could not find."""
        notes = []
        if self.damaged_lines:
            notes.append(
                f"Damaged lines in the log were left out: {self.damaged_lines}. A crash can tear the last one."
            )
        if self.incidents_of_earlier_runs:
            notes.append(f"The log also holds {self.incidents_of_earlier_runs} incidents of other runs in this folder.")
        other_runs = sorted(path.name for path in self.folder.glob(name_for_start(RUN_NAME, "*")))
        if other_runs and self.start is None:
            notes.append(f"For another run or evaluation in this folder, name its file: {listed(other_runs)}.")
        if not self.entries and not is_guard_folder(self.folder):
            notes.append("The folder holds none of the guard's files. Is it the one that its `folder` option names?")
        return notes

    def as_json(self) -> dict[str, Any]:
        """Return what `lossguard report --json` prints."""
        bursts = group_into_episodes(self.entries, BURST_GAP)
        return {
            "verdict": self.verdict,
            "folder": self.label,
            "error": self.about.get("error"),
            "skipped_steps": self.lost.skipped_steps,
            "undone_steps": self.lost.undone_steps,
            "dropped_rows": self.lost.dropped_rows,
            "lost": self.lost.totals,
            "eval_loss": {loss.name: loss.figures for loss in self.eval_losses},
            "best_checkpoint": self.best_checkpoint,
            "would": self.would,
            "likeliest_cause": self.cause,
            "last_good_checkpoint": self.about.get("last_good_checkpoint"),
            "restart": self.restart,
            "last_heard": self.last_heard,
            "restarts": self.restarts,
            "incidents": len(self.entries),
            "by_cause": dict(self.counts["cause"].most_common()),
            "by_action": dict(self.counts["action"].most_common()),
            "by_rank": dict(self.counts["rank"].most_common()),
            "by_host": dict(self.counts["host"].most_common()),
            "episodes": [episode.as_json() for episode in self.episodes],
            "timeline": [burst.as_json() for burst in bursts],
            "returning_samples": self.returning_samples,
            "advice": self.advice,
            "damaged_lines": self.damaged_lines,
            "incidents_of_earlier_runs": self.incidents_of_earlier_runs,
        }


def read_run(path: Path, label: str | None = None) -> Run:
    """Read and judge the latest run at `path`: the guard's folder, the folder above it, or an incident log.

    For any other run in the folder, `path` is its run.of-run-ID.json. The report calls the folder `label`, if
    that is given.
    """
    run = Run.at(path, label)
    run.verdict, run.headline = judge(run)
    return run
