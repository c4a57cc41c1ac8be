"""Forward passes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from composer_lossguard.core.rank_report import Violations
from composer_lossguard.extra_passes.runner import ExtraPasses
from composer_lossguard.libraries import megablocks
from composer_lossguard.libraries.train_state import TrainState
from composer_lossguard.tokens.check import TokenCheck
from composer_lossguard.utils.batches import copy_to_host
from composer_lossguard.utils.randomness import RandomState

T = TypeVar("T")


class Probe:
    """Forward passes without gradients or events, and with the same random numbers each time.

    Every rank must pass the same number of microbatches. A result is None on every rank if one of them failed.
    """

    def __init__(
        self,
        train_state: TrainState,
        extra_passes: ExtraPasses,
        prepare: Callable[[Any], Any],
        compute_total: Callable[[Any], Tensor],
        tokens: TokenCheck,
    ) -> None:
        """`prepare` moves a microbatch to the device, and `compute_total` runs the model and its loss on it."""
        self._train_state = train_state
        self._extra_passes = extra_passes
        self._prepare = prepare
        self._compute_total = compute_total
        self._tokens = tokens

    def read(self, purpose: str, microbatches: Sequence[Any], read: Callable[[Any, Any], T]) -> list[T] | None:
        """Run the model on each microbatch, and return `read(microbatch, outputs)` for each."""
        model = self._train_state.model
        return self._run(purpose, microbatches, lambda microbatch: read(microbatch, model(microbatch)))

    def losses(self, purpose: str, microbatches: Sequence[Any], in_eval_mode: bool = False) -> list[float] | None:
        """Return this rank's loss on each microbatch."""
        totals = self._run(purpose, microbatches, self._compute_total, in_eval_mode)
        return torch.stack(totals).tolist() if totals else None

    def _run(
        self, purpose: str, microbatches: Sequence[Any], compute: Callable[[Any], T], in_eval_mode: bool = False
    ) -> list[T] | None:
        def run_one(microbatch: Any) -> T:
            RandomState().seed(0)
            microbatch = self._prepare(copy_to_host(microbatch))  # the model may write to it
            megablocks.clear_routing_counts()
            without_bad_ids = self._tokens.watching(lambda: microbatch, [], Violations())
            with torch.no_grad(), self._train_state.autocast(), without_bad_ids:
                return compute(microbatch)

        def run_all() -> list[T]:
            if in_eval_mode:
                self._train_state.model.eval()
            return [run_one(microbatch) for microbatch in microbatches]

        return self._extra_passes.run(purpose, run_all)
