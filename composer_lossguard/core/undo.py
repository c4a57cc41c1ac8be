"""Takes back what a step changed before the optimizer could be kept from it."""

from torch import Tensor

from composer_lossguard.core.module_state import ModuleState
from composer_lossguard.core.state_copy import Buffers, DeviceStorage, OptimizerState, Part, StateCopy, Weights
from composer_lossguard.libraries.torch import (
    broadcasts_buffers_next,
    cancel_bucket_regrouping,
    set_broadcasts_buffers_next,
)
from composer_lossguard.libraries.train_state import TrainState
from composer_lossguard.utils.patching import Patches


class StepUndo:
    """Holds what the passes of a step can change, from the start of that step."""

    def __init__(self, train_state: TrainState, patches: Patches) -> None:
        self._train_state = train_state
        self._buffers = Buffers(train_state)
        self._moved_by_optimizer: list[Part] = [Weights(train_state), OptimizerState(train_state.optimizers[0])]
        self._copy, self._attributes = StateCopy(train_state, DeviceStorage()), ModuleState([])
        self._broadcasts = self._is_scaled = False
        self._until_next_step = patches.enter_context(Patches())
        self.copies_weights = train_state.moves_weights_between_closures

    @property
    def saved_buffers(self) -> dict[str, Tensor]:
        return {name: saved.values for name, saved in self._copy.saved.get(self._buffers, {}).items()}

    @property
    def has_weights(self) -> bool:
        return len(self._copy.saved) > 1

    def begin_step(self, is_scaled: bool) -> None:
        train_state, self._is_scaled = self._train_state, is_scaled
        self._until_next_step.close()
        train_state.notice_changes()
        self._broadcasts = broadcasts_buffers_next(train_state.wrapper)
        if train_state.buffer_owners or self.copies_weights or self._copy.saved:
            self._copy.capture([self._buffers, *(self._moved_by_optimizer if self.copies_weights else ())])
            # A buffer may be a cache whose length is in an attribute, so its module goes back as a whole.
            self._attributes = ModuleState(x for x in train_state.buffer_owners if not _is_from_torch(x))

    def undo_passes(self) -> None:
        """Take back what the forward and backward passes left."""
        wrapper = self._train_state.wrapper
        if self._copy.saved:
            self._attributes.restore()
            self._copy.restore([self._buffers])
        set_broadcasts_buffers_next(wrapper, self._broadcasts)
        cancel_bucket_regrouping(wrapper)
        wrapper.zero_grad(set_to_none=True)
        self._reset_scaler_step()

    def undo_step(self) -> None:
        self.undo_passes()
        self._copy.restore()
        self._train_state.optimizers[0].zero_grad(set_to_none=True)
        for parameter in self._train_state.parameters():  # those that no optimizer clears would stay bad for ever
            parameter.grad = None
        self.pause_averaging_and_scaler()

    def pause_averaging_and_scaler(self) -> None:
        """Keep what Composer does after a step from happening."""
        self._train_state.averaging.pause(self._until_next_step)
        self._reset_scaler_step()
        if self._is_scaled:
            self._until_next_step.set(self._train_state.scaler, "update", lambda new_scale=None: None)

    def _reset_scaler_step(self) -> None:
        """Make the scaler forget this step, and keep its scale and its growth counter."""
        if self._is_scaled and (scaler := self._train_state.scaler) is not None:
            type(scaler).update(scaler, new_scale=scaler.get_scale())  # the instance's own may be paused


def _is_from_torch(module: object) -> bool:
    """A forward pass changes no attribute of torch's own layers, and a ResNet has a hundred of them."""
    return type(module).__module__.startswith("torch.")
