"""`lossguard scan`: the rules of training, over a curve from a file."""

import math
from collections.abc import Sequence
from itertools import takewhile
from statistics import median
from typing import Any

from composer_lossguard.cli.logs.columns import is_norm
from composer_lossguard.cli.logs.curve import NO_NORM, Curve
from composer_lossguard.cli.terminal import say, show_table
from composer_lossguard.curves.spike_rule import Spike, SpikeRule
from composer_lossguard.curves.trend import Trend, has_fallen
from composer_lossguard.options.sections import RollbackOptions, SpikeOptions

_ROWS_SHOWN = 50
_COLUMNS = ("epoch", "step", "kind", "signal", "value", "expected", "score", "lr")
_DEAD_ROWS = 3
_ROUNDS_TO_ZERO = 0.01


def _flag(spike: Spike, signal: str) -> dict[str, Any]:
    kind = "spike" if spike.new_level is None else "shift"
    score = round(min(spike.score, 1e300), 2)
    return {"kind": kind, "signal": signal, "value": spike.value, "expected": spike.expected, "score": score}


def scan(curve: Curve, options: SpikeOptions) -> dict[str, Any]:
    holds_norms = is_norm(curve.name)
    rule = SpikeRule(options.window, options.threshold, logarithmic=holds_norms)
    norm_rule, trend = SpikeRule(options.window, options.threshold, logarithmic=True), Trend()
    far = RollbackOptions().divergence_ratio - 1
    flagged: list[dict[str, Any]] = []
    diverged: dict[str, Any] | None = None
    for step, value, norm, rate in curve.rows():
        flag = None
        if not math.isfinite(value):
            flag = {"kind": "nonfinite", "value": str(value)}
        else:
            spike = rule.observe(value)
            norm_spike = norm_rule.observe(norm)
            if math.isnan(norm) or norm == math.inf:
                flag = {"kind": "nonfinite", "signal": "grad_norm", "value": str(norm)}
            elif spike:
                flag = _flag(spike, "grad_norm" if holds_norms else "loss")
            elif norm_spike:
                flag = _flag(norm_spike, "grad_norm")
            trend.observe(value)
            if diverged and not trend.has_risen(far / 2, sigmas=1):
                diverged = None
            elif not diverged and not holds_norms and trend.has_risen(far):
                diverged = {**curve.place(step), "best": trend.best}
        if flag:
            lr = {"lr": float(f"{rate:.6g}")} if math.isfinite(rate) else {}
            flagged.append({**curve.place(step), **flag, **lr})
    early = min(rule.warm_up, len(curve.steps))
    verdict, reason = _verdict(curve, trend, diverged, flagged, is_short=len(curve.steps) <= rule.warm_up)
    return {
        "verdict": verdict,
        "reason": reason,
        "column": curve.name,
        "steps": len(curve.steps),
        "window": options.window,
        "threshold": options.threshold if math.isfinite(options.threshold) else "inf",
        "too_early": {"rows": early, "first_step": curve.steps[0], "last_step": curve.steps[early - 1]},
        "flagged": flagged,
        "notes": [
            *curve.notes,
            f"The first {early} rows, up to step {curve.steps[early - 1]}, were too early to judge for spikes.",
        ],
    }


def _trailing_zeros(losses: Sequence[float]) -> int:
    """How many end the curve after a drop. A loss that falls until it is rounded to 0 has none."""
    count = sum(1 for _ in takewhile(lambda loss: loss == 0, reversed(losses)))
    return count if _DEAD_ROWS <= count < len(losses) and abs(losses[-count - 1]) > _ROUNDS_TO_ZERO else 0


def _verdict(
    curve: Curve, trend: Trend, diverged: dict[str, Any] | None, flagged: Sequence[Any], is_short: bool
) -> tuple[str, str]:
    peak_rate = max((rate for rate in curve.rates if math.isfinite(rate)), default=None)
    if len(curve.losses) >= _DEAD_ROWS and not any(map(math.isfinite, curve.losses[-_DEAD_ROWS:])):
        return "diverged", "The loss ends non-finite."
    if zeros := _trailing_zeros(curve.losses):
        step = curve.place(curve.steps[-zeros])["step"]
        return "diverged", f"The loss drops to exactly 0 at step {step}, as the Hugging Face Trainer logs NaN."
    if diverged:
        at_rate = f" The learning rate peaks at {peak_rate:.3g}." if peak_rate else ""
        ending = f"The loss ends near {trend.level:.4g}, after a best of {diverged['best']:.4g}"
        return "diverged", f"{ending}, and has been far above it since step {diverged['step']}.{at_rate}"
    if is_short:
        return "too_short", f"{len(curve.steps)} rows are too few to judge."
    # A stretch from late in a run may rightly be level.
    is_from_start = curve.steps[0] <= 2 * (curve.steps[1] - curve.steps[0])
    norms = [norm for norm in curve.norms[:1000] if norm != NO_NORM]
    why = " The gradient is 0." if norms and not any(norms) else ""
    why = " The learning rate is 0 throughout." if peak_rate == 0 else why
    should_fall = not is_norm(curve.name) and (why or (is_from_start and not flagged))
    if should_fall and not has_fallen(curve.losses, trend.noise):
        level = median(filter(math.isfinite, curve.losses[-1000:]))
        return "flat", f"The loss has stayed near {level:.4g}.{why}"
    if flagged:
        return "spiky", "Some steps are flagged, and the loss has not diverged."
    return "healthy", "Nothing stands out."


def headline(result: dict[str, Any]) -> str:
    settings = f"window {result['window']}, threshold {result['threshold']}"
    return f"{len(result['flagged'])} of {result['steps']} steps of {result['column']!r} flagged ({settings})"


def show(result: dict[str, Any]) -> None:
    flagged = result["flagged"]
    say(f"Verdict: {result['verdict']}. {result['reason']}", "bold")
    say(headline(result))
    if flagged:
        keys = [key for key in _COLUMNS if any(key in row for row in flagged)]
        rows = ([row.get(key, "") for key in keys] for row in flagged[:_ROWS_SHOWN])
        show_table(keys, ([f"{cell:.5g}" if isinstance(cell, float) else cell for cell in row] for row in rows))
    if len(flagged) > _ROWS_SHOWN:
        say(f"These are the first {_ROWS_SHOWN}. --json lists all.")
    for note in result["notes"]:
        say(note)
