"""The few collectives that the guard uses. Every rank must make the same calls in the same order."""

import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from composer import State
from composer.utils import dist
from torch import Tensor

from composer_lossguard.libraries.composer import device_of, out_of_memory_handshake

T = TypeVar("T")

_POLL_SECONDS = 0.2


class Ranks:
    """This rank, and its way to the others."""

    def __init__(self, device: torch.device, handshake: Callable[[], None] = lambda: None) -> None:
        """`handshake` raises as Composer expects if another rank has run out of memory."""
        self._handshake = handshake
        self._in_batch = False
        self.rank = dist.get_global_rank()
        self.count = dist.get_world_size()
        self.nodes = self.count // dist.get_local_world_size()
        self.hostname = socket.gethostname()
        self.device = device
        self.sum_dtype = torch.float32 if device.type == "mps" else torch.float64

    @contextmanager
    def inside_batch(self) -> Iterator[None]:
        self._in_batch = True
        try:
            yield
        finally:
            self._in_batch = False

    def join_oom_handshake(self) -> None:
        if self._in_batch and self.count > 1:
            self._handshake()

    def sum(self, values: Mapping[str, float | Tensor], **also_read: float | Tensor) -> dict[str, float]:
        """Sum scalars over the ranks with one all-reduce and one host sync, which also reads `also_read`."""
        everything = {**values, **also_read}
        on_host = [0.0 if isinstance(value, Tensor) else value for value in everything.values()]
        vector = torch.tensor(on_host, dtype=self.sum_dtype).to(self.device, non_blocking=True)
        for index, value in enumerate(everything.values()):
            if isinstance(value, Tensor):
                vector[index] = value
        self.sum_in_place(vector[: len(values)])
        return dict(zip(everything, vector.tolist(), strict=True))

    def sum_in_place(self, values: Tensor) -> Tensor:
        self.join_oom_handshake()
        dist.all_reduce(values)
        # If gloo's thread held the last reference, freeing it while Python exits would abort a finished run.
        self._last_summed = values
        return values

    def highest(self, values: Tensor) -> list[Any]:
        """Of each value over the ranks. It joins no handshake, so a rank that has just failed can call it."""
        dist.all_reduce(values, reduce_operation="MAX")
        return values.tolist()

    def wait_until(self, is_done: Callable[[], bool], seconds: float) -> bool:
        """Wait for every rank, in short collectives that cannot time out. False if the time runs out first."""
        deadline = time.monotonic() + seconds
        while (sums := self.sum({"busy": not is_done(), "late": time.monotonic() > deadline}))["busy"]:
            if sums["late"]:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def total(self, value: float | Tensor) -> float:
        return self.sum({"value": value})["value"]

    def gather(self, value: T) -> list[T]:
        self.join_oom_handshake()
        return dist.all_gather_object(value)

    def broadcast(self, value: T, source: int = 0) -> T:
        self.join_oom_handshake()
        box = [value]
        dist.broadcast_object_list(box, src=source)
        return box[0]


def all_equal(total: float, total_of_squares: float, count: int) -> bool:
    """Whether `count` whole numbers with these sums are all the same: their variance is exactly zero."""
    return int(total) ** 2 == count * int(total_of_squares)


def ranks_of(state: State) -> Ranks:
    return Ranks(device_of(state), partial(out_of_memory_handshake, state))
