"""The one way in and out for training state. Skips, snapshots and comparisons of weights all copy it through here."""

import copy
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from composer_lossguard.libraries import fsdp
from composer_lossguard.libraries.torch import copy_all, saved_buffers
from composer_lossguard.libraries.train_state import TrainState
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.tensors import is_expanded, local_part

# Schedulers own these, and the schedule does not rewind.
SCHEDULED = {"params", "lr", "initial_lr", "swa_lr", "betas", "momentum", "weight_decay"}

Table = dict[Any, Any]


@dataclass
class SavedTensor:
    """This rank's part of a tensor, and what it takes to build the tensor again."""

    values: Tensor
    device: torch.device
    sharding: tuple[Any, ...] | None

    def rebuild(self) -> Tensor:
        local = self.values.to(self.device, copy=True, non_blocking=True)
        if self.sharding is None:
            return local
        mesh, placements, shape, stride = self.sharding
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


def _rebuilt(saved: Any) -> Any:
    return _convert(saved, SavedTensor, SavedTensor.rebuild)


def write_in_place(live: Table, saved: Table) -> None:
    """Into the tensors that are in both tables, and still have their shape."""
    pairs = [(local_part(live[key]), x.values) for key, x in saved.items() if key in live]
    pairs = [(target, values) for target, values in pairs if target.shape == values.shape and not is_expanded(target)]
    copy_all([target for target, _ in pairs], [values for _, values in pairs])


class Part(Protocol):
    """One kind of training state."""

    def read(self) -> Table:
        """Its live tensors and plain values, in dicts and lists."""

    def write(self, saved: Table) -> None:
        """Take on what `read` gave, in which each tensor is now a SavedTensor."""


class Weights:
    """This rank's share of the weights that have been trainable at some time, or of all."""

    def __init__(self, train_state: TrainState, with_frozen: bool = False) -> None:
        self._train_state, self._with_frozen = train_state, with_frozen
        self._trained: set[Hashable] = set()

    def read(self) -> Table:
        model = self._train_state.model
        fsdp.drop_gathered_weights(model)
        outside = ((p, p, p.requires_grad) for p in self._train_state.outside_parameters)
        storage = [entry for entry in (*fsdp.weight_storage(model), *outside) if not is_lazy(entry[1])]
        self._trained.update(key for key, _, is_trainable in storage if is_trainable or self._with_frozen)
        return {key: weight for key, weight, _ in storage if key in self._trained}

    def write(self, saved: Table) -> None:
        write_in_place(self.read(), saved)


class Buffers:
    """The buffers that a checkpoint holds, apart from those named in `left_out`."""

    def __init__(self, train_state: TrainState, left_out: Container[str] = ()) -> None:
        self._train_state, self._left_out = train_state, left_out

    def read(self) -> Table:
        return {
            name: x for name, x in saved_buffers(self._train_state.buffer_owners).items() if name not in self._left_out
        }

    def write(self, saved: Table) -> None:
        for name, buffer in self.read().items():
            if name in saved and local_part(buffer).shape != saved[name].values.shape:
                owner, _, attribute = name.rpartition(".")
                setattr(self._train_state.model.get_submodule(owner), attribute, saved[name].rebuild())
        write_in_place(self.read(), saved)


class OptimizerState:
    """`load_state_dict` would alias the copy and rewind the learning rate, so this goes to the optimizer's tables."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def read(self) -> Table:
        groups = [
            {key: x for key, x in group.items() if key not in SCHEDULED} for group in self._optimizer.param_groups
        ]
        return {"state": dict(self._optimizer.state), "groups": groups}

    def write(self, saved: Table) -> None:
        self._optimizer.state.clear()  # first, to make room
        self._optimizer.state.update(_rebuilt(saved["state"]))
        for group, values in zip(self._optimizer.param_groups, saved["groups"], strict=False):
            group.update(_rebuilt(values))


class Averages:
    """EMA's weights and buffers."""

    def __init__(self, train_state: TrainState) -> None:
        self._averaging = train_state.averaging

    def read(self) -> Table:
        tables = {name: dict(table) for name, table in self._averaging.tables().items()}
        return {"tables": tables, "started": [ema.ema_started for ema in self._averaging.emas]}

    def write(self, saved: Table) -> None:
        for name, table in self._averaging.tables().items():
            write_in_place(table, saved["tables"].get(name, {}))
        for ema, started in zip(self._averaging.emas, saved["started"], strict=True):
            ema.ema_started = started


class LossScale:
    """The fp16 scaler's scale and growth counter."""

    def __init__(self, train_state: TrainState) -> None:
        self._scaler = train_state.scaler

    def read(self) -> Table:
        return self._scaler.state_dict() if self._scaler is not None else {}

    def write(self, saved: Table) -> None:
        if saved and self._scaler is not None:
            self._scaler.load_state_dict(saved)


class Storage(Protocol):
    """Where a copy's tensors live."""

    def reset(self) -> None:
        """The tensors that were handed out are no longer needed."""

    def store(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copies of them."""


class DeviceStorage:
    """Keeps each copy beside its original. It reuses its tensors, because it is filled on every step."""

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []

    def reset(self) -> None:
        pass

    def store(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if _kinds(tensors) == _kinds(self._tensors):
            copy_all(self._tensors, tensors)
        else:
            self._tensors = []
            self._tensors = [tensor.clone() for tensor in tensors]
        return self._tensors


def _kinds(tensors: Iterable[Tensor]) -> list[tuple[torch.Size, torch.dtype, torch.device]]:
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]


class StateCopy:
    """An exact copy of some parts of the training state, which can be put back any number of times."""

    def __init__(self, train_state: TrainState, storage: Storage) -> None:
        self._train_state, self._storage = train_state, storage
        self.saved: dict[Part, Table] = {}

    def capture(self, parts: Iterable[Part]) -> None:
        self.saved = {}
        self._storage.reset()
        with Patches() as swapped:
            self._train_state.averaging.use_training_weights(swapped)
            self.saved = self._store({part: part.read() for part in parts})

    def add_missing(self, part: Part) -> None:
        """The tensors that the part has gained since the capture, as they are now."""
        saved = self.saved[part]
        saved.update(self._store({key: x for key, x in part.read().items() if key not in saved}))

    def restore(self, parts: Iterable[Part] | None = None) -> None:
        with Patches() as swapped:
            self._train_state.averaging.use_training_weights(swapped)
            for part in self.saved if parts is None else parts:
                part.write(self.saved[part])

    def _store(self, table: Table) -> Table:
        found: list[SavedTensor] = []

        def describe(tensor: Tensor) -> SavedTensor:
            local, sharding = local_part(tensor), None
            if isinstance(tensor, DTensor):
                sharding = tensor.device_mesh, tensor.placements, tensor.shape, tensor.stride()
            found.append(SavedTensor(local, local.device, sharding))
            return found[-1]

        converted = _convert(table, Tensor, describe)
        for saved, values in zip(found, self._storage.store([x.values for x in found]), strict=True):
            saved.values = values
        return converted
