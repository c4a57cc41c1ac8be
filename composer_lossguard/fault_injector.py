"""Injects faults where real ones arise, so that they flow through the forward and backward pass."""

import copy
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from composer import Callback, Logger, State
from composer.utils import dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from composer_lossguard.core.state_check import local_weights
from composer_lossguard.data.vocabulary import read_vocabulary
from composer_lossguard.errors import SetupError
from composer_lossguard.libraries.composer import composer_model
from composer_lossguard.libraries.torch import clean_name, is_compiled
from composer_lossguard.libraries.transformers import is_model_output, logits_of
from composer_lossguard.options.sections import IN_A_PASS, LASTING, Fault, TokenOptions
from composer_lossguard.utils.batches import with_values
from composer_lossguard.utils.patching import Patches, UncopiedHook
from composer_lossguard.utils.text import say

Corruption = Callable[[Tensor], Tensor]


class _NanGradient(torch.autograd.Function):
    """Leaves a value alone, and puts NaN in its gradient."""

    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *gradient: Tensor) -> Tensor:
        return _nan_in_first_row(gradient[0])


def _nan_in_first_row(value: Tensor) -> Tensor:
    if isinstance(value, DTensor):  # its rows may be on other ranks
        return value * math.nan
    factor = torch.ones((len(value), *[1] * (value.ndim - 1)) if value.ndim else (), device=value.device)
    factor.view(-1)[0] = math.nan
    return value * factor.to(value.dtype)


def _corrupt_first(value: Any, corrupt: Corruption) -> Any:
    """Corrupt the tensor that a loss, or a module's output, leads with."""
    if isinstance(value, Tensor):
        return corrupt(value)
    if isinstance(value, Mapping):
        preferred = "loss" if is_model_output(value) else "total"
        trained = (key for key, term in value.items() if isinstance(term, Tensor) and term.requires_grad)
        key = preferred if preferred in value else next(trained, next(iter(value)))
        changed: Any = copy.copy(value)
        changed[key] = _corrupt_first(value[key], corrupt)
        return changed
    return type(value)([_corrupt_first(value[0], corrupt), *value[1:]]) if type(value) in (tuple, list) else value


