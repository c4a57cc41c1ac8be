"""What is being trained, taken out of Composer's State for the parts that need no more than that."""

import operator
from collections.abc import Iterator
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any

from composer import State
from composer.algorithms import EMA, SWA
from composer.algorithms.sam.sam import SAMOptimizer
from composer.core import get_precision_context
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from composer_lossguard.libraries import fsdp
from composer_lossguard.libraries.composer import composer_model
from composer_lossguard.libraries.torch import buffers_of, children_of, parameters_of, saved_buffer_names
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


class _Layout:
    """What one walk over the model has found. A walk costs more than all the checks of a step."""

    def __init__(self, model: nn.Module, groups: list[dict[str, Any]]) -> None:
        self.modules = {module: name for name, module in model.named_modules()}
        self.buffer_owners = {module: name for module, name in self.modules.items() if saved_buffer_names(module)}
        own = dict.fromkeys(model.parameters())
        optimized = dict.fromkeys(parameter for group in groups for parameter in group["params"])
        self.outside_parameters = [parameter for parameter in optimized if parameter not in own]
        self.parameters: list[Tensor] = [*own, *self.outside_parameters]

        tables = [table_of(module) for module in self.modules for table_of in (children_of, parameters_of)]
        self._filled = [table.values() for table in tables if table]
        self._empty = [table for table in tables if not table]
        self._members = list(chain.from_iterable(self._filled))
        # A forward pass may rebind a buffer in every step, so only their number counts.
        self._buffer_tables = [buffers_of(module) for module in self.modules]
        self._buffer_counts = list(map(len, self._buffer_tables))
        self._group_sizes = [len(group["params"]) for group in groups]

    def is_current(self, groups: list[dict[str, Any]]) -> bool:
        """Compare the modules' live tables with what they held. No line of Python runs for each module."""
        members = list(chain.from_iterable(self._filled))
        return (
            len(members) == len(self._members)
            and all(map(operator.is_, members, self._members))
            and not any(self._empty)
            and list(map(len, self._buffer_tables)) == self._buffer_counts
            and [len(group["params"]) for group in groups] == self._group_sizes
        )


class TrainState:
    """The model, the optimizers, the loss scaler and the weight averages of one `fit()`."""

    def __init__(self, state: State) -> None:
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
        self._layout = self._walk()

    def _walk(self) -> _Layout:
        fsdp.drop_gathered_weights(self.model)  # after an evaluation, FSDP2's root shows other parameters than its own
        return _Layout(self.model, self.groups)

    def notice_changes(self) -> None:
        """Walk the model again if it has gained, lost or replaced a part. Call it outside the passes."""
        if not self._layout.is_current(self.groups):
            self._layout = self._walk()

    @property
    def modules(self) -> dict[nn.Module, str]:
        """Every module of the model, and its name."""
        return self._layout.modules

    @property
    def buffer_owners(self) -> dict[nn.Module, str]:
        """The modules with buffers that a checkpoint holds, and their names."""
        return self._layout.buffer_owners

    @property
    def outside_parameters(self) -> list[Tensor]:
        """The parameters that only an optimizer knows."""
        return self._layout.outside_parameters

    def parameters(self) -> list[Tensor]:
        """Return the model's parameters, and then those outside it. It is the same list until the model changes."""
        return self._layout.parameters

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
