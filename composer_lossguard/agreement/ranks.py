"""The few collectives that the guard uses. Every rank must make the same calls in the same order."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from composer import State
from composer.utils import dist
from torch import Tensor

from composer_lossguard.host.composer import out_of_memory_handshake

T = TypeVar("T")


class Ranks:
    def __init__(self, state: State) -> None:
        self._state = state
        self._in_batch = False
        self.rank = dist.get_global_rank()
        self.count = dist.get_world_size()
        self.host = socket.gethostname()
        self.device = state.device.tensor_to_device(torch.zeros(())).device
        self.wide = torch.float32 if self.device.type == "mps" else torch.float64

    @contextmanager
    def inside_batch(self) -> Iterator[None]:
        self._in_batch = True
        try:
            yield
        finally:
            self._in_batch = False

    def meet(self) -> None:
        """Under auto microbatching, raise as Composer expects if another rank has run out of memory."""
        if self._in_batch and self._state.auto_microbatching and self.count > 1:
            out_of_memory_handshake(self._state)

    def sum(self, values: Sequence[float | Tensor], also_read: Sequence[Tensor] = ()) -> list[float]:
        """Sum scalars over the ranks with one all-reduce and one host sync, which also reads `also_read`."""
        everything = [*values, *also_read]
        on_host = [0.0 if isinstance(value, Tensor) else value for value in everything]
        vector = torch.tensor(on_host, dtype=self.wide).to(self.device, non_blocking=True)
        for index, value in enumerate(everything):
            if isinstance(value, Tensor):
                vector[index].copy_(value.reshape(()), non_blocking=not vector.is_cpu)
        self.meet()
        dist.all_reduce(vector[: len(values)])
        return vector.tolist()

    def gather(self, value: T) -> list[T]:
        self.meet()
        return dist.all_gather_object(value)

    def broadcast(self, value: T, source: int = 0) -> T:
        self.meet()
        box = [value]
        dist.broadcast_object_list(box, src=source)
        return box[0]
