"""What the policy is told, and what it answers. Every value is the same on all ranks."""

import math
from dataclasses import dataclass
from enum import Enum, auto

from composer_lossguard.reporting.causes import Action, Cause, StoredEnum
from composer_lossguard.step.spikes import Spike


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
    is_noise: bool = False
    clipped_norm: float | None = None
    """The gradient norm after the run's own clipping."""


class Inquiry(Enum):
    """What the policy can ask for before it decides."""

    CHECK_STATE = auto()
    REPLAY = auto()
    FIND_ROWS = auto()
    LEAVE_OUT_ROWS = auto()
    TRACE = auto()
    CHECK_MOMENTS = auto()
    CHECK_ORDER = auto()
    CHECK_CLIPPING = auto()


@dataclass(frozen=True)
class Decision:
    action: Action = Action.TAKE
    cause: Cause | None = None
    reason: str = ""
    loss_spike: Spike | None = None
    norm_spike: Spike | None = None
    usual_norm: float = math.inf
    overflow: bool = False
    """An fp16 overflow, which is the scaler's business."""
    asides: tuple[tuple[Cause, Action], ...] = ()
    """Lesser faults of the same step, and what became of them."""


class Symptom(Enum):
    BROKEN = auto()
    """The state is not finite."""
    STUCK = auto()
    """Non-finite steps have spent a skip budget."""
    JUMP = auto()
    RISE = auto()
    STALL = auto()
    """An early sign has run away, and the loss may have stopped falling."""


@dataclass(frozen=True)
class Suspicion:
    """A reason to think that the weights are damaged."""

    symptom: Symptom
    cause: Cause
    began: int
    """The first step under suspicion."""
    expected: float = math.nan
    level: float = math.nan
    reason: str = ""


@dataclass(frozen=True)
class Comparison:
    """Losses of the current and of earlier weights, on the current and on earlier data. None was not measured."""

    current_on_new: float | None = None
    earlier_on_new: float | None = None
    current_on_old: float | None = None
    earlier_on_old: float | None = None


class Blame(StoredEnum):
    DATA = "data"
    WEIGHTS = "weights"
    UNKNOWN = "unknown"
