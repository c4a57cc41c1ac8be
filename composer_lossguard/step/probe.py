"""A probe: forward passes without gradients, with the same random numbers each time, and without Composer's events."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from composer_lossguard.hosts import megablocks
from composer_lossguard.hosts.train_state import TrainState
from composer_lossguard.step.extra_pass import ExtraPasses
from composer_lossguard.step.rank_report import Violations
from composer_lossguard.step.tokens import TokenCheck
from composer_lossguard.utils.batches import copy_to_host
from composer_lossguard.utils.randomness import RandomState

T = TypeVar("T")


class Probe:
    """Every rank must pass the same number of microbatches. A result is None on every rank if one of them failed."""

    def __init__(
        self,
        train_state: TrainState,
        extra_passes: ExtraPasses,
        prepare: Callable[[Any], Any],
        total_of: Callable[[Any, Any], Tensor],
        tokens: TokenCheck,
    ) -> None:
        """`total_of` takes a microbatch and what `loss()` returned."""
        self._train_state, self._extra_passes = train_state, extra_passes
        self._prepare, self._total_of, self._tokens = prepare, total_of, tokens

    def read(
        self, purpose: str, microbatches: Sequence[Any], read: Callable[[Any, Any], T], in_eval_mode: bool = False
    ) -> list[T] | None:
        """`read(microbatch, outputs)` for each."""
        model = self._train_state.model

        def run(microbatch: Any) -> T:
            RandomState().seed(0)
            microbatch = self._prepare(copy_to_host(microbatch))  # the model may write to it
            megablocks.clear_routing_counts()
            without_bad_ids = self._tokens.watching(lambda: microbatch, [], Violations())
            with torch.no_grad(), self._train_state.autocast(), without_bad_ids:
                return read(microbatch, model(microbatch))

        def run_all() -> list[T]:
            if in_eval_mode:
                model.eval()
            return [run(microbatch) for microbatch in microbatches]

        return self._extra_passes.run(purpose, run_all)

    def losses(self, purpose: str, microbatches: Sequence[Any], in_eval_mode: bool = False) -> list[float] | None:
        """This rank's loss on each."""

        def loss(microbatch: Any, outputs: Any) -> Tensor:
            return self._total_of(microbatch, self._train_state.model.loss(outputs, microbatch))

        totals = self.read(purpose, microbatches, loss, in_eval_mode)
        return torch.stack(totals).tolist() if totals else None
