"""The facts about a run that advice depends on."""

from dataclasses import dataclass, field, fields
from typing import Any


@dataclass
class Facts:
    """What the guard knows about a run. It is stored in run.json under these names, for `lossguard report`."""

    options: dict[str, Any] = field(default_factory=dict)
    """The guard's options, as nested dicts."""
    good_steps: int | None = None
    """The number of optimizer steps that were taken."""
    loaded: str | None = None
    """The checkpoint that the run began from."""
    precision: str | None = None
    has_float16_weights: bool = False
    eps: float | None = None
    """The optimizer's eps."""
    bad_buffers: list[str] = field(default_factory=list)
    """The non-persistent buffers that are not finite."""
    tried: list[str] = field(default_factory=list)
    """The messages of the latest rollbacks."""
    rolls_back_from: str | None = None
    """The snapshots and checkpoints that a rollback can use, in words."""
    lowered_rate: float | None = None
    """The optimizer's `lr` that would match the cut, if a rollback has made one."""
    lr_cut: float = 1.0
    """The factor by which rollbacks have lowered the learning rate."""
    is_lr_cleared: bool = False
    """Whether a lower learning rate was tried and did not help."""

    @classmethod
    def from_json(cls, stored: Any) -> "Facts":
        """Build the facts from run.json. Ignore unknown keys, which another release may have written."""
        if not isinstance(stored, dict):
            return cls()
        values = {}
        for known in fields(cls):
            if known.name in stored:
                values[known.name] = stored[known.name]
        return cls(**values)

    def option(self, path: str) -> Any:
        """Return the option at a dotted path such as `rollback.lr_factor`, or None if there is none."""
        value: Any = self.options
        for key in path.split("."):
            if not isinstance(value, dict):
                return None
            value = value.get(key)
        return value
