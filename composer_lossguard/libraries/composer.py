"""The private names of Composer's Trainer.

The guard wraps methods of the Trainer instance, because only there can it leave a step, run it again,
and reach the loss dict in the same way with and without fp16.
"""

import inspect
import weakref
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import composer
import torch
from composer import DataSpec, Event, State, Trainer
from composer.core.data_spec import default_split_batch
from composer.trainer import trainer as trainer_module
from composer.utils import dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from composer_lossguard.errors import SetupError
from composer_lossguard.utils.patching import Patches, absent

TOTAL_KEY = "loss/train/total"

_TRAINER_METHODS = {
    "_train_batch": ["use_grad_scaling"],
    "_train_microbatches": ["microbatches", "total_loss_dict", "ddp_sync"],
    "_train_microbatch": ["use_grad_scaling", "current_batch_size", "is_final_microbatch"],
    "_train_loop": [],
}


def missing_methods(*names: str) -> list[str]:
    return [
        f"Trainer.{name}({', '.join(_TRAINER_METHODS[name])})"
        for name in names
        if not hasattr(Trainer, name)
        or list(inspect.signature(getattr(Trainer, name)).parameters)[1:] != _TRAINER_METHODS[name]
    ]


def missing_names() -> list[str]:
    """What this module relies on and the installed Composer lacks."""
    others = absent((trainer_module, "OOM_FOUND_ON_OTHER_RANK"), (DataSpec, "_default_transforms"))
    return missing_methods(*_TRAINER_METHODS) + others


def running_trainer(state: State) -> Trainer:
    """The Trainer that is firing the current event. Composer gives callbacks no handle on it."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            candidate = frame.f_locals.get("self")
            if isinstance(candidate, Trainer) and candidate.state is state:
                return candidate
        frame = frame.f_back
    raise SetupError(f"lossguard needs to be run by the Trainer of Composer {composer.__version__}, and found none")


def wrap_batch(patches: Patches, trainer: Trainer, wrapper: Callable[..., Any]) -> None:
    """Around one batch, with its optimizer step and its retries after running out of memory."""
    patches.wrap(trainer, "_train_batch", wrapper)


def wrap_attempt(patches: Patches, trainer: Trainer, wrapper: Callable[..., Any]) -> None:
    """Around the forward and backward passes of all microbatches, and clipping."""
    patches.wrap(trainer, "_train_microbatches", wrapper)


def wrap_microbatch(patches: Patches, trainer: Trainer, wrapper: Callable[..., Any]) -> None:
    patches.wrap(trainer, "_train_microbatch", wrapper)


def hold_back(patches: Patches, trainer: Trainer, delayed: Event) -> None:
    """Swallow an event, for the caller to fire later."""
    patches.wrap(trainer.engine, "run_event", lambda run, event: None if event is delayed else run(event))


def between_events(patches: Patches, trainer: Trainer, install: Callable[[Patches], None]) -> None:
    """Keep what `install` puts on the model there, except while an event runs: a callback may copy or evaluate it."""
    installed, depth = patches.enter_context(Patches()), 0

    def run_event(run: Callable[..., Any], event: Event) -> Any:
        nonlocal depth
        installed.close()
        depth += 1
        try:
            result = run(event)
        finally:
            depth -= 1
        if not depth:
            install(installed)
        return result

    patches.wrap(trainer.engine, "run_event", run_event)
    install(installed)


def on_failure(state: State, failed: Callable[[BaseException], None]) -> None:
    """Call `failed` with any error that leaves a `fit()` of the running Trainer. Composer has no event for that.

    Call it at INIT, before the first training loop begins. The wrapper stays for the life of the Trainer.
    """
    trainer = running_trainer(state)
    # A Trainer that referred to itself would outlive `del trainer`, and with it its open callbacks.
    own_loop = weakref.WeakMethod(MethodType(type(trainer)._train_loop, trainer))
    earlier_wrapper = vars(trainer).get("_train_loop")

    def train_loop() -> None:
        run: Any = earlier_wrapper or own_loop()
        try:
            run()
        except BaseException as error:
            failed(error)
            raise

    vars(trainer)["_train_loop"] = train_loop


def out_of_memory_handshake(state: State) -> None:
    """Join Composer's auto microbatching handshake, where a rank that ran out of memory is waiting."""
    if state.auto_microbatching:
        out_of_memory, finished = (state.device.tensor_to_device(torch.zeros(1, dtype=torch.uint8)) for _ in range(2))
        dist.all_reduce(out_of_memory, reduce_operation="MAX")
        dist.all_reduce(finished, reduce_operation="MIN")
        if out_of_memory.item():
            raise RuntimeError(trainer_module.OOM_FOUND_ON_OTHER_RANK)


def composer_model(state: State) -> nn.Module:
    return state.model.module if isinstance(state.model, DistributedDataParallel) else state.model


def device_of(state: State) -> torch.device:
    return state.device.tensor_to_device(torch.zeros(())).device


def transforms_microbatches(spec: DataSpec) -> bool:
    """Whether the model may get other values than the batch holds."""
    return spec.microbatch_transforms != spec._default_transforms


class BatchFeed:
    """How the Trainer turns a batch into what the model gets."""

    def __init__(self, trainer: Trainer) -> None:
        self._state = trainer.state
        assert trainer._train_data_spec is not None
        self._spec: Any = trainer._train_data_spec
        self.loader = self._spec.dataloader
        self.is_transformed = transforms_microbatches(self._spec)
        self.splits_by_row = self._spec.split_batch is default_split_batch
        """False if the user's own function splits batches, as it may to keep pairs together."""

    def split(self, batch: Any) -> Sequence[Any]:
        return self._spec.split_batch(batch, self._state.device_train_microbatch_size)

    def prepare(self, microbatch: Any) -> Any:
        return self._spec.microbatch_transforms(self._state.device.batch_to_device(microbatch))

    def samples_in(self, batch: Any) -> float:
        """Under sequence parallelism, each of the ranks that share a row counts a fraction of it."""
        return self._spec.get_num_samples_in_batch(batch)

    def discount(self, patches: Patches, microbatches: Sequence[Any], copies: Sequence[int]) -> None:
        """Make Composer's total of samples or tokens count rows once that are there twice, and filler not at all."""
        by_identity = dict(zip(map(id, microbatches), copies, strict=True))

        def count(original: Callable[..., Any], batch: Any, **kwargs: Any) -> Any:
            counted, times = original(batch, **kwargs), by_identity.get(id(batch), 1)
            return counted if times == 1 else counted // times if times else counted * 0

        for name in ("get_num_samples_in_batch", "get_num_tokens_in_batch"):
            patches.wrap(self._spec, name, count)