class FaultInjection(Callback):
    """What `fault_injector` holds for the life of one Trainer."""

    def __init__(self, faults: list[Fault], state: State) -> None:
        self._faults, self._state = faults, state
        self._hooks = Patches()

    def fit_start(self, state: State, logger: Logger) -> None:
        self._model = composer_model(state)
        self._modules = {clean_name(name): module for name, module in self._model.named_modules()}
        self._vocabulary = read_vocabulary(self._model, TokenOptions())
        self._takes_hooks = not is_compiled(state.model)
        self._due: list[Fault] = []
        self._for_the_loss: list[Fault] = []
        self._lasting: list[Fault] = []
        self._served: Any = None
        self._attempt = self._microbatch = -1
        for fault in self._faults:
            self._require_injectable(fault)
            if fault.kind == "broken_resume" and 0 < int(state.timestamp.batch) >= fault.batch:
                for optimizer in state.optimizers:
                    optimizer.state.clear()

    def _require_injectable(self, fault: Fault) -> None:
        subject = f"fault_injector cannot inject {fault.kind} at batch {fault.batch}"
        if fault.rank != "all" and fault.rank >= dist.get_world_size():
            raise SetupError(f"{subject} on rank {fault.rank}: the run has {dist.get_world_size()} ranks")
        if fault.module is not None and fault.module not in self._modules:
            raise SetupError(f"{subject}: the model has no module called {fault.module!r}")
        if fault.kind == "bad_token" and not self._vocabulary.inputs:
            raise SetupError(f"{subject}: the model has no token embedding")

    def after_dataloader(self, state: State, logger: Logger) -> None:
        batch = int(state.timestamp.batch)
        own = (fault for fault in self._faults if fault.rank in ("all", dist.get_global_rank()))
        self._due = [fault for fault in own if fault.batch <= batch < fault.batch + fault.repeat]
        self._lasting = [fault for fault in self._faults if fault.kind in LASTING and fault.batch <= batch]
        if any(fault.kind == "duplicate_data" for fault in self._lasting):
            self._served = state.batch if self._served is None else self._served
            state.batch = copy.deepcopy(self._served)
        self._attempt = -1
        if any(fault.kind == "bad_token" for fault in self._due):
            self._inject_token()

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self._attempt += 1
        self._microbatch = -1
        for fault in self._due:
            if fault.kind == "nan_weight" or (fault.kind in ("divergence", "replica_drift") and not self._attempt):
                self._inject_weight(fault)

    def before_forward(self, state: State, logger: Logger) -> None:
        self._hooks.close()
        self._microbatch += 1
        self._for_the_loss = [
            fault
            for fault in self._due
            if fault.kind in IN_A_PASS
            and fault.microbatch == self._microbatch
            and not (fault.transient and self._attempt)
        ]
        for fault in self._for_the_loss:
            if fault.kind in ("nan_loss", "nan_grad") and self._takes_hooks and (module := self._target(fault)):
                hook = UncopiedHook(partial(self._corrupt_output, fault))
                self._hooks.hook(module.register_forward_hook(hook, prepend=True))

    def _target(self, fault: Fault) -> nn.Module | None:
        if fault.module is not None:
            return self._modules[fault.module]
        layers = (module for module in self._modules.values() if not any(module.children()))
        return next((layer for layer in layers if getattr(getattr(layer, "weight", None), "requires_grad", 0)), None)

    def _corrupt_output(self, fault: Fault, module: nn.Module, inputs: Any, output: Any) -> Any:
        self._for_the_loss = [other for other in self._for_the_loss if other is not fault]
        return _corrupt_first(output, _nan_in_first_row if fault.kind == "nan_loss" else _NanGradient.apply)

    def after_loss(self, state: State, logger: Logger) -> None:
        """What no module has taken, in a compiled model for one, affects the loss."""
        for fault in self._for_the_loss:
            factor = {"nan_loss": math.nan, "inf_loss": math.inf, "spike": fault.magnitude}.get(fault.kind)
            corrupt = _NanGradient.apply if factor is None else partial(torch.mul, other=factor)
            state.loss = _corrupt_first(state.loss, corrupt)
        if any(fault.kind == "flat_loss" for fault in self._lasting):
            logits = logits_of(state.outputs)
            level = 1.0 if logits is None or logits.ndim < 3 else math.log(logits.shape[-1])
            state.loss = _corrupt_first(state.loss, lambda loss: 0 * loss + level)

    def after_train_batch(self, state: State, logger: Logger) -> None:
        self._hooks.close()
        for fault in self._lasting:
            if fault.kind == "not_training" and (module := self._target(fault)):
                module.zero_grad(set_to_none=True)
        for fault in self._due:
            if fault.kind in IN_A_PASS and fault.microbatch > self._microbatch:
                say(f"fault_injector could not inject {fault.kind}: this step has no microbatch {fault.microbatch}")

    def close(self, state: State, logger: Logger) -> None:
        self._hooks.close()

    def _inject_token(self) -> None:
        batch = self._state.batch
        if not isinstance(batch, Mapping) or "input_ids" not in batch:
            raise SetupError("fault_injector cannot inject bad_token: the batch has no input_ids")
        ids = batch["input_ids"].clone()
        ids[(0, ids.shape[1] // 2) if ids.ndim > 1 else 0] = self._vocabulary.inputs + 7
        self._state.batch = with_values(batch, {"input_ids": ids})

    def _inject_weight(self, fault: Fault) -> None:
        prefix = "" if fault.module is None else fault.module + "."
        for name, values in local_weights(self._model):
            if values.numel() and name.startswith(prefix):
                if fault.kind == "replica_drift":
                    first = values[(0,) * values.ndim]
                    first.copy_(first.nextafter(first + 1))
                else:
                    values.mul_(math.nan if fault.kind == "nan_weight" else -fault.magnitude)
                return
        say(f"fault_injector could not inject {fault.kind}: this rank holds no weight of {fault.module!r}")
