"""Runs Composer's forward and backward passes over a step's microbatches, and has them judged."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from composer import Event, Trainer
from torch import Tensor

from composer_lossguard.core.loss_repair import MicrobatchRepair
from composer_lossguard.core.loss_terms import Loss
from composer_lossguard.core.rank_report import Violations
from composer_lossguard.core.records import Attempt, Findings, MicrobatchPlan, Step, without_rows
from composer_lossguard.core.state_copy import Buffers, DeviceStorage, StateCopy
from composer_lossguard.core.verdict import Judge
from composer_lossguard.errors import LossError
from composer_lossguard.libraries import composer as composer_library
from composer_lossguard.libraries import fsdp
from composer_lossguard.libraries.ranks import Ranks, all_equal
from composer_lossguard.libraries.torch import forget_forward, has_batch_norm
from composer_lossguard.libraries.train_state import TrainState
from composer_lossguard.tokens.check import TokenCheck
from composer_lossguard.utils.patching import Patches


class Passes:
    """One attempt at a step is a forward and a backward pass over each of its microbatches."""

    current: Attempt

    def __init__(
        self,
        trainer: Trainer,
        train_state: TrainState,
        ranks: Ranks,
        repair: MicrobatchRepair,
        tokens: TokenCheck,
        judge: Judge,
        skips_backward: bool,
    ) -> None:
        self._trainer, self._state, self._feed = trainer, trainer.state, composer_library.BatchFeed(trainer)
        self._train_state, self._ranks, self._skips_backward = train_state, ranks, skips_backward
        self._repair, self._tokens, self._judge = repair, tokens, judge
        self.needs_pairs = has_batch_norm(train_state.model)
        self._counting = Patches()
        self._is_watched = self._may_skip_backward = False

    def plan(self, step: Step) -> MicrobatchPlan:
        """From the untouched batch, without the rows that have been dropped."""
        batch = copy.deepcopy(step.batch)
        if not step.dropped:
            return MicrobatchPlan(self._feed.split(batch))
        count = len(step.microbatches or ()) if self._ranks.count > 1 else 1
        filler = batch if step.filler is None else step.filler
        return without_rows(batch, step.dropped, self._feed.split, count, filler, self.needs_pairs)

    def run(self, step: Step, attempt: Attempt) -> Findings:
        self.current, plan, lookups = attempt, attempt.plan, self._tokens.lookups
        self._is_watched = lookups is not None and lookups.is_new(step.batch)
        self._may_skip_backward = self._skips_backward and not attempt.is_search
        with Patches() as during:
            during.callback(self._repair.release)
            during.enter_context(self._counting)
            # Clipping happens in this event, and must wait until the gradients have been judged.
            composer_library.hold_back(during, self._trainer, Event.AFTER_TRAIN_BATCH)
            if plan.copies:
                self._feed.discount(self._counting, plan.microbatches, plan.copies)
            if attempt.tracer:
                during.callback(attempt.tracer.release)
                composer_library.between_events(during, self._trainer, attempt.tracer.install)
            self._repair.begin_attempt(plan.microbatches)
            step.closure(plan.microbatches, attempt.logged_losses)
        self._repair.end_attempt(attempt.logged_losses)
        self._train_state.notice_changes()  # the passes, or a callback among them, may have added a weight
        supervised = [flag for at, flag in enumerate(self._repair.supervised) if plan.copies_in(at)]
        findings = self._judge.judge(step, attempt, supervised)
        if lookups and self._is_watched and not (findings.evidence.faults or step.dropped or attempt.is_search):
            lookups.has_passed(step.batch)
        self._trainer.engine.run_event(Event.AFTER_TRAIN_BATCH)
        return findings

    def new_losses(self) -> dict[str, Tensor]:
        return {composer_library.TOTAL_KEY: torch.zeros(1, device=self._ranks.device)}

    def run_microbatch(self, run: Callable[..., Any], scaled: bool, batch_size: float, is_final: bool) -> Any:
        attempt, state = self.current, self._state
        index = len(attempt.losses.totals)
        copies = attempt.plan.copies_in(index)
        self._counting.close()
        attempt.has_no_tokens = batch_size == 0
        with Patches() as during:
            if self._is_watched:
                found, rows = attempt.lookups if copies else Violations(), attempt.plan.rows_of(index)
                composer_library.between_events(
                    during,
                    self._trainer,
                    lambda patches: patches.enter_context(self._tokens.watching(lambda: state.batch, rows, found)),
                )
            if not copies:  # filler must teach BatchNorm and the metrics nothing
                buffers = StateCopy(self._train_state, DeviceStorage())
                buffers.capture([Buffers(self._train_state)])
                during.callback(buffers.restore)
                during.set(state, "train_metrics", None)
            # Composer divides by this count of samples or tokens on all ranks.
            losses = run(scaled, (batch_size or 1) * copies if copies else math.inf, is_final)
        if attempt.is_backward_skipped:
            state.outputs = ()  # no backward pass has freed their graph
        return losses

    # Composer's events within a microbatch

    def before_forward(self) -> None:
        self._repair.before_forward()
        if self.current.tracer:
            self.current.tracer.begin_microbatch(self._state.batch)

    def before_backward(self) -> Loss:
        """Repair the loss for the last time, note it for the verdict, and return it."""
        attempt = self.current
        loss = self._repair.before_backward()
        attempt.losses.add(loss)
        if attempt.tracer:
            attempt.tracer.watch_loss(loss.trained.values())
        if self._may_skip_backward and not attempt.is_backward_skipped:
            self._agree_on_backward(attempt)
        if attempt.is_backward_skipped:  # the same values, with a backward pass that ends at once
            cut = {name: term.detach().requires_grad_().clone() for name, term in loss.terms.items()}
            self._state.loss = Loss(cut, loss.form).for_composer()
        return loss

    def _agree_on_backward(self, attempt: Attempt) -> None:
        """`skip_backward` spares all ranks the backward passes of a step that is already lost."""
        count = len(attempt.plan.microbatches)
        sums = self._ranks.sum({"bad": ~attempt.losses.totals[-1].isfinite(), "count": count, "squares": count**2})
        # Every rank has a first microbatch. Past that, a collective is safe only if all have equally many.
        self._may_skip_backward = all_equal(sums["count"], sums["squares"], self._ranks.count)
        attempt.is_backward_skipped = self._may_skip_backward and sums["bad"] > 0

    def after_backward(self) -> None:
        self._repair.after_backward()
        if self.current.is_backward_skipped:
            forget_forward(self._train_state.wrapper)
            fsdp.forget_forward(self._train_state.wrapper)

    def loss_failed(self, error: LossError) -> None:
        self.current.errors.append({"microbatch": len(self.current.losses.totals), "error": str(error)})
