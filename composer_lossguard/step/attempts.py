"""Runs Composer's forward and backward passes over a plan of microbatches, and observes them."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from composer import Event, Trainer
from torch import Tensor

from composer_lossguard.errors import LossError
from composer_lossguard.hosts import composer as host
from composer_lossguard.hosts.ranks import Ranks
from composer_lossguard.hosts.torch import has_batch_norm, is_compiled, persistent_buffers
from composer_lossguard.hosts.train_state import TrainState
from composer_lossguard.step.attempt import Attempt, Findings, Step
from composer_lossguard.step.copies import BuffersCopy
from composer_lossguard.step.judge import Judge
from composer_lossguard.step.loss_repair import MicrobatchRepair
from composer_lossguard.step.microbatch_plan import MicrobatchPlan, without_rows
from composer_lossguard.step.policy import Policy
from composer_lossguard.step.skip_backward import BackwardSkipper
from composer_lossguard.step.tokens import TokenCheck
from composer_lossguard.step.trace import Tracer
from composer_lossguard.step.undo import StepUndo
from composer_lossguard.step.violations import Violations
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.randomness import RandomState


class Attempts:
    current: Attempt

    def __init__(
        self,
        trainer: Trainer,
        train_state: TrainState,
        ranks: Ranks,
        policy: Policy,
        repair: MicrobatchRepair,
        tokens: TokenCheck,
        judge: Judge,
        undo: StepUndo,
    ) -> None:
        self._trainer, self._state, self._feed = trainer, trainer.state, host.BatchFeed(trainer)
        self._train_state, self._ranks, self._policy = train_state, ranks, policy
        self._repair, self._tokens, self._judge, self._undo = repair, tokens, judge, undo
        self.needs_pairs = has_batch_norm(train_state.model)
        self._counting = Patches()
        self._is_watched = False

    def plan(self, step: Step) -> MicrobatchPlan:
        """From the untouched batch, without the rows that have been dropped."""
        batch = copy.deepcopy(step.batch)
        if not step.dropped:
            return MicrobatchPlan(self._feed.split(batch))
        count = len(step.microbatches or ()) if self._ranks.count > 1 else 1
        filler = batch if step.filler is None else step.filler
        return without_rows(batch, step.dropped, self._feed.split, count, filler, self.needs_pairs)

    def run_first(self, step: Step, losses: dict[str, Tensor]) -> Findings:
        assert step.microbatches is not None
        step.randomness = RandomState() if self._policy.may_run_again else None
        step.attempt = Attempt(self.plan(step) if step.dropped else MicrobatchPlan(step.microbatches), losses)
        return self._run(step, step.attempt)

    def run_again(self, step: Step, traces: bool) -> Findings:
        """From the same start, in place of the last attempt."""
        self._rewind(step)
        for metric in (self._state.train_metrics or {}).values():
            metric.reset()
        losses = step.attempt.logged_losses
        total = torch.zeros_like(losses[host.TOTAL_KEY])
        losses.clear()
        losses[host.TOTAL_KEY] = total
        step.attempt = Attempt(self.plan(step), losses, traces)
        return self._run(step, step.attempt)

    def run_aside(self, step: Step, plan: MicrobatchPlan, is_search: bool) -> tuple[Attempt, Findings]:
        """Traced, and only to learn something. Its gradients must not be used."""
        attempt = Attempt(plan, {host.TOTAL_KEY: torch.zeros(1, device=self._ranks.device)}, True, is_search)
        with RandomState(), Patches() as patches:
            self._rewind(step)
            patches.set(self._state, "train_metrics", None)
            return attempt, self._run(step, attempt)

    def _rewind(self, step: Step) -> None:
        self._ranks.meet()
        if step.randomness:
            step.randomness.restore()
        self._undo.undo_passes()

    def _run(self, step: Step, attempt: Attempt) -> Findings:
        self.current, plan, lookups = attempt, attempt.plan, self._tokens.lookups
        self._is_watched = lookups is not None and lookups.is_new(step.batch)
        with Patches() as during:
            during.callback(self._repair.release)
            during.enter_context(self._counting)
            # Clipping happens in this event, and must wait until the gradients have been judged.
            host.hold_back(during, self._trainer, Event.AFTER_TRAIN_BATCH)
            if plan.copies:
                self._feed.discount(self._counting, plan.microbatches, plan.copies)
            if attempt.traces:
                self._trace(attempt, during, must_match=attempt is step.attempt)
            if self._policy.spares_backward and not attempt.is_search:
                attempt.skipper = BackwardSkipper(self._train_state.wrapper, self._ranks, len(plan.microbatches))
            self._repair.begin_attempt(plan.microbatches)
            step.closure(plan.microbatches, attempt.logged_losses)
        self._repair.end_attempt(attempt.logged_losses)
        supervised = [flag for at, flag in enumerate(self._repair.supervised) if plan.copies_in(at)]
        findings = self._judge.judge(step, attempt, supervised)
        if lookups and self._is_watched and not (findings.evidence.faults or step.dropped or attempt.is_search):
            lookups.has_passed(step.batch)
        self._trainer.engine.run_event(Event.AFTER_TRAIN_BATCH)
        return findings

    def _trace(self, attempt: Attempt, patches: Patches, must_match: bool) -> None:
        if is_compiled(self._train_state.wrapper):
            # Compiled code skips new hooks, and eager code rounds differently: a retry must stay compiled.
            if must_match and self._policy.options.replay == "retry":
                return
            patches.enter_context(torch.compiler.set_stance("force_eager"))
        attempt.tracer = Tracer(self._train_state.model, patches)

    def run_microbatch(self, run: Callable[..., Any], scaled: bool, batch_size: float, is_final: bool) -> Any:
        attempt, state = self.current, self._state
        index = len(attempt.losses.totals)
        copies = attempt.plan.copies_in(index)
        self._counting.close()
        attempt.has_no_tokens = batch_size == 0
        with Patches() as during:
            if self._is_watched:
                found = attempt.lookups if copies else Violations()
                during.enter_context(self._tokens.watching(lambda: state.batch, attempt.plan.rows_of(index), found))
            if not copies:
                buffers = BuffersCopy(persistent_buffers(self._train_state.model), None)
                buffers.save()
                during.callback(buffers.restore)
                during.set(state, "train_metrics", None)
            # Composer divides by this count of samples or tokens on all ranks.
            losses = run(scaled, (batch_size or 1) * copies if copies else math.inf, is_final)
        if attempt.skipper and attempt.skipper.is_skipping:
            state.outputs = ()  # no backward pass has freed their graph
        return losses

    # Composer's events within a microbatch

    def before_forward(self) -> None:
        self._repair.before_forward()
        if self.current.tracer:
            self.current.tracer.begin_microbatch(self._state.batch)

    def before_backward(self) -> None:
        attempt, loss = self.current, self._repair.before_backward()
        attempt.losses.add(loss)
        if attempt.tracer:
            attempt.tracer.watch_loss(loss.trained.values())
        if attempt.skipper:
            self._state.loss = attempt.skipper.before_backward(loss, attempt.losses.totals[-1]).for_composer()

    def after_backward(self) -> None:
        self._repair.after_backward()
        if self.current.skipper:
            self.current.skipper.after_backward()

    def loss_failed(self, error: LossError) -> None:
        self.current.errors.append({"microbatch": len(self.current.losses.totals), "error": str(error)})
