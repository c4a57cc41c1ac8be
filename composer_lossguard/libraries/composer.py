"""Uses the private names of Composer's Trainer.

The guard wraps methods of the Trainer instance, because only there can it leave a step, run it again,
and reach the loss dict in the same way with and without fp16.
"""

import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from composer_lossguard.utils.patching import Patches, missing_attributes

TOTAL_KEY = "loss/train/total"

# The methods that are wrapped, and the parameters that each must have after `self`.
_TRAINER_METHODS = {
    "_train_batch": ["use_grad_scaling"],
    "_train_microbatches": ["microbatches", "total_loss_dict", "ddp_sync"],
    "_train_microbatch": ["use_grad_scaling", "current_batch_size", "is_final_microbatch"],
    "_train_loop": [],
}


def missing_methods(*names: str) -> list[str]:
    """Return the expected signature of each of these methods that the Trainer lacks, or has with other parameters."""
    missing = []
    for name in names:
        expected = _TRAINER_METHODS[name]
        if _parameter_names(name) != expected:
            missing.append(f"Trainer.{name}({', '.join(expected)})")
    return missing


def _parameter_names(method_name: str) -> list[str] | None:
    """Return the parameters of a Trainer method after `self`, or None if there is no such method."""
    if not hasattr(Trainer, method_name):
        return None
    signature = inspect.signature(getattr(Trainer, method_name))
    return list(signature.parameters)[1:]


def missing_names() -> list[str]:
    """Return the names that this module relies on and the installed Composer lacks."""
    attributes = missing_attributes((trainer_module, "OOM_FOUND_ON_OTHER_RANK"), (DataSpec, "_default_transforms"))
    return missing_methods(*_TRAINER_METHODS) + attributes


def running_trainer(state: State) -> Trainer:
    """Find the Trainer that is firing the current event on the call stack. Composer does not pass it to callbacks."""
    return _locals_of_trainer_method(state)["self"]


def load_arguments(state: State) -> dict[str, Any]:
    """Return the Trainer's arguments on what to load. Call it in BEFORE_LOAD, before autoresume replaces them."""
    arguments = _locals_of_trainer_method(state)
    return {name: arguments.get(name) for name in ("autoresume", "load_path", "load_weights_only", "load_ignore_keys")}


def _locals_of_trainer_method(state: State) -> dict[str, Any]:
    """Return the local variables of the innermost method of this state's Trainer on the call stack."""
    frame = inspect.currentframe()
    while frame is not None:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method:
            candidate = frame.f_locals.get("self")
            if isinstance(candidate, Trainer) and candidate.state is state:
                return frame.f_locals
        frame = frame.f_back
    raise SetupError(f"lossguard needs to be run by the Trainer of Composer {composer.__version__}, and found none")


def wrap_batch(patches: Patches, trainer: Trainer, wrapper: Callable[..., Any]) -> None:
    """Wrap the training of one batch, with its optimizer step and its retries after running out of memory."""
    patches.wrap(trainer, "_train_batch", wrapper)


def wrap_attempt(patches: Patches, trainer: Trainer, wrapper: Callable[..., Any]) -> None:
    """Wrap one attempt at a batch: the forward and backward passes of all its microbatches, and clipping."""
    patches.wrap(trainer, "_train_microbatches", wrapper)


def wrap_microbatch(patches: Patches, trainer: Trainer, wrapper: Callable[..., Any]) -> None:
    """Wrap the forward and backward pass of one microbatch."""
    patches.wrap(trainer, "_train_microbatch", wrapper)


class EventHandlers:
    """Calls a handler for some events. It goes by identity, because Composer compares and hashes events in Python."""

    def __init__(self, handlers: Mapping[Event, Callable[[], None]]) -> None:
        self._handlers = {id(event): handler for event, handler in handlers.items()}

    def run(self, event: Event) -> None:
        handler = self._handlers.get(id(event))
        if handler is not None:
            handler()


def suppress_event(patches: Patches, trainer: Trainer, suppressed: Event) -> None:
    """Stop the Trainer from firing an event, so that the caller can fire it later."""

    def run_event(run: Callable[..., Any], event: Event) -> Any:
        if event is suppressed:
            return None
        return run(event)

    patches.wrap(trainer.engine, "run_event", run_event)


