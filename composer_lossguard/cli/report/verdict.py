"""How a run ended, in one word and one sentence."""

import math
import time

from composer_lossguard.cli.report.entries import whole
from composer_lossguard.cli.report.folder import RunFolder
from composer_lossguard.cli.scan import scan
from composer_lossguard.options.sections import SpikeOptions
from composer_lossguard.step.curves import ends_above_its_start
from composer_lossguard.utils.text import listed

_FIXES = ("skip", "rollback", "drop", "retry", "clip", "replace", "halt")
# Warnings about one step, or about a rise that the run has come back from if it is not `diverged`.
_PASSING = ("spike", "divergence", "transient", "nonfinite_eval")
_FIXED_BY_ROLLBACK = ("instability", "nonfinite_state")
# A running guard writes at least twice a minute, apart from during an evaluation or a save.
_SILENT_FOR = 600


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


def _unfixed(run: RunFolder) -> list[str]:
    """The faults that were named and are still there. A rollback fixes the signs that came before it."""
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
    return list(dict.fromkeys(lasting))
