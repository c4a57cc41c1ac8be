"""Takes back what a step changed before the optimizer could be kept from it."""

from collections.abc import Iterable

from torch import Tensor

from composer_lossguard.hosts.torch import (
    broadcasts_buffers_next,
    cancel_bucket_regrouping,
    persistent_buffers,
    set_broadcasts_buffers_next,
)
from composer_lossguard.hosts.train_state import TrainState
from composer_lossguard.step.copies import BuffersCopy, OptimizerCopy, WeightsCopy
from composer_lossguard.utils.patching import Patches


class StepUndo:
    def __init__(self, train_state: TrainState, patches: Patches) -> None:
        self._train_state = train_state
        self._buffers = BuffersCopy(persistent_buffers(train_state.model), None)
        self._broadcasts = self._is_scaled = False
        self._copies: list[WeightsCopy | OptimizerCopy] = []
        self._until_next_step = patches.enter_context(Patches())
        self.copies_weights = train_state.moves_weights_between_closures

    @property
    def saved_buffers(self) -> list[tuple[str, Tensor]]:
        return self._buffers.named

    @property
    def has_weights(self) -> bool:
        return bool(self._copies)

    def begin_step(self, is_scaled: bool) -> None:
        train_state, self._is_scaled = self._train_state, is_scaled
        self._until_next_step.close()
        self._buffers.save()
        self._broadcasts = broadcasts_buffers_next(train_state.wrapper)
        self._copies = []
        if self.copies_weights:
            self._copies = [WeightsCopy(train_state, None), OptimizerCopy(train_state.optimizers[0], None)]

    def undo_passes(self) -> None:
        """Take back what the forward and backward passes left."""
        train_state = self._train_state
        self._buffers.restore()
        set_broadcasts_buffers_next(train_state.wrapper, self._broadcasts)
        cancel_bucket_regrouping(train_state.wrapper)
        train_state.wrapper.zero_grad(set_to_none=True)
        self._rearm_scaler()

    def undo(self, parameters: Iterable[Tensor]) -> None:
        self.undo_passes()
        for saved in self._copies:
            saved.restore()
        self._train_state.optimizers[0].zero_grad(set_to_none=True)
        for parameter in parameters:  # those that no optimizer clears would stay bad for ever
            parameter.grad = None
        self.disown_step()

    def disown_step(self) -> None:
        """Keep what Composer does after a step from happening."""
        self._train_state.averaging.pause(self._until_next_step)
        if self._is_scaled:
            self._until_next_step.set(self._train_state.scaler, "update", lambda new_scale=None: None)

    def _rearm_scaler(self) -> None:
        """Make the scaler forget this step, and keep its scale and its growth counter."""
        if self._is_scaled and (scaler := self._train_state.scaler) is not None:
            scaler.update(new_scale=scaler.get_scale())

    def disown_taken_step(self) -> None:
        """After a rollback that follows the optimizer's step."""
        self._rearm_scaler()
        self.disown_step()
