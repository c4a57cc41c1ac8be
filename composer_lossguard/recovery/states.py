"""The states of recovery, the table of transitions between them, and what the machine is told and answers."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from composer_lossguard.recovery.comparison import Comparison
from composer_lossguard.reporting.causes import Action, StoredEnum
from composer_lossguard.reporting.stored_state import Stored
from composer_lossguard.step.policy import Decision, Evidence
from composer_lossguard.step.restore_points import RestorePoint


class RecoveryState(StoredEnum):
    """Where the run stands."""

    HEALTHY = "healthy"
    SUSPECT = "suspect"
    """A symptom has not been explained yet. The last restore point from before it is kept."""
    ODD_DATA = "odd_data"
    """Much harder data is being trained on. It is undone if it ends having done harm and taught nothing."""
    PROBATION = "probation"
    """After a rollback. Damage now is the same damage again, and gets the next remedy."""
    HALTED = "halted"


class Trigger(StoredEnum):
    """What moves the machine."""

    SYMPTOM = "symptom"
    CLEARED = "cleared"
    """The weights are no worse, or the probation has passed."""
    HARDER_DATA = "harder_data"
    ROLLED_BACK = "rolled_back"
    NO_REMEDY = "no_remedy"
    NEW_FIT = "new_fit"
    """The user has caught the halt, or saved after it, and trains on."""


TRANSITIONS: dict[tuple[RecoveryState, Trigger], RecoveryState] = {
    (RecoveryState.HEALTHY, Trigger.SYMPTOM): RecoveryState.SUSPECT,
    (RecoveryState.PROBATION, Trigger.SYMPTOM): RecoveryState.SUSPECT,
    (RecoveryState.PROBATION, Trigger.CLEARED): RecoveryState.HEALTHY,
    (RecoveryState.ODD_DATA, Trigger.SYMPTOM): RecoveryState.SUSPECT,
    (RecoveryState.SUSPECT, Trigger.SYMPTOM): RecoveryState.SUSPECT,
    (RecoveryState.SUSPECT, Trigger.CLEARED): RecoveryState.HEALTHY,
    (RecoveryState.SUSPECT, Trigger.HARDER_DATA): RecoveryState.ODD_DATA,
    (RecoveryState.SUSPECT, Trigger.ROLLED_BACK): RecoveryState.PROBATION,
    (RecoveryState.SUSPECT, Trigger.NO_REMEDY): RecoveryState.HALTED,
    (RecoveryState.HALTED, Trigger.NEW_FIT): RecoveryState.HEALTHY,
}


class Symptom(StoredEnum):
    """A reason to doubt the weights."""

    NONFINITE_STATE = "nonfinite_state"
    TOO_MANY_SKIPS = "too_many_skips"
    WEIGHTS_EDITED = "weights_edited"
    """Something other than the optimizer wrote to them."""
    LOSS_SPIKE = "loss_spike"
    LOSS_RISE = "loss_rise"
    RUNAWAY_SIGN = "runaway_sign"
    ODD_DATA_ENDED = "odd_data_ended"
    LAST_STEP = "last_step"
    """A run that has been rolled back must not end with worse weights than it has to hand."""


class Blame(StoredEnum):
    """What the paired test found."""

    DATA = "data"
    WEIGHTS = "weights"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class StepResult:
    """What the machine is told of a step, after the policy has counted it."""

    evidence: Evidence
    decision: Decision
    steps_left: float = math.inf
    has_labels: bool = False


@dataclass(frozen=True)
class Suspicion:
    """A symptom, and where it began."""

    symptom: Symptom
    began: int
    """The first step under suspicion."""
    expected: float = math.nan
    """The loss before it."""
    level: float = math.nan


@dataclass(frozen=True)
class Outcome:
    """What became of a suspicion. The action is TAKE if there is nothing to say."""

    suspicion: Suspicion
    blame: Blame
    comparison: Comparison | None = None
    restored: RestorePoint | None = None
    action: Action = Action.TAKE
    steps_undone: int = 0
    lowered_lr_from: float | None = None
    has_lr_evidence: bool = False
    """The learning rate has jumped, or an early sign has run away."""
    took_cuts_back: bool = False
    is_new_baseline: bool = False
    """The weights have just passed the test, and later ones should be compared with these."""
    reason: str = ""
    """Why there is no rollback."""


class Probes(Protocol):
    """What the machine can ask of the real model. Every answer is the same on all ranks, and None is a failed probe."""

    def compare(self, before_step: int, point: RestorePoint | None) -> Comparison | None:
        """The current weights with the point's, or without one with those that each microbatch was trained by."""

    def gap_before_update(self) -> float | None:
        """This step's loss in training, less a probe's from before the update. None means: ask again next step."""

    def has_learnt_from(self, first_step: int, last_step: int) -> bool | None:
        """Whether the weights predict that stretch of data better than the same tokens in a random order."""

    def blame_for_nan(self, points: list[RestorePoint]) -> tuple[Blame, RestorePoint | None]:
        """For the non-finite step that has just been skipped, with a restore point that gets through its data."""


Restore = Callable[[RestorePoint], bool]
"""Puts the training state back. False if the point cannot be loaded, or is not finite."""


@dataclass
class RecoveryMemory(Stored):
    """All that the machine remembers. A checkpoint holds it."""

    state: str = RecoveryState.HEALTHY.value
    pending: dict[str, Any] | None = None
    next_test_at: int = 0
    baseline_at: int = 0
    """When the loss last got a new level, or the weights were restored."""
    calm_at: int = 0
    """The last step at which neither the loss nor an early sign was rising, and in `calm_lr` its learning rate."""
    calm_lr: float = 0.0
    lr_jumped_at: int = -1
    edited_at: int = 0
    harmless_edits: int = 0
    is_diverged: bool = False

    rollbacks: int = 0
    spent: int = 0
    """Rollbacks that no calm stretch has earned back."""
    calm_steps: int = 0
    excused_skips: int = 0
    undone_steps: int = 0
    rolled_back_at: int | None = None
    restored_step: int = -1
    steps_to_damage: int = 0
    """How long the last damage took to show, if it was answered with a cut."""
    futile_cuts: int = 0
    cut_before: list[float] = field(default_factory=lambda: [1.0, math.inf])
    """The scale and the cap to go back to if the latest cuts turn out not to help."""
    is_lr_cleared: bool = False

    @property
    def suspicion(self) -> Suspicion | None:
        """What SUSPECT or ODD_DATA is about. It is stored in `pending`, as plain values."""
        return Suspicion(**{**self.pending, "symptom": Symptom(self.pending["symptom"])}) if self.pending else None

    @suspicion.setter
    def suspicion(self, suspicion: Suspicion | None) -> None:
        self.pending = {**asdict(suspicion), "symptom": suspicion.symptom.value} if suspicion else None
