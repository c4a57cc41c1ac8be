"""What the policy is told about an attempt, and what it answers. Every value is the same on all ranks."""

import math
from dataclasses import dataclass

from composer_lossguard.reporting.causes import Action, Cause
from composer_lossguard.step.spikes import Spike

NONFINITE = frozenset({Cause.NONFINITE_LOSS, Cause.NONFINITE_GRAD})


@dataclass(frozen=True)
class Evidence:
    """The result of an attempt at a step."""

    faults: frozenset[Cause] = frozenset()
    loss: float = math.nan
    grad_norm: float = math.nan
    loss_scale: float | None = None
    """Under fp16, where a step is not finite: the scale, and in `backoff` what an overflow multiplies it by."""
    backoff: float = 1.0
    rows: int = 0
    dropped_rows: int = 0
    dropped_for: frozenset[Cause] = frozenset()
    found_rows: int = 0
    """Bad rows that the attempt still held, and that another could leave out."""
    strains_optimizer: bool = False
    """The gradient is so large that its square might not fit the optimizer's state."""
    has_edited_weights: bool = False
    """Something other than the optimizer has written to the weights since the last step."""
    clipped_norm: float | None = None
    """The gradient norm after the run's own clipping."""


@dataclass(frozen=True)
class Decision:
    """What becomes of a step."""

    action: Action = Action.TAKE
    cause: Cause | None = None
    reason: str = ""
    loss_spike: Spike | None = None
    norm_spike: Spike | None = None
    usual_norm: float = math.inf
    overflow: bool = False
    """An fp16 overflow, which is the scaler's business."""
    is_over_budget: bool = False
    """It halts only because too many steps have been skipped."""
    would: Action | None = None
    """In a dry run, the action that was not taken."""
    lesser_faults: tuple[tuple[Cause, Action], ...] = ()
    """Lesser faults of the same step, and what became of them."""

    @property
    def is_taken(self) -> bool:
        return not (self.action.abandons_step or self.overflow)

    @property
    def is_sound(self) -> bool:
        """Whether the step's loss and gradient are finite, and can join the curves."""
        return self.cause in (None, Cause.SPIKE) and not self.overflow
