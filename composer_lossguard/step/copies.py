"""Exact copies of weights, buffers and optimizer state, which can be put back any number of times."""

import copy
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from composer_lossguard.hosts import fsdp
from composer_lossguard.hosts.torch import copy_all
from composer_lossguard.hosts.train_state import TrainState
from composer_lossguard.utils.tensors import is_plain, local_part, outside_model

# Schedulers own these, and the schedule does not rewind.
SCHEDULED = {"params", "lr", "initial_lr", "swa_lr", "betas", "momentum", "weight_decay"}


class _Parked:
    """This rank's part of a tensor, and how to rebuild the tensor from it."""

    def __init__(self, tensor: Tensor, device: str | None) -> None:
        local = local_part(tensor)
        self.values = local.to(device or local.device, copy=True)
        self._home = local.device
        self._layout = None
        if isinstance(tensor, DTensor):
            self._layout = (tensor.device_mesh, tensor.placements, tensor.shape, tensor.stride())

    def rebuild(self) -> Tensor:
        local = self.values.to(self._home, copy=True)
        if self._layout is None:
            return local
        mesh, placements, shape, stride = self._layout
        return DTensor.from_local(local, mesh, placements, run_check=False, shape=shape, stride=stride)


def _convert(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """A deep copy, in which each instance of `kind` is converted."""
    if isinstance(value, kind):
        return convert(value)
    if type(value) is dict:
        return {key: _convert(item, kind, convert) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_convert(item, kind, convert) for item in value)
    return copy.deepcopy(value)


class TableCopy:
    """A dict that holds tensors, such as an optimizer's state."""

    def __init__(self, table: dict[Any, Any], device: str | None) -> None:
        self._saved = _convert(dict(table), Tensor, lambda tensor: _Parked(tensor, device))

    def rebuild(self) -> dict[Any, Any]:
        return _convert(self._saved, _Parked, _Parked.rebuild)


class WeightsCopy:
    """Of the trained weights. `device` is where the copy lives; None keeps it beside the original."""

    def __init__(self, train_state: TrainState, device: str | None) -> None:
        self._train_state, self._device = train_state, device
        self._saved: dict[Hashable, _Parked] = {}
        fsdp.drop_gathered_weights(train_state.model)
        self.add_missing()

    def add_missing(self) -> None:
        for key, weight in trained_storage(self._train_state).items():
            if key not in self._saved:
                self._saved[key] = _Parked(weight, self._device)

    def restore(self) -> None:
        fsdp.drop_gathered_weights(self._train_state.model)
        for key, weight, _ in _storage(self._train_state):
            if key in self._saved:
                local_part(weight).copy_(self._saved[key].values)


def _storage(train_state: TrainState) -> list[tuple[Hashable, Tensor, bool]]:
    outside = outside_model(train_state.model, train_state.optimizers)
    return [*fsdp.weight_storage(train_state.model), *((id(p), p, p.requires_grad) for p in outside)]


def trained_storage(train_state: TrainState) -> dict[Hashable, Tensor]:
    """This rank's share of the model's weights that are not frozen, and any that only the optimizer knows."""
    return {key: weight for key, weight, is_trained in _storage(train_state) if is_trained and not is_lazy(weight)}


class OptimizerCopy:
    """`load_state_dict` would alias the copy and rewind the learning rate, so this goes to the tables."""

    def __init__(self, optimizer: Optimizer, device: str | None) -> None:
        self._optimizer = optimizer
        self._state = TableCopy(optimizer.state, device)
        self._groups = [
            TableCopy({key: value for key, value in group.items() if key not in SCHEDULED}, device)
            for group in optimizer.param_groups
        ]

    def restore(self) -> None:
        self._optimizer.state.clear()
        self._optimizer.state.update(self._state.rebuild())
        for group, saved in zip(self._optimizer.param_groups, self._groups, strict=False):
            group.update(saved.rebuild())


class BuffersCopy:
    """`save` reuses its storage, because it runs on every step."""

    def __init__(self, slots: Iterable[tuple[str, nn.Module, str]], device: str | None) -> None:
        self._slots = list(slots)
        self._device = device
        self._originals: list[tuple[str, nn.Module, str, Tensor | None]] = []
        self._saved: list[Tensor] = []

    @property
    def named(self) -> list[tuple[str, Tensor]]:
        names = (name for name, _, _, original in self._originals if original is not None)
        return list(zip(names, self._saved, strict=True))

    def save(self) -> None:
        found = ((name, owner, slot, getattr(owner, slot)) for name, owner, slot in self._slots)
        self._originals = [entry for entry in found if not is_lazy(entry[-1])]
        live = [local_part(buffer) for *_, buffer in self._originals if buffer is not None]
        if self._device is None and _kinds(live) == _kinds(self._saved):
            copy_all(self._saved, live)
        else:
            self._saved = [buffer.to(self._device or buffer.device, copy=True) for buffer in live]

    def restore(self) -> None:
        saved = iter(self._saved)
        for _, owner, slot, original in self._originals:
            if getattr(owner, slot) is not original:  # a forward pass has rebound the name
                setattr(owner, slot, original)
            if original is not None:
                values = next(saved)
                if local_part(original).shape != values.shape:
                    original.resize_(values.shape)
                if not _is_expanded(local_part(original)):
                    local_part(original).copy_(values)


def _is_expanded(tensor: Tensor) -> bool:
    """Such a view cannot be written to, by a forward pass or by a restore."""
    return is_plain(tensor) and any(
        not step and size > 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True)
    )


def _kinds(tensors: Sequence[Tensor]) -> list[tuple[torch.Size, torch.dtype, torch.device]]:
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
