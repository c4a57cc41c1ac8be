"""Tells whether a logged loss curve has ended diverged, by the rule that the guard follows in training."""

import math
from collections.abc import Sequence

from composer_lossguard.checks.logs.curve import Curve
from composer_lossguard.checks.trend import LEVEL_STEPS, Trend
from composer_lossguard.options.sections import RollbackOptions

# A curve has diverged if it ends in this many losses that are not finite, or that are 0.
_MIN_FAILED_ROWS = 3
# A loss below this may be rounded to 0 in the log.
_ROUNDS_TO_ZERO = 0.01
_DIVERGING_RISE = RollbackOptions().divergence_ratio - 1
# A divergence is over once the loss has come half of the way back.
_LASTING_RISE = _DIVERGING_RISE / 2


def why_diverged(curve: Curve) -> str | None:
    """Say how the curve has diverged, or return None if it has not."""
    last_losses = curve.losses[-_MIN_FAILED_ROWS:]
    if len(last_losses) == _MIN_FAILED_ROWS and not any(map(math.isfinite, last_losses)):
        return "The loss ends non-finite."

    row = _row_of_drop_to_zero(curve.losses)
    if row is not None:
        step = curve.place(curve.steps[row])["step"]
        return f"The loss drops to exactly 0 at step {step}, as the Hugging Face Trainer logs NaN."

    if curve.is_of_norms or _ends_near_its_lowest(curve.losses):
        return None
    return _describe_lasting_rise(curve)


def final_trend(losses: Sequence[float]) -> Trend:
    """Return a trend with the level and the noise that a curve ends at. Those depend only on its last values."""
    finite = list(filter(math.isfinite, losses))
    trend = Trend(start=next(iter(finite), None))
    for loss in finite[-2 * LEVEL_STEPS :]:
        trend.observe(loss)
    return trend


def _ends_near_its_lowest(losses: Sequence[float]) -> bool:
    """Return whether even the lowest value leaves no room for a lasting rise. That spares most curves a full pass."""
    trend = final_trend(losses)
    trend.best = min(filter(math.isfinite, losses), default=math.inf)
    return not trend.has_risen(_LASTING_RISE, sigmas=0)


def _describe_lasting_rise(curve: Curve) -> str | None:
    """Follow the curve, and describe a rise far above its best from which it has not come back. Or return None."""
    trend = Trend()
    risen_at = None
    best_before = math.inf
    for step, loss in zip(curve.steps, curve.losses, strict=True):
        trend.observe(loss)
        if risen_at is None and trend.has_risen(_DIVERGING_RISE):
            risen_at = step
            best_before = trend.best
        elif risen_at is not None and not trend.has_risen(_LASTING_RISE, sigmas=1):
            risen_at = None
    if risen_at is None:
        return None

    reason = (
        f"The loss ends near {trend.level:.4g}, after a best of {best_before:.4g}, "
        f"and has been far above it since step {curve.place(risen_at)['step']}."
    )
    if curve.peak_rate:
        reason += f" The learning rate peaks at {curve.peak_rate:.3g}."
    return reason


def _row_of_drop_to_zero(losses: Sequence[float]) -> int | None:
    """Return the row from which the loss is 0 to the end, or None. A loss that falls until it rounds to 0 has none."""
    row = len(losses)
    while row > 0 and losses[row - 1] == 0:
        row -= 1
    zero_count = len(losses) - row
    is_sudden = row > 0 and abs(losses[row - 1]) > _ROUNDS_TO_ZERO
    if zero_count >= _MIN_FAILED_ROWS and is_sudden:
        return row
    return None
