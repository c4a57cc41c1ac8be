"""The states that a run can go back to, which of them to keep, and which to choose."""

from collections.abc import Container
from dataclasses import asdict, dataclass
from typing import Any

_CHECKPOINTS_REMEMBERED = 8


@dataclass(eq=False)
class RestorePoint:
    """A snapshot, or with `path` a checkpoint."""

    step: int
    batch: int
    level: float
    rate: float
    is_settled: bool
    """Neither the loss nor an early sign was rising."""
    steps_taken: int = 0
    is_proven: bool = False
    """An ordinary step has been taken from it."""
    path: str | None = None
    can_be_loaded: bool = True

    def __str__(self) -> str:
        return f"the checkpoint {self.path}" if self.path else f"the state from before batch {self.batch}"


class RestorePoints:
    """Both lists run from old to new. Only the checkpoints outlive the process."""

    VERSION = 1

    def __init__(self) -> None:
        self.snapshots: list[RestorePoint] = []
        self.checkpoints: list[RestorePoint] = []

    def prove(self) -> None:
        for fallback in (*self.snapshots, *self.checkpoints):
            fallback.is_proven = True

    def unsettle_after(self, step: int) -> None:
        """The oldest that is settled stays so, as the best there is."""
        for kind in (self.snapshots, self.checkpoints):
            for fallback in [fallback for fallback in kind if fallback.is_settled][1:]:
                fallback.is_settled = fallback.step <= step

    def make_room(self, capacity: int, is_settled: bool) -> bool:
        """For another snapshot. One from an unsettled time never displaces the last settled one."""
        anchor = [] if is_settled else [old for old in self.snapshots if old.is_settled][-1:]
        spare = [old for old in self.snapshots if old not in anchor]
        while len(self.snapshots) >= capacity and spare:
            self.snapshots.remove(spare.pop(0))
        return len(self.snapshots) < capacity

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

    def choose(self, began: int, proven: bool, settled: bool, before: int | None = None) -> RestorePoint | None:
        """The newest that predates the trouble, a snapshot if one will do. `before` asks for an older one."""
        checkpoints = [checkpoint for checkpoint in self.checkpoints if checkpoint.can_be_loaded]
        usable = [x for x in (*checkpoints, *self.snapshots) if x.step <= began and (x.is_proven or not proven)]
        usable = [x for x in usable if x.is_proven or not x.path] or usable
        if settled:
            usable = [x for x in usable if x.is_settled] or sorted(usable, key=lambda x: (x.step, bool(x.path)))[:1]
        if before is not None:
            usable = [x for x in usable if x.step < before] or [x for x in usable if x.step == before] or usable
        return usable[-1] if usable else next(iter(self.snapshots), None)

    def forget_checkpoints(self, paths: Container[str | None]) -> None:
        self.checkpoints = [checkpoint for checkpoint in self.checkpoints if checkpoint.path not in paths]

    def give_up(self, fallback: RestorePoint) -> None:
        """It cannot be restored, or does not help."""
        fallback.can_be_loaded = False
        self.snapshots = [snapshot for snapshot in self.snapshots if snapshot is not fallback]

    def forget_after(self, restored: RestorePoint, last_sound_step: int) -> None:
        self.snapshots = [x for x in self.snapshots if x.step <= restored.step]
        self.checkpoints = [x for x in self.checkpoints if x is restored or (x.is_proven and x.step <= last_sound_step)]

    def state_dict(self) -> dict[str, Any]:
        return {"checkpoints": [asdict(checkpoint) for checkpoint in self.checkpoints]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.checkpoints = [RestorePoint(**fields) for fields in state.get("checkpoints", [])]
