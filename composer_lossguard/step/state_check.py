"""Whether what a checkpoint would hold is finite."""

import math
from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor, nn

from composer_lossguard.hosts import fsdp
from composer_lossguard.hosts.torch import all_buffers, are_surely_finite, clean_name, persistent_buffers
from composer_lossguard.hosts.train_state import TrainState
from composer_lossguard.reporting.incidents import Detail
from composer_lossguard.utils.tensors import local_values, nonfinite, tensors_in

Named = Sequence[tuple[str, Tensor]]


def local_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """This rank's share of each weight, under the name that the unwrapped model gives it."""
    for name, parameter in model.named_parameters():
        for piece, values in fsdp.named_pieces(name, parameter, local_values(parameter)):
            yield clean_name(piece), values


def _named(slots: Iterable[tuple[str, nn.Module, str]]) -> Named:
    return [(name, buffer) for name, owner, slot in slots if (buffer := getattr(owner, slot)) is not None]


def bad_unsaved_buffers(model: nn.Module) -> list[str]:
    """Those that no checkpoint holds, and that hold a NaN or +inf."""
    saved = {name for name, _, _ in persistent_buffers(model)}
    unsaved = _named(slot for slot in all_buffers(model) if slot[0] not in saved)
    return [name for name, kind in nonfinite(unsaved) if kind != "-inf"]


class StateCheck:
    """Masks, fixed biases and running extremes hold infinities on purpose. Their history tells them from damage."""

    def __init__(self, train_state: TrainState) -> None:
        self._train_state = train_state
        frozen = {clean_name(name) for name, weight in train_state.model.named_parameters() if not weight.requires_grad}
        weights = nonfinite([*local_weights(train_state.model)])
        self._intended = {name for name, kind in weights if kind == "-inf" or name in frozen}
        self._shapes: dict[str, Sequence[int]] = {}
        self.accept_buffers()

    def accept_buffers(self) -> None:
        """At the start, and after the first step, whose forward pass may have built them."""
        self._shapes.clear()
        self._accept_rebuilt(_named(persistent_buffers(self._train_state.model)))

    def _accept_rebuilt(self, buffers: Named) -> None:
        rebuilt = [(name, buffer) for name, buffer in buffers if self._shapes.get(name) != local_values(buffer).shape]
        self._intended |= {name for name, _ in nonfinite(rebuilt)}
        self._shapes.update((name, local_values(buffer).shape) for name, buffer in rebuilt)

    def details(self, buffers: Named | None = None) -> list[Detail]:
        """This rank's non-finite tensors. `buffers` stands in for the model's own."""
        train_state = self._train_state
        buffers = _named(persistent_buffers(train_state.model)) if buffers is None else buffers
        self._accept_rebuilt(buffers)
        averaged = train_state.averaging.tables()
        parts: dict[str, Named] = {
            "weight": [*local_weights(train_state.model)],
            "optimizer state": [*self._optimizer_state()],
            "EMA weight": [*averaged.get("weights", {}).items()],
            "buffer": buffers,
            "EMA buffer": [*averaged.get("buffers", {}).items()],
        }
        found = [
            {"part": part, "parameter": clean_name(name), "value": kind}
            for part, named in parts.items()
            if not are_surely_finite([tensor for _, tensor in named])
            for name, kind in nonfinite(named)
            if kind == "nan" or not self._is_intended(clean_name(name), kind, is_buffer=part.endswith("buffer"))
        ]
        scale = train_state.scaler.get_scale() if train_state.scaler is not None else 1.0
        if not math.isfinite(scale):
            found.append({"part": "scaler state", "parameter": "scale", "value": str(scale)})
        return found

    def _is_intended(self, name: str, kind: str, is_buffer: bool) -> bool:
        if name.endswith(("running_mean", "running_var")):
            return False
        # EMA names its copies after the DDP wrapper.
        return (is_buffer and kind == "-inf") or not self._intended.isdisjoint({name, name.removeprefix("module.")})

    def _optimizer_state(self) -> Iterator[tuple[str, Tensor]]:
        names: dict[Tensor, str] = {parameter: name for name, parameter in self._train_state.model.named_parameters()}
        for optimizer in self._train_state.optimizers:
            for parameter, entries in optimizer.state.items():
                yield from tensors_in(entries, names.get(parameter, "optimizer"))
