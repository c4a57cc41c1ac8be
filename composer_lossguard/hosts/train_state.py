"""What is being trained, taken out of Composer's State for the parts that need no more than that."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from composer import State
from composer.algorithms import EMA, SWA
from composer.algorithms.sam.sam import SAMOptimizer
from composer.core import get_precision_context
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import LBFGS, Optimizer

from composer_lossguard.hosts import fsdp
from composer_lossguard.hosts.composer import composer_model
from composer_lossguard.utils.patching import Patches, absent


def missing_names() -> list[str]:
    return absent((EMA, "_ensure_training_weights_active"), (EMA, "_ensure_ema_weights_active"))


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


@dataclass(frozen=True)
class TrainState:
    model: Any
    """The ComposerModel."""
    wrapper: nn.Module
    """What the Trainer calls: the model, or DDP around it."""
    optimizers: list[Optimizer]
    """Every optimizer that holds state. The one that the Trainer steps is first, and one inside SAM follows it."""
    scaler: GradScaler | None
    averaging: Averaging
    autocast: Callable[[], AbstractContextManager[Any]]

    @classmethod
    def of(cls, state: State) -> "TrainState":
        model = composer_model(state)
        fsdp.drop_gathered_weights(model)  # after an evaluation, FSDP2's root shows other parameters than its own
        inner = [optimizer.base_optimizer for optimizer in state.optimizers if isinstance(optimizer, SAMOptimizer)]

        def autocast() -> AbstractContextManager[Any]:
            return get_precision_context(state.precision, state.precision_config, fp8_autocast_enabled=False)

        return cls(model, state.model, [*state.optimizers, *inner], state.scaler, Averaging(state), autocast)

    @property
    def groups(self) -> list[dict[str, Any]]:
        """Each parameter group, once."""
        return list({id(group): group for x in self.optimizers for group in x.param_groups}.values())

    @property
    def moves_weights_between_closures(self) -> bool:
        return any(isinstance(optimizer, SAMOptimizer | LBFGS) for optimizer in self.optimizers)
