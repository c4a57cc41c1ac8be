"""Whether what a checkpoint would hold is finite."""

import math
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor, nn

from composer_lossguard.core import messages
from composer_lossguard.core.rank_report import RankReport
from composer_lossguard.libraries import fsdp
from composer_lossguard.libraries.ranks import Ranks
from composer_lossguard.libraries.torch import are_surely_finite, clean_name, saved_buffers
from composer_lossguard.libraries.train_state import TrainState
from composer_lossguard.reporting.incidents import Detail, Incident
from composer_lossguard.utils.tensors import local_values, nonfinite, tensors_in

Named = Sequence[tuple[str, Tensor]]


def local_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """This rank's share of each weight, under the name that the unwrapped model gives it."""
    for name, parameter in model.named_parameters():
        for piece, values in fsdp.named_pieces(name, parameter, local_values(parameter)):
            yield clean_name(piece), values


def bad_unsaved_buffers(model: nn.Module) -> list[str]:
    """Those that no checkpoint holds, and that hold a NaN or +inf."""
    saved = saved_buffers({module: name for name, module in model.named_modules()})
    unsaved = [(clean_name(name), buffer) for name, buffer in model.named_buffers() if name not in saved]
    return [name for name, kind in nonfinite(unsaved) if kind != "-inf"]


class StateCheck:
    """Finds damage. Masks and running extremes hold inf on purpose, and a buffer may hold NaN for "not set yet".

    Their history tells them from damage: they were built, or loaded, that way.
    """

    def __init__(self, train_state: TrainState, ranks: Ranks) -> None:
        self._train_state, self._ranks = train_state, ranks
        frozen = {clean_name(name) for name, weight in train_state.model.named_parameters() if not weight.requires_grad}
        weights = nonfinite([*local_weights(train_state.model)])
        self._intended = {name for name, kind in weights if kind == "-inf" or (kind == "inf" and name in frozen)}
        self._shapes: dict[str, Sequence[int]] = {}
        self.accept_buffers()

    def accept_buffers(self) -> None:
        """At the start, and after the first step, whose forward pass may have built them."""
        self._shapes.clear()
        self._accept_rebuilt(saved_buffers(self._train_state.buffer_owners))

    def _accept_rebuilt(self, buffers: Mapping[str, Tensor]) -> None:
        rebuilt = [(name, x) for name, x in buffers.items() if self._shapes.get(name) != local_values(x).shape]
        self._intended |= {clean_name(name) for name, _ in nonfinite(rebuilt)}
        self._shapes.update((name, local_values(buffer).shape) for name, buffer in rebuilt)

    def damage(self, buffers: Mapping[str, Tensor] | None = None) -> Incident | None:
        """What is not finite on any rank. `buffers` stands in for the model's own."""
        details, ranks = self._details(buffers), self._ranks
        if not ranks.total(len(details)):
            return None
        return messages.of_state(ranks.gather(RankReport(ranks.rank, ranks.hostname, state=details)))

    def _details(self, buffers: Mapping[str, Tensor] | None) -> list[Detail]:
        train_state = self._train_state
        train_state.notice_changes()
        buffers = saved_buffers(train_state.buffer_owners) if buffers is None else buffers
        self._accept_rebuilt(buffers)
        averaged = train_state.averaging.tables()
        parts: dict[str, Named] = {
            "weight": [*local_weights(train_state.model)],
            "optimizer state": [*self._optimizer_state()],
            "EMA weight": [*averaged.get("weights", {}).items()],
            "buffer": [*buffers.items()],
            "EMA buffer": [*averaged.get("buffers", {}).items()],
        }
        found = [
            {"part": part, "parameter": clean_name(name), "value": kind}
            for part, named in parts.items()
            if not are_surely_finite([tensor for _, tensor in named])
            for name, kind in nonfinite(named)
            if (kind == "nan" and not part.endswith("buffer"))
            or not self._is_intended(clean_name(name), kind, is_buffer=part.endswith("buffer"))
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
        for optimizer in self._train_state.state_holders:
            for parameter, entries in optimizer.state.items():
                yield from tensors_in(entries, names.get(parameter, "optimizer"))
