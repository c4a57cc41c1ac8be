"""The one way in which the guard runs the model outside a step's own pass.

Probes, replays and the search for a bad row all come through `ExtraPasses.run`. They leave the model as they found
it, and an error on any rank costs their result and nothing else.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from composer_lossguard.hosts import fsdp, megablocks
from composer_lossguard.hosts.ranks import Ranks
from composer_lossguard.hosts.torch import OperatorHooks, forget_forward
from composer_lossguard.hosts.train_state import TrainState
from composer_lossguard.reporting.console import Notices
from composer_lossguard.step.module_state import ModuleState
from composer_lossguard.step.rank_report import Violations
from composer_lossguard.step.tokens import TokenCheck
from composer_lossguard.utils.batches import copy_to_host
from composer_lossguard.utils.randomness import RandomState

T = TypeVar("T")


class _AnotherRankFailed(Exception):
    """Takes a rank out of its pass, just before a collective that another rank would never join."""


class Lockstep:
    """Runs work that holds collectives, such as FSDP's or those in a user's loss, so that one rank may fail in it.

    Before each collective, and at the end, the ranks agree that all of them are about to do the same. A rank that
    has failed says so in the same all-reduce, wherever the others are, and they all stop there.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._message = torch.zeros(3, dtype=torch.int64, device=ranks.device)  # a full GPU could not allocate it
        self._has_stopped = False
        self.errors: list[str] = []
        """Why the latest work failed, the same on every rank."""

    def run(self, work: Callable[[], T], before_write: Callable[[Tensor], None] = lambda _: None) -> T | None:
        """The work's result, or None on every rank if it failed on any."""
        self._ranks.meet()
        self._has_stopped, result, error = False, None, None
        try:
            with OperatorHooks(self._before_collective, before_write).applied():
                result = work()
        except Exception as caught:  # its traceback holds the activations, and is let go of here
            error = None if self._has_stopped else f"{type(caught).__name__} on rank {self._ranks.rank}: {caught}"
        if not self._has_stopped:
            self._agree_on("the end", has_failed=error is not None)
        self.errors = []
        if self._has_stopped:
            self.errors = [*filter(None, self._ranks.gather(error))] or ["the ranks made different collectives"]
        return None if self._has_stopped else result

    def _before_collective(self, name: str) -> None:
        if not self._has_stopped:
            self._agree_on(name, has_failed=False)
        if self._has_stopped:
            raise _AnotherRankFailed

    def _agree_on(self, next_operation: str, has_failed: bool) -> None:
        code = zlib.crc32(next_operation.encode())
        self._message.copy_(torch.tensor([has_failed, code, -code]), non_blocking=True)
        any_failed, highest, minus_lowest = self._ranks.highest(self._message)
        self._has_stopped = bool(any_failed) or highest != -minus_lowest


class ExtraPasses:
    """Runs the model without a mark on its parameters, buffers, caches or random streams."""

    def __init__(self, train_state: TrainState, ranks: Ranks, notices: Notices) -> None:
        self._train_state, self._notices = train_state, notices
        self._lockstep = Lockstep(ranks)

    def run(
        self, purpose: str, work: Callable[[], T], has_backward: bool = False, replaces_attempt: bool = False
    ) -> T | None:
        """The result of `work`, or None on every rank if it failed on any.

        With `replaces_attempt` the step goes on from this pass. So it keeps what a skip would take back, which is
        the modules with persistent buffers, and it keeps its place in the random streams.
        """
        train_state, model = self._train_state, self._train_state.model
        fsdp.drop_gathered_weights(model)
        train_state.notice_changes()
        modules = [x for x in train_state.modules if not (replaces_attempt and x in train_state.buffer_owners)]
        before, randomness = ModuleState(modules), RandomState()

        def run_and_keep_buffers() -> T:
            for module in modules:
                if module in train_state.buffer_owners:  # BatchNorm's kernel does not declare its writes
                    for buffer in module.buffers(recurse=False):
                        before.before_write(buffer)
            return work()

        result = self._lockstep.run(run_and_keep_buffers, before.before_write)
        if errors := self._lockstep.errors:
            fsdp.forget_failed_pass(model)
            if has_backward:
                forget_forward(train_state.wrapper)
            self._notices.say_agreed(purpose, f"could not {purpose} ({errors[0]}). Training goes on without it")
        fsdp.drop_gathered_weights(model)
        megablocks.clear_router_logits()
        before.restore()
        if errors or not replaces_attempt:
            randomness.restore()
        return result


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
