"""`lossguard scan`: applies the guard's rules for spikes and divergence to a curve from a log."""

import math
from statistics import median
from typing import Any

from composer_lossguard.checks.logs.curve import NO_NORM, Curve
from composer_lossguard.checks.logs.divergence import final_trend, why_diverged
from composer_lossguard.checks.spike_rule import Spike, SpikeRule
from composer_lossguard.checks.trend import has_fallen
from composer_lossguard.options.sections import SpikeOptions

_ROWS_SAMPLED = 1000


def scan(curve: Curve, options: SpikeOptions) -> dict[str, Any]:
    """Flag the curve's bad steps and judge it as a whole. Return what `lossguard scan --json` prints."""
    scanner = _Scanner(curve, options)
    for step, value, norm, rate in curve.rows():
        scanner.observe(step, value, norm, rate)
    verdict, reason = scanner.judge()

    early_rows = min(scanner.warm_up, len(curve.steps))
    last_early_step = curve.steps[early_rows - 1]
    early_note = f"The first {early_rows} rows, up to step {last_early_step}, were too early to judge for spikes."
    threshold: float | str = options.threshold
    if not math.isfinite(options.threshold):
        threshold = "inf"  # JSON has no infinity.
    return {
        "verdict": verdict,
        "reason": reason,
        "column": curve.name,
        "steps": len(curve.steps),
        "window": options.window,
        "threshold": threshold,
        "too_early": {"rows": early_rows, "first_step": curve.steps[0], "last_step": last_early_step},
        "flagged": scanner.flagged,
        "notes": [*curve.notes, early_note],
    }


class _Scanner:
    """Follows one curve row by row, as the guard follows a run."""

    def __init__(self, curve: Curve, options: SpikeOptions) -> None:
        self._curve = curve
        self._value_signal = "grad_norm" if curve.is_of_norms else "loss"
        self._value_rule = SpikeRule(options.window, options.threshold, logarithmic=curve.is_of_norms)
        self._norm_rule = SpikeRule(options.window, options.threshold, logarithmic=True)
        self.warm_up = self._value_rule.warm_up
        self.flagged: list[dict[str, Any]] = []

    def observe(self, step: int, value: float, norm: float, rate: float) -> None:
        """Take the next row, and add it to `flagged` if it is bad."""
        if math.isfinite(value):
            flag = self._flag_finite_row(value, norm)
        else:
            flag = {"kind": "nonfinite", "value": str(value)}
        if flag is None:
            return
        row = {**self._curve.place(step), **flag}
        if math.isfinite(rate):
            row["lr"] = float(f"{rate:.6g}")  # The curve holds rates in float32, which has no more digits.
        self.flagged.append(row)

    def _flag_finite_row(self, value: float, norm: float) -> dict[str, Any] | None:
        """Feed both spike rules, and return the gravest thing that is wrong with the row, or None."""
        value_spike = self._value_rule.observe(value)
        norm_spike = None
        if math.isfinite(norm):
            norm_spike = self._norm_rule.observe(norm)
        elif norm != NO_NORM:
            return {"kind": "nonfinite", "signal": "grad_norm", "value": str(norm)}
        if value_spike:
            return _spike_flag(value_spike, self._value_signal)
        if norm_spike:
            return _spike_flag(norm_spike, "grad_norm")
        return None

    def judge(self) -> tuple[str, str]:
        """Return the verdict on the whole curve, and a sentence that explains it. Call it after the last row."""
        reason = why_diverged(self._curve)
        if reason:
            return "diverged", reason
        if len(self._curve.steps) <= self.warm_up:
            return "too_short", f"{len(self._curve.steps)} rows are too few to judge."
        reason = self._why_flat()
        if reason:
            return "flat", reason
        if self.flagged:
            return "spiky", "Some steps are flagged, and the loss has not diverged."
        return "healthy", "Nothing stands out."

    def _why_flat(self) -> str | None:
        """Say where the loss has stayed if it should have fallen and has not. Otherwise return None."""
        curve = self._curve
        if curve.is_of_norms:
            return None
        cause = _why_nothing_trains(curve)
        # A stretch from late in a run may rightly be level.
        logging_interval = curve.steps[1] - curve.steps[0]
        is_from_start = curve.steps[0] <= 2 * logging_interval
        is_suspect = cause is not None or (is_from_start and not self.flagged)
        if not is_suspect or has_fallen(curve.losses, final_trend(curve.losses).noise):
            return None

        level = median(filter(math.isfinite, curve.losses[-_ROWS_SAMPLED:]))
        reason = f"The loss has stayed near {level:.4g}."
        if cause:
            reason += f" {cause}"
        return reason


def _spike_flag(spike: Spike, signal: str) -> dict[str, Any]:
    """Describe a spike of the loss or of the gradient norm as a row of `flagged`."""
    if spike.new_level is None:
        kind = "spike"
    else:
        kind = "shift"
    score = round(min(spike.score, 1e300), 2)  # JSON has no infinity.
    return {"kind": kind, "signal": signal, "value": spike.value, "expected": spike.expected, "score": score}


def _why_nothing_trains(curve: Curve) -> str | None:
    """Say so if the log shows a learning rate or a gradient of 0. Otherwise return None."""
    if curve.peak_rate == 0:
        return "The learning rate is 0 throughout."
    norms = [norm for norm in curve.norms[:_ROWS_SAMPLED] if norm != NO_NORM]
    if norms and not any(norms):
        return "The gradient is 0."
    return None
