"""Whether what a checkpoint would hold is finite."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from composer import State
from torch import Tensor, nn

from composer_lossguard.base.tensors import local_values, nonfinite, tensors_in
from composer_lossguard.host import fsdp
from composer_lossguard.host.composer import averaged_tensors, composer_model, optimizers
from composer_lossguard.host.torch import clean_name, persistent_buffers

Named = Sequence[tuple[str, Tensor]]


def local_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """This rank's share of each weight, under the name that the unwrapped model gives it."""
    for name, parameter in model.named_parameters():
        for piece, values in fsdp.named_pieces(name, parameter, local_values(parameter)):
            yield clean_name(piece), values


class StateCheck:
    def __init__(self, state: State) -> None:
        self._state = state
        self._infinite_by_design: set[str] = set()

    def note_design(self) -> None:
        """Before any load: masks and running extremes are built with infinities, and those are no fault."""
        self._infinite_by_design = {name for name, kind in nonfinite(self._buffers()) if kind != "nan"}
        self._infinite_by_design |= {name for name, kind in nonfinite(self._weights()) if kind == "-inf"}

    def details(self, buffers: Named | None = None) -> list[dict[str, Any]]:
        """This rank's non-finite tensors. `buffers` stands in for the model's own."""
        parts: dict[str, Named] = {
            "weight": self._weights(),
            "optimizer state": [*self._optimizer_state()],
            "EMA weight": [pair for table in averaged_tensors(self._state).values() for pair in table.items()],
            "buffer": self._buffers() if buffers is None else buffers,
        }
        found = [
            {"part": part, "parameter": clean_name(name), "value": kind}
            for part, named in parts.items()
            for name, kind in nonfinite(named)
            if kind == "nan" or not self._is_by_design(name)
        ]
        scale = self._state.scaler.get_scale() if self._state.scaler is not None else 1.0
        if not math.isfinite(scale):
            found.append({"part": "scaler state", "parameter": "scale", "value": str(scale)})
        return found

    def _is_by_design(self, name: str) -> bool:
        # EMA names its copies after the DDP wrapper.
        return not self._infinite_by_design.isdisjoint({clean_name(name), clean_name(name).removeprefix("module.")})

    def _weights(self) -> Named:
        return [*local_weights(composer_model(self._state))]

    def _buffers(self) -> Named:
        slots = persistent_buffers(composer_model(self._state))
        return [(name, buffer) for name, owner, slot in slots if (buffer := getattr(owner, slot)) is not None]

    def _optimizer_state(self) -> Iterator[tuple[str, Tensor]]:
        names: dict[Tensor, str] = {
            parameter: name for name, parameter in composer_model(self._state).named_parameters()
        }
        for optimizer in optimizers(self._state):
            for parameter, entries in optimizer.state.items():
                yield from tensors_in(entries, names.get(parameter, "optimizer"))
