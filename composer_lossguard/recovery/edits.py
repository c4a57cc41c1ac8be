"""Tells whether something other than the optimizer has written to the weights, from a few values of each."""

import torch
from torch import Tensor

from composer_lossguard.core.state_copy import Weights
from composer_lossguard.hosts import fsdp
from composer_lossguard.hosts.train_state import TrainState
from composer_lossguard.utils.tensors import local_values

_VALUES, _TENSORS = 8, 256
# Optimizers that swap other weights in for an evaluation bring back their own only to rounding.
_ROUNDING = 0.02


class EditDetector:
    """Damage that arrives between two updates is not the learning rate's. It costs a few kernels, and no sync."""

    def __init__(self, train_state: TrainState) -> None:
        self._train_state = train_state
        self._views: list[Tensor] = []
        self._owners: list[Tensor] = []
        self._addresses: list[int] = []
        self._after_update: Tensor | None = None

    def reset(self) -> None:
        """After the weights have been restored, or other ones have become trainable."""
        weights = [*Weights(self._train_state).read().values()]
        weights = [x for x in weights[:: -(-len(weights) // _TENSORS) or 1] if local_values(x).is_contiguous()]
        flat = [local_values(weight).view(-1) for weight in weights]
        self._views = [x[len(x) // 2 :][:_VALUES] for x in flat if len(x) and x.device == flat[0].device]
        self._owners = [weight for weight in weights if not fsdp.is_sharded(weight)]
        self._addresses = [*map(Tensor.data_ptr, self._owners)]
        self._after_update = self._sample()

    def _sample(self) -> Tensor | None:
        return torch.cat(self._views) if self._views else None

    def _has_new_storage(self) -> bool:
        return [*map(Tensor.data_ptr, self._owners)] != self._addresses

    def after_update(self) -> None:
        if self._has_new_storage():
            self.reset()
        self._after_update = self._sample()

    def was_edited(self) -> int | Tensor:
        before = self._after_update
        if self._has_new_storage():  # `weight.data = ...`
            self.reset()
        now, self._after_update = self._sample(), before
        if before is None or now is None or now.shape != before.shape:
            return 0
        return ((now - before).abs() > _ROUNDING * before.abs()).any()