def between_events(patches: Patches, trainer: Trainer, install: Callable[[Patches], None]) -> None:
    """Apply `install`'s patches now, remove them before each event, and apply them again after it.

    A callback may copy or evaluate the model during an event, and must not meet the patches.
    """
    installed = patches.enter_context(Patches())
    depth = 0  # Events nest, as when a callback runs an evaluation.

    def run_event(run: Callable[..., Any], event: Event) -> Any:
        nonlocal depth
        installed.close()
        depth += 1
        try:
            result = run(event)
        finally:
            depth -= 1
        if depth == 0:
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
    own_loop_ref = weakref.WeakMethod(MethodType(type(trainer)._train_loop, trainer))
    earlier_wrapper = vars(trainer).get("_train_loop")

    def train_loop() -> None:
        run: Any = earlier_wrapper or own_loop_ref()  # Calling the weak reference gives the method.
        try:
            run()
        except BaseException as error:
            failed(error)
            raise

    vars(trainer)["_train_loop"] = train_loop


def out_of_memory_handshake(state: State) -> None:
    """Make the two all-reduces in which a rank that ran out of memory waits, and raise if there is such a rank."""
    if not state.auto_microbatching:
        return
    out_of_memory = state.device.tensor_to_device(torch.zeros(1, dtype=torch.uint8))
    finished = state.device.tensor_to_device(torch.zeros(1, dtype=torch.uint8))
    dist.all_reduce(out_of_memory, reduce_operation="MAX")
    dist.all_reduce(finished, reduce_operation="MIN")
    if out_of_memory.item():
        raise RuntimeError(trainer_module.OOM_FOUND_ON_OTHER_RANK)


def forces_sync(trainer: Trainer) -> bool:
    """Return whether Composer itself, and not DDP, all-reduces the gradients of the running microbatch's batch."""
    is_forced = trainer._ddp_sync_strategy.value == "forced_sync"
    return is_forced and not trainer.state.model.require_backward_grad_sync


def composer_model(state: State) -> nn.Module:
    """Return the user's ComposerModel, without DDP's wrapper."""
    if isinstance(state.model, DistributedDataParallel):
        return state.model.module
    return state.model


def checkpointed_modules(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the modules that Composer's activation checkpointing will wrap under FSDP1."""
    for child in model.children():
        choose = getattr(child, "activation_checkpointing_fn", lambda module: False)
        for module in child.modules():
            if hasattr(module, "_activation_checkpointing"):
                is_chosen = bool(module._activation_checkpointing)
            else:
                is_chosen = choose(module)
            if is_chosen:
                yield module


def device_of(state: State) -> torch.device:
    """Return the torch device that this rank trains on."""
    return state.device.tensor_to_device(torch.zeros(())).device


def transforms_microbatches(spec: DataSpec) -> bool:
    """Return whether the user has set a transform, so that the model may get other values than the batch holds."""
    return spec.microbatch_transforms != spec._default_transforms


class BatchFeed:
    """Turns a batch into microbatches for the model, in the same way as the Trainer."""

    def __init__(self, trainer: Trainer) -> None:
        self._state = trainer.state
        assert trainer._train_data_spec is not None
        self._spec: Any = trainer._train_data_spec
        self.loader = self._spec.dataloader
        self.is_transformed = transforms_microbatches(self._spec)
        self.splits_by_row = self._spec.split_batch is default_split_batch
        """False if the user's own function splits batches, as it may to keep pairs together."""

    def split(self, batch: Any) -> Sequence[Any]:
        """Split a batch into microbatches of the current size."""
        return self._spec.split_batch(batch, self._state.device_train_microbatch_size)

    def prepare(self, microbatch: Any) -> Any:
        """Move a microbatch to the device, and apply the user's transforms."""
        on_device = self._state.device.batch_to_device(microbatch)
        return self._spec.microbatch_transforms(on_device)

    def samples_in(self, batch: Any) -> float:
        """Count a batch's samples. Under sequence parallelism, each rank that shares a row counts a fraction of it."""
        return self._spec.get_num_samples_in_batch(batch)

    def adjust_counts(self, patches: Patches, microbatches: Sequence[Any], copies: Sequence[int]) -> None:
        """Make Composer count the samples and tokens of repeated rows once, and those of filler not at all.

        `copies` says how many times each microbatch holds its rows, and is 0 for filler.
        """
        copies_by_id = dict(zip(map(id, microbatches), copies, strict=True))

        def count_once(count: Callable[..., Any], batch: Any, **kwargs: Any) -> Any:
            total = count(batch, **kwargs)
            repeats = copies_by_id.get(id(batch), 1)
            if repeats == 1:
                return total
            if repeats == 0:
                return total * 0  # This keeps its type.
            return total // repeats

        patches.wrap(self._spec, "get_num_samples_in_batch", count_once)
        patches.wrap(self._spec, "get_num_tokens_in_batch", count_once)
