"""Composer's private names.

The guard wraps three methods of the Trainer instance, because only there can it leave a step, run it
again, and reach the loss dict in the same way with and without fp16.
"""

import inspect
from collections.abc import Callable
from typing import Any

import composer
import torch
from composer import State, Trainer
from composer.algorithms import EMA, SWA
from composer.algorithms.sam.sam import SAMOptimizer
from composer.callbacks import CheckpointSaver
from composer.trainer import trainer as trainer_module
from composer.utils import dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS, Optimizer

from composer_lossguard.base.patching import Patches, absent
from composer_lossguard.errors import SetupError

TOTAL_KEY = "loss/train/total"

_TRAINER_METHODS = {
    "_train_batch": ["use_grad_scaling"],
    "_train_microbatches": ["microbatches", "total_loss_dict", "ddp_sync"],
    "_train_microbatch": ["use_grad_scaling", "current_batch_size", "is_final_microbatch"],
}


def missing_names() -> list[str]:
    """What this module relies on and the installed Composer lacks."""
    missing = [
        f"Trainer.{name}({', '.join(parameters)})"
        for name, parameters in _TRAINER_METHODS.items()
        if not hasattr(Trainer, name) or list(inspect.signature(getattr(Trainer, name)).parameters)[1:] != parameters
    ]
    return missing + absent(
        (trainer_module, "OOM_FOUND_ON_OTHER_RANK"),
        (CheckpointSaver, "_save_checkpoint"),
        (EMA, "_ensure_training_weights_active"),
        (EMA, "_ensure_ema_weights_active"),
    )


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


def wrap_save(patches: Patches, saver: object, wrapper: Callable[..., Any]) -> None:
    """Around the writing and rotating of a checkpoint. llm-foundry's savers use the same name."""
    if not hasattr(saver, "_save_checkpoint"):
        raise SetupError(f"this version of {type(saver).__name__} has no _save_checkpoint, so it cannot be guarded")
    patches.wrap(saver, "_save_checkpoint", wrapper)


def out_of_memory_handshake(state: State) -> None:
    """Join Composer's auto microbatching handshake, where a rank that ran out of memory is waiting."""
    out_of_memory, finished = (state.device.tensor_to_device(torch.zeros(1, dtype=torch.uint8)) for _ in range(2))
    dist.all_reduce(out_of_memory, reduce_operation="MAX")
    dist.all_reduce(finished, reduce_operation="MIN")
    if out_of_memory.item():
        raise RuntimeError(trainer_module.OOM_FOUND_ON_OTHER_RANK)


def composer_model(state: State) -> nn.Module:
    return state.model.module if isinstance(state.model, DistributedDataParallel) else state.model


def optimizers(state: State) -> list[Optimizer]:
    """Every optimizer that holds state, including the one inside SAM."""
    inner = [optimizer.base_optimizer for optimizer in state.optimizers if isinstance(optimizer, SAMOptimizer)]
    return [*state.optimizers, *inner]


def moves_weights_between_closures(state: State) -> bool:
    return any(isinstance(optimizer, SAMOptimizer | LBFGS) for optimizer in state.optimizers)


def averaged_tensors(state: State) -> dict[str, dict[str, torch.Tensor]]:
    """EMA's live tables of weights and buffers."""
    tables: dict[str, Any] = {}
    for ema in state.algorithms:
        if isinstance(ema, EMA) and ema.ema_model is not None:
            tables["weights"] = ema.ema_model.named_parameters_dict
            tables["buffers"] = ema.ema_model.named_buffers_dict
    return tables


def use_training_weights(patches: Patches, state: State) -> None:
    """EMA swaps its weights into the model for a checkpoint. Swap them out until `patches` closes."""
    for ema in state.algorithms:
        if isinstance(ema, EMA) and ema.ema_weights_active:
            ema._ensure_training_weights_active(state)
            patches.callback(ema._ensure_ema_weights_active, state)


def pause_weight_averaging(patches: Patches, state: State) -> None:
    """Keep EMA and SWA from counting the weights of a step that was not taken."""
    for algorithm in state.algorithms:
        if isinstance(algorithm, EMA):
            patches.wrap(algorithm, "match", lambda match, event, at: event.value != "batch_end" and match(event, at))
        elif (
            isinstance(algorithm, SWA)
            and algorithm.swa_model is not None
            and algorithm.update_interval.unit.value == "ba"
        ):
            patches.set(algorithm.swa_model, "update_parameters", lambda model: None)
