"""The states that a run can go back to, and which of them to keep."""

import math
from collections.abc import Container
from dataclasses import asdict, dataclass, field
from typing import Any

_CHECKPOINTS_REMEMBERED = 8


@dataclass(eq=False)
class RestorePoint:
    """A snapshot in host memory, or with `path` a checkpoint."""

    step: int
    batch: int
    steps_taken: int = 0
    age: int = 0
    """How many steps its weights have been through. A rollback rewinds this, and not the three above."""
    level: float = math.nan
    lr: float = 0.0
    peak_lr: float = 0.0
    is_settled: bool = True
    """Neither the loss nor an early sign was rising."""
    is_proven: bool = False
    """An ordinary step has been taken from it."""
    path: str | None = None
    can_be_loaded: bool = True
    work: list[float] = field(default_factory=list)
    """`LostWork.kept`, as it was."""

    def __str__(self) -> str:
        if self.path:
            return f"the checkpoint {self.path}"
        return f"the state from before batch {self.batch}" if self.batch else "the initial weights"


class RestorePoints:
    """Both lists run from old to new. Only the checkpoints outlive the process."""

    def __init__(self) -> None:
        self.snapshots: list[RestorePoint] = []
        self.checkpoints: list[RestorePoint] = []

    def usable(self, since_steps_taken: float) -> list[RestorePoint]:
        """From the newest back. Of a snapshot and a checkpoint of the same step, the snapshot comes first."""
        points = [x for x in (*self.snapshots, *self.checkpoints) if x.can_be_loaded]
        return sorted((x for x in points if x.steps_taken >= since_steps_taken), key=lambda x: -x.step)

    def prove(self) -> None:
        for point in (*self.snapshots, *self.checkpoints):
            point.is_proven = True

    def add_snapshot(self, new: RestorePoint, capacity: int, since_steps_taken: float) -> bool:
        """One from an unsettled time never displaces the last settled one, while that is within reach."""
        settled = [old for old in self.snapshots if old.is_settled and old.steps_taken >= since_steps_taken]
        spare = [old for old in self.snapshots if new.is_settled or old not in settled[-1:]]
        while len(self.snapshots) >= capacity and spare:
            self.snapshots.remove(spare.pop(0))
        if has_room := len(self.snapshots) < capacity:
            self.snapshots.append(new)
        return has_room

    def add_checkpoint(self, new: RestorePoint) -> None:
        others = [old for old in self.checkpoints if old.path != new.path]
        kept = {*self.pinned, *others[-_CHECKPOINTS_REMEMBERED:]}
        self.checkpoints = [old for old in others if old in kept] + [new]

    def last_good_checkpoint(self, settled: bool = False) -> RestorePoint | None:
        proven = [checkpoint for checkpoint in self.checkpoints if checkpoint.is_proven]
        return next(reversed([x for x in proven if x.is_settled or not settled] or proven[:1]), None)

    @property
    def pinned(self) -> set[RestorePoint]:
        """The checkpoints that rotation must spare."""
        return {found for settled in (False, True) if (found := self.last_good_checkpoint(settled))}

    def forget_checkpoints(self, paths: Container[str | None]) -> None:
        self.checkpoints = [checkpoint for checkpoint in self.checkpoints if checkpoint.path not in paths]

    def give_up(self, point: RestorePoint) -> None:
        """It cannot be restored, or is damaged itself."""
        self.snapshots = [snapshot for snapshot in self.snapshots if snapshot is not point]
        self.checkpoints = [checkpoint for checkpoint in self.checkpoints if checkpoint is not point]

    def forget_after(self, restored: RestorePoint) -> None:
        self.snapshots = [x for x in self.snapshots if x.step <= restored.step]
        self.checkpoints = [x for x in self.checkpoints if x.step <= restored.step]

    def state_dict(self) -> dict[str, Any]:
        return {"checkpoints": [asdict(checkpoint) for checkpoint in self.checkpoints]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.checkpoints = [RestorePoint(**fields) for fields in state.get("checkpoints", [])]
