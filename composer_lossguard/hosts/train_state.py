"""What is being trained, taken out of Composer's State for the parts that need no more than that."""

from collections.abc import Iterator, Sized
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

from composer import State
from composer.algorithms import EMA, SWA
from composer.algorithms.sam.sam import SAMOptimizer
from composer.core import get_precision_context
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.optim import LBFGS, Optimizer

from composer_lossguard.hosts import fsdp
from composer_lossguard.hosts.composer import composer_model
from composer_lossguard.hosts.torch import saved_buffer_names, tables_of
from composer_lossguard.utils.patching import Patches, absent


def missing_names() -> list[str]:
    return absent((EMA, "_ensure_training_weights_active"), (EMA, "_ensure_ema_weights_active"))


def clock(state: State) -> list[float]:
    """The steps, samples, tokens and seconds that the run has been through."""
    now = state.timestamp
    return [now.batch.value, now.sample.value, now.token.value, now.total_wct.total_seconds()]


def _with_wrapped(optimizer: Optimizer) -> Iterator[Optimizer]:
    """It, and those that it steps in turn, as ZeRO, Lookahead and combinations of Muon and AdamW do."""
    yield optimizer
    for value in vars(optimizer).values():
        for inner in value if isinstance(value, list | tuple) else [value]:
            if isinstance(inner, Optimizer) and inner is not optimizer:
                yield from _with_wrapped(inner)


class Averaging:
    """Composer's EMA and SWA."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.emas = [algorithm for algorithm in state.algorithms if isinstance(algorithm, EMA)]

    def tables(self) -> dict[str, dict[str, Tensor]]:
        """EMA's live tables of weights and buffers."""
        averaged: Any = next((ema.ema_model for ema in self.emas if ema.ema_model is not None), None)
        return {"weights": averaged.named_parameters_dict, "buffers": averaged.named_buffers_dict} if averaged else {}

    def use_training_weights(self, patches: Patches) -> None:
        """EMA swaps its weights into the model for a checkpoint. Swap them out until `patches` closes."""
        for ema in self.emas:
            if ema.ema_weights_active:
                ema._ensure_training_weights_active(self._state)
                patches.callback(ema._ensure_ema_weights_active, self._state)

    def loading(self, patches: Patches) -> None:
        """A checkpoint brings its own arrangement of the two sets of weights. Undo that when `patches` closes."""
        for ema in self.emas:
            arrange = ema._ensure_ema_weights_active if ema.ema_weights_active else ema._ensure_training_weights_active
            patches.callback(arrange, self._state)

    def pause(self, patches: Patches) -> None:
        """Keep them from counting the weights of a step that was not taken."""
        for ema in self.emas:
            patches.wrap(ema, "match", lambda match, event, at: event.value != "batch_end" and match(event, at))
        for swa in self._state.algorithms:
            if isinstance(swa, SWA) and swa.swa_model is not None and swa.update_interval.unit.value == "ba":
                patches.set(swa.swa_model, "update_parameters", lambda model: None)


class TrainState:
    """The model, the optimizers, the loss scaler and the weight averages of one `fit()`."""

    def __init__(self, state: State, patches: Patches) -> None:
        self._state = state
        self.model: Any = composer_model(state)
        self.wrapper: nn.Module = state.model
        """What the Trainer calls: the model, or DDP around it."""
        inner = [optimizer.base_optimizer for optimizer in state.optimizers if isinstance(optimizer, SAMOptimizer)]
        self.optimizers: list[Optimizer] = [*state.optimizers, *inner]
        """The one that the Trainer steps, and then one inside SAM, which has parameter groups of its own."""
        self.state_holders = [*dict.fromkeys(x for outer in state.optimizers for x in _with_wrapped(outer))]
        """Every optimizer that holds state."""
        self.scaler, self.averaging = state.scaler, Averaging(state)
        self.tensor_parallel_degree = state.tp_config.tensor_parallel_degree if state.tp_config else 1
        mesh = state.device_mesh if self.tensor_parallel_degree > 1 else None
        self.tensor_parallel_rank = mesh.get_local_rank("tensor_parallel") if mesh else 0
        fsdp.drop_gathered_weights(self.model)  # after an evaluation, FSDP2's root shows other parameters than its own
        self._size = 0
        # Walking the modules costs more than a step's checks do, so it is done again only when one gains something.
        patches.hook(module_hooks.register_module_module_registration_hook(self._forget_layout))
        patches.hook(module_hooks.register_module_parameter_registration_hook(self._forget_layout))
        patches.hook(module_hooks.register_module_buffer_registration_hook(self._note_buffer))

    def _forget_layout(self, parent: nn.Module, *_: Any) -> None:
        # Slicing a ModuleList, as a forward pass may, fills a module that is not the model's.
        if parent in vars(self).get("modules", ()):
            for name in ("modules", "buffer_owners", "outside_parameters", "_parameters", "_tables"):
                vars(self).pop(name, None)

    def notice_changes(self) -> None:
        """Once a step. No hook tells of a `del`, of `Sequential.insert` or of `add_param_group`."""
        size = sum(map(len, self._tables)) + len(self.optimizers[0].param_groups)
        if size != self._size:
            self._forget_layout(self.model)
            self._size = sum(map(len, self._tables)) + len(self.optimizers[0].param_groups)

    @cached_property
    def _tables(self) -> list[Sized]:
        return [table for module in self.modules for table in tables_of(module)]

    def _note_buffer(self, owner: nn.Module, name: str, _: Any) -> None:
        if not hasattr(owner, name):  # this is also called when a buffer is merely assigned to
            self._forget_layout(owner)

    @cached_property
    def modules(self) -> dict[nn.Module, str]:
        return {module: name for name, module in self.model.named_modules()}

    @cached_property
    def buffer_owners(self) -> dict[nn.Module, str]:
        """The modules with buffers that a checkpoint holds, and their names."""
        return {module: name for module, name in self.modules.items() if saved_buffer_names(module)}

    @cached_property
    def outside_parameters(self) -> list[Tensor]:
        """Those that only an optimizer knows."""
        own = set(self.model.parameters())
        return list(dict.fromkeys(p for group in self.groups for p in group["params"] if p not in own))

    @cached_property
    def _parameters(self) -> list[Tensor]:
        own = dict.fromkeys(p for module in self.modules for p in module.parameters(recurse=False))
        return [*own, *self.outside_parameters]

    def parameters(self) -> list[Tensor]:
        """The model's, and then those outside it. It is the same list until one is added."""
        return self._parameters

    @property
    def groups(self) -> list[dict[str, Any]]:
        """Each parameter group, once."""
        return list({id(group): group for x in self.optimizers for group in x.param_groups}.values())

    @property
    def moves_weights_between_closures(self) -> bool:
        return any(isinstance(optimizer, SAMOptimizer | LBFGS) for optimizer in self.optimizers)

    @property
    def batch(self) -> int:
        """Composer's count of finished batches."""
        return self._state.timestamp.batch.value

    def autocast(self) -> AbstractContextManager[Any]:
        return get_precision_context(self._state.precision, self._state.precision_config, fp8_autocast_enabled=False)
