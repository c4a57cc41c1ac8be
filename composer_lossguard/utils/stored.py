"""A named part of what the guard keeps in a checkpoint."""

import copy
from typing import Any, Protocol


class Stateful(Protocol):
    """What a checkpoint can hold."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Stored:
    """A dataclass of plain values with one owner. A field that a checkpoint lacks keeps its default."""

    def state_dict(self) -> dict[str, Any]:
        return copy.deepcopy(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # In place, because others hold on to the object.
        vars(self).update(vars(type(self)(**copy.deepcopy(state))))
