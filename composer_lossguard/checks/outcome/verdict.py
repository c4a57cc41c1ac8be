"""Judges a run in one word, such as `healthy`, `recovered` or `diverged`."""

import math
import time
from pathlib import Path

from composer_lossguard.checks.logs.divergence import why_diverged
from composer_lossguard.checks.outcome.entries import Entry, as_int, likeliest_cause
from composer_lossguard.checks.outcome.folder import RunFolder
from composer_lossguard.checks.trend import ends_above_its_start
from composer_lossguard.utils.text import listed

_INTERVENTIONS = ("skip", "rollback", "drop", "retry", "clip", "replace", "halt")
# A warning of these causes does not last. It is about one step, or about a rise that `_has_diverged` judges.
_PASSING_CAUSES = ("spike", "divergence", "transient", "nonfinite_eval")
_CAUSES_FIXED_BY_ROLLBACK = ("instability", "nonfinite_state")
# A running guard writes at least twice a minute, apart from during an evaluation or a save.
_MAX_SILENT_SECONDS = 600


def judge(run: RunFolder) -> tuple[str, str]:
    """Return the run's verdict, and a sentence that explains it. The gravest verdict that applies is chosen."""
    status = run.about.get("status")
    log_ends_in_halt = bool(run.entries) and run.entries[-1].action == "halt"
    if status == "halted" or (status is None and log_ends_in_halt):
        return "halted", _describe_halt(run)
    if _has_diverged(run):
        return "diverged", "The loss is far above the best that the run has held, or is not finite."

    if status == "failed":
        return "unfinished", "It ended with an error or an interrupt."
    if status == "running":
        heard_at = as_int(run.about.get("heard_at")) or 0
        if time.time() - heard_at > _MAX_SILENT_SECONDS:
            return "unfinished", "It has gone silent, and may have been killed."
        return "unfinished", "It seems to be still going."

    if "flat_loss" in run.counts["cause"]:
        return "flat", "The loss has not moved."
    warnings = open_warnings(run)
    if warnings:
        return "warned", f"The run finished with a fault that was not fixed: {listed(warnings)}."
    has_skipped = bool(as_int(run.about.get("skipped_steps")))  # The log of an earlier node may be missing.
    if has_skipped or any(entry.action in _INTERVENTIONS for entry in run.entries):
        return "recovered", "The run met faults, and came through them."
    if "spike" in run.counts["cause"]:
        return "spiky", "The run had spikes, and came back from them."
    if run.entries:
        return "healthy", "The guard only warned."
    return "healthy", "No incidents were recorded."


def cause_of(run: RunFolder, verdict: str) -> str | None:
    """Return the likeliest cause of the run's trouble, or None if it had none."""
    cause = likeliest_cause(run.entries)
    if cause is None and verdict == "diverged":
        return "divergence"
    return cause


def tags_of(path: Path) -> dict[str, str]:
    """Return the verdict and the cause of the run at this path, under the names that they have in a logger."""
    run = RunFolder.at(path)
    verdict, _ = judge(run)
    return {"lossguard/verdict": verdict, "lossguard/cause": cause_of(run, verdict) or "none"}


def open_warnings(run: RunFolder, batch: float = math.inf) -> list[str]:
    """Return the faults that were never fixed, of those that came before the checkpoint at this batch."""
    rollbacks = [entry.batch for entry in run.entries if entry.action == "rollback"]
    last_rollback = max(rollbacks, default=-1)
    earlier_entries = [entry for entry in run.entries if entry.batch < batch]

    warnings = []
    for entry in earlier_entries:
        is_lasting = entry.action == "warn" and entry.cause not in _PASSING_CAUSES
        was_rolled_back = entry.cause in _CAUSES_FIXED_BY_ROLLBACK and entry.batch <= last_rollback
        if is_lasting and not was_rolled_back and not _has_collapse_ended(run, entry, batch):
            warnings.append(entry.cause)
    for entry in earlier_entries:
        if entry.would in ("rollback", "halt"):
            warnings.append(entry.cause)

    if 0 <= last_rollback < batch and run.history and ends_above_its_start(run.history.losses):
        warnings.append("divergence")
    if any(loss.has_risen(batch) for loss in run.eval_losses):
        warnings.append("an evaluation loss well above its best")
    if any(loss.has_only_come_back(batch) for loss in run.eval_losses):
        warnings.append("an evaluation loss that rose, and only came back to where it began")
    return list(dict.fromkeys(warnings))


def _has_collapse_ended(run: RunFolder, entry: Entry, batch: float) -> bool:
    """Return whether the incident is a collapse whose routers had all spread their load again before this batch."""
    layers = entry.values("layer")
    if entry.cause != "router_collapse" or not layers:
        return False
    ends_by_layer = run.measurements.get("collapse_ended", {})
    return all(any(entry.batch < end < batch for end in ends_by_layer.get(layer, ())) for layer in layers)


def _describe_halt(run: RunFolder) -> str:
    """Return a sentence that says that the guard stopped the run, with the batch if the log has it."""
    for entry in reversed(run.entries):
        if entry.action == "halt":
            return f"The guard stopped the run at batch {entry.batch}."
    return "The guard stopped the run."


def _has_diverged(run: RunFolder) -> bool:
    """Return whether the run ends with state that is not finite, or with a loss far above its best."""
    in_training = [entry for entry in run.entries if entry.cause != "nonfinite_eval"]
    if in_training and in_training[-1].cause == "nonfinite_state" and in_training[-1].action == "warn":
        return True
    # A guard that was watching knows more than the curve shows, because it has compared the weights.
    if run.facts.option("divergence.action") in ("warn", "raise"):
        return bool(run.about.get("is_diverged"))
    if run.history is None or not math.isfinite(run.history.losses[-1]):
        return False
    return why_diverged(run.history) is not None
