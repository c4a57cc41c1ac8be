"""What recovery remembers across a checkpoint."""

import math
from dataclasses import dataclass, field

from composer_lossguard.reporting.stored_state import Stored


@dataclass
class RecoveryMemory(Stored):
    """The rollbacks so far. It holds no microbatch: a resumed run gathers its evidence from its next batches."""

    is_diverged: bool = False
    """The loss is far above its best, the user has been told, and no rollback has undone it."""
    calm_at: int = 0
    """The last step at which the level of the loss was near its best."""

    rollbacks: int = 0
    spent: int = 0
    """Rollbacks that have not been earned back."""
    calm_steps: int = 0
    """Ordinary steps towards earning the next one back."""
    excused_skips: int = 0
    """Skips that were the data's fault, and were taken off the skip budgets."""
    undone_steps: int = 0
    rolled_back_at: int | None = None

    steps_to_damage: int = 0
    """How long the damage took to show before the latest cut of the learning rate."""
    cut_before: list[float] = field(default_factory=lambda: [1.0, math.inf])
    """The scale and the cap to return to if that cut does not help."""
    is_lr_cleared: bool = False
    """A cut did not help, and was taken back."""

    harder_since: int | None = None
    """The step at which much harder data began, for as long as that data may be noise."""
    last_noise_step: int | None = None
    """The latest step since then whose data was noise."""
