"""Forward passes between steps, which leave no trace."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from composer_lossguard.hosts import fsdp, megablocks
from composer_lossguard.hosts.ranks import Ranks
from composer_lossguard.hosts.torch import all_buffers, is_compiled
from composer_lossguard.hosts.train_state import TrainState
from composer_lossguard.step.copies import BuffersCopy
from composer_lossguard.utils.batches import copy_to_host
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.randomness import RandomState
from composer_lossguard.utils.text import say

T = TypeVar("T")


class Probe:
    """Runs the model as a step would, with the same random numbers each time, and without Composer's events."""

    def __init__(
        self,
        train_state: TrainState,
        ranks: Ranks,
        prepare: Callable[[Any], Any],
        total_of: Callable[[Any, Any], Tensor],
        defused: Callable[[Any], AbstractContextManager[None]],
    ) -> None:
        """`total_of` takes a microbatch and what `loss()` returned, and `defused` keeps bad ids from the tables."""
        self._train_state, self._ranks = train_state, ranks
        self._prepare, self._total_of, self._defused = prepare, total_of, defused
        self._has_complained = False

    @contextmanager
    def _traceless(self) -> Iterator[None]:
        model = self._train_state.model
        buffers = BuffersCopy(all_buffers(model), None)
        buffers.save()
        with Patches() as patches, RandomState() as randomness, torch.no_grad():
            patches.callback(megablocks.clear_router_logits)
            patches.callback(fsdp.drop_gathered_weights, model)
            patches.callback(buffers.restore)
            for attributes in (module.__dict__ for module in model.modules()):  # counters, such as a schedule's
                numbers = {key: x for key, x in attributes.items() if type(x) in (int, float, bool) and key[0] != "_"}
                patches.callback(attributes.update, numbers)
            if is_compiled(self._train_state.wrapper):  # compiling again, for no gradients, would take minutes
                patches.enter_context(torch.compiler.set_stance("force_eager"))
            randomness.seed(0)
            yield

    def each(self, microbatches: Sequence[Any], read: Callable[[Any, Any], T]) -> list[T] | None:
        """`read(microbatch, outputs)` for each, or None on this rank if the model failed."""

        def run(microbatch: Any) -> T:
            microbatch = self._prepare(copy_to_host(microbatch))  # the model may write to it
            with self._train_state.autocast(), self._defused(microbatch):
                return read(microbatch, self._train_state.model(microbatch))

        try:
            with self._traceless():
                return [run(microbatch) for microbatch in microbatches]
        except Exception as error:
            if not self._has_complained:
                say(f"an experiment was given up, because a forward pass without gradients failed: {error}")
            self._has_complained = True
            return None

    def loss(self, microbatches: Sequence[Any]) -> float | None:
        """The mean over all ranks' microbatches, or None if the model failed on any rank."""
        model = self._train_state.model
        totals = self.each(microbatches, lambda batch, outputs: self._total_of(batch, model.loss(outputs, batch)))
        own = torch.stack(totals).sum() if totals else 0.0
        sums = self._ranks.sum({"loss": own, "count": len(microbatches), "failed": totals is None})
        return None if sums["failed"] else sums["loss"] / sums["count"] if sums["count"] else math.nan
