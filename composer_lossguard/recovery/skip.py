"""Takes back what a step changed before the optimizer could be kept from it."""

from collections.abc import Iterable

from composer import State
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from composer_lossguard.base.patching import Patches
from composer_lossguard.host.composer import composer_model, moves_weights_between_closures, pause_weight_averaging
from composer_lossguard.host.torch import broadcasts_buffers_next, cancel_bucket_regrouping, set_broadcasts_buffers_next
from composer_lossguard.recovery.copies import BuffersCopy, OptimizerCopy, WeightsCopy


def rearm_scaler(scaler: GradScaler) -> None:
    """Make the scaler forget this step, and keep its scale and its growth counter."""
    scaler.update(new_scale=scaler.get_scale())


class StepUndo:
    def __init__(self, state: State, patches: Patches) -> None:
        self._state = state
        self._model = composer_model(state)
        self._buffers = BuffersCopy(self._model, None)
        self._broadcasts = False
        self._copies: list[WeightsCopy | OptimizerCopy] = []
        self._until_next_step = patches.enter_context(Patches())
        self.copies_weights = moves_weights_between_closures(state)

    @property
    def saved_buffers(self) -> list[tuple[str, Tensor]]:
        return self._buffers.named

    @property
    def has_weights(self) -> bool:
        return bool(self._copies)

    def begin_step(self) -> None:
        self._until_next_step.close()
        self._buffers.save()
        self._broadcasts = broadcasts_buffers_next(self._state.model)
        self._copies = []
        if self.copies_weights:
            optimizers = self._state.optimizers
            self._copies = [WeightsCopy(self._model, optimizers, None), *(OptimizerCopy(x, None) for x in optimizers)]

    def undo_passes(self) -> None:
        """Take back what the forward and backward passes left, apart from gradients."""
        self._buffers.restore()
        set_broadcasts_buffers_next(self._state.model, self._broadcasts)
        cancel_bucket_regrouping(self._state.model)

    def undo(self, parameters: Iterable[Tensor], scaled: bool) -> None:
        self.undo_passes()
        for saved in self._copies:
            saved.restore()
        for optimizer in self._state.optimizers:
            optimizer.zero_grad(set_to_none=True)
        for parameter in parameters:  # those that no optimizer clears would stay bad for ever
            parameter.grad = None
        pause_weight_averaging(self._until_next_step, self._state)
        if scaled and (scaler := self._state.scaler) is not None:
            rearm_scaler(scaler)
            self._until_next_step.set(scaler, "update", lambda: None)
