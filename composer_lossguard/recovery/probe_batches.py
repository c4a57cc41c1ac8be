"""The microbatches that probes compare weights on."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from composer_lossguard.monitors.signs import thinned

_MOST_BYTES, _BYTES_A_STEP = 1 << 28, 1 << 20
_FEWEST, _MOST = 8, 32


@dataclass(frozen=True, eq=False)
class TrainedBatch:
    """The first microbatch of a step, on the host, and its loss in that step."""

    step: int
    microbatch: Any
    loss: Tensor


class ProbeBatches:
    """Many recent ones and ever fewer old ones. Every rank keeps those of the same steps."""

    def __init__(self) -> None:
        self._batches: list[TrainedBatch] = []
        self._capacity, self._stride = _MOST, 1

    def fit_to(self, microbatch_bytes: float) -> None:
        """Images are kept less often, and fewer of them."""
        self._capacity = int(max(_FEWEST, min(_MOST, _MOST_BYTES // max(microbatch_bytes, 1))))
        self._stride = int(min(_MOST, max(1, microbatch_bytes // _BYTES_A_STEP)))

    def is_due(self, step: int) -> bool:
        return step % self._stride == 0

    def add(self, batch: TrainedBatch, pinned_steps: Container[int]) -> None:
        self._batches.append(batch)
        if len(self._batches) > self._capacity + _FEWEST:  # several at once, since thinning takes a while
            kept = thinned(self._batches, lambda x: x.step, self._capacity)
            self._batches = [x for x in self._batches if x in kept or x.step in pinned_steps]

    def between(self, first_step: float, last_step: float) -> list[TrainedBatch]:
        return [batch for batch in self._batches if first_step <= batch.step <= last_step]

    def forget_after(self, step: int) -> None:
        self._batches = self.between(-1, step)
