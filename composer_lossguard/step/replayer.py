"""Runs a step again from its start: to see where a NaN begins, whether it passes, or what the step is without a row."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from composer_lossguard.libraries.composer import TOTAL_KEY, between_events
from composer_lossguard.loss.terms import Loss
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Detail
from composer_lossguard.step.extra_passes import ExtraPasses
from composer_lossguard.step.feature import Feature, Run
from composer_lossguard.step.origins import with_gradient_origin, with_loss_origin
from composer_lossguard.step.passes import Passes
from composer_lossguard.step.records import Attempt, Microbatch, Step, StepStart, number_rows
from composer_lossguard.step.trace import Tracer
from composer_lossguard.step.undo import StepUndo
from composer_lossguard.step.verdict import Verdict
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.randomness import RandomState
from composer_lossguard.utils.rows import deep_copy


@dataclass
class TracedAttempt(Attempt):
    """An attempt in which every module and autograd node is watched for the first non-finite value."""

    tracer: Tracer = field(kw_only=True)


class TracedResult(NamedTuple):
    attempt: TracedAttempt
    verdict: Verdict


class Replayer(Feature):
    """Runs a step's passes again, which discards the gradients of the attempt before.

    A replay returns None on every rank if its passes failed on one.
    """

    def __init__(
        self, run: Run, passes: Passes, undo: StepUndo, name_row: Callable[[Step, Microbatch, int], Detail]
    ) -> None:
        """`name_row` returns what is known of the sample in one row of a microbatch."""
        self._run = run
        self._passes = passes
        self._undo = undo
        self._name_row = name_row
        self._extra_passes = ExtraPasses(run.train_state, run.ranks, run.notices, run.options.show_text)

    def keep_start(self, step: Step) -> None:
        """Have the data, which a model may write to, and the random state copied, so that a replay is exact."""
        start = step.start
        if self._run.feed.splits_by_row and not start.is_kept:
            step.batch = deep_copy(step.batch)
        start.is_kept = True

    def _keep_attempt(self, start: StepStart, attempt: Attempt) -> None:
        """Copy what an attempt begins from. The user's `split_batch` may not give the same microbatches twice."""
        start.randomness = RandomState()
        if not self._run.feed.splits_by_row:
            start.parts = deep_copy(_parts_of(attempt))

    def fresh_microbatches(self, step: Step) -> list[Microbatch]:
        """Return new microbatches from the step's batch, without any rows that have been dropped."""
        feed = self._run.feed
        if feed.splits_by_row:
            parts = feed.split(deep_copy(step.batch))
        else:
            parts = deep_copy(step.start.parts or _parts_of(step.attempt))
        return step.choose_microbatches(number_rows(parts))

    # Replays that the step can be taken from

    def run_instead(self, step: Step, is_traced: bool) -> Verdict | None:
        """Run the step again in place of its last attempt."""
        attempt = self._replacing_attempt(step, is_traced)
        verdict = self._run_safely("run the step again", step, attempt, replaces_attempt=True)
        if verdict is not None:
            self._adopt(step, attempt)
        return verdict

    def run_compiled(self, step: Step) -> Verdict:
        """Run the step again with the compiled model, in place of its last attempt.

        Call it once an eager replay has been clean. That replay is not used, because eager code rounds differently.
        """
        self._run.ranks.join_oom_handshake()
        self._undo.undo_passes()
        attempt = self._replacing_attempt(step, is_traced=False)
        verdict = self._run_from_start(step, attempt)
        self._adopt(step, attempt)
        return verdict

    def _replacing_attempt(self, step: Step, is_traced: bool) -> Attempt:
        """Return a new attempt, and make the training metrics forget the last one."""
        for metric in (self._run.state.train_metrics or {}).values():
            metric.reset()
        microbatches = self.fresh_microbatches(step)
        if is_traced:
            return TracedAttempt(microbatches, self._new_losses(), tracer=Tracer(self._run.train_state.model))
        return Attempt(microbatches, self._new_losses())

    def _adopt(self, step: Step, attempt: Attempt) -> None:
        """Make this the attempt that counts. Composer holds the first one's dict of losses, so that is refilled."""
        losses = step.attempt.logged_losses
        losses.clear()
        losses.update(attempt.logged_losses)
        attempt.logged_losses = losses
        step.attempt = attempt

    # Replays that only serve to learn something

    def run_aside(
        self, purpose: str, step: Step, microbatches: list[Microbatch], is_search: bool = False
    ) -> TracedResult | None:
        """Run and trace these microbatches, and undo that afterwards."""
        tracer = Tracer(self._run.train_state.model)
        attempt = TracedAttempt(microbatches, self._new_losses(), is_search=is_search, tracer=tracer)
        with Patches() as patches:
            patches.set(self._run.state, "train_metrics", None)
            verdict = self._run_safely(purpose, step, attempt, replaces_attempt=False)
        if verdict is None:
            return None
        return TracedResult(attempt, verdict)

    def find_origin(self, step: Step, verdict: Verdict) -> Verdict:
        """Return the verdict of a failed step with the module where its fault begins, if a replay shows that."""
        replay = self.run_aside("find where the fault begins", step, self.fresh_microbatches(step))
        if replay is None:
            return verdict
        has_same_faults = all(cause in replay.verdict.faults for cause in verdict.faults)
        if not has_same_faults:
            return verdict
        for cause in verdict.faults:
            verdict = verdict.with_fault(replay.verdict.faults[cause])
        return verdict

    # Running

    def _new_losses(self) -> dict[str, Tensor]:
        return {TOTAL_KEY: torch.zeros(1, device=self._run.ranks.device)}

    def _run_from_start(self, step: Step, attempt: Attempt) -> Verdict:
        randomness = step.start.randomness
        if randomness is not None:
            randomness.restore()
        return self._passes.run(step, attempt)

    def _run_safely(self, purpose: str, step: Step, attempt: Attempt, replaces_attempt: bool) -> Verdict | None:
        """Run the attempt so that an error on any rank costs its result and nothing else."""
        state = self._run.state
        batch = state.batch
        self._run.ranks.join_oom_handshake()
        self._undo.undo_passes()
        verdict = self._extra_passes.run(
            purpose, lambda: self._run_from_start(step, attempt), has_backward=True, replaces_attempt=replaces_attempt
        )
        if verdict is None:  # Composer was stopped in the middle of a microbatch.
            state.batch = batch
            state.outputs = ()
            state.loss = torch.full((), torch.nan, device=self._run.ranks.device)
        if verdict is None or not replaces_attempt:
            self._undo.undo_passes()
        return verdict

    # Tracing

    def before_attempt(self, step: Step, attempt: Attempt) -> None:
        if isinstance(attempt, TracedAttempt):
            attempt.patches.callback(attempt.tracer.release)
            between_events(attempt.patches, self._run.trainer, attempt.tracer.switch_on)
        elif step.start.is_kept:
            self._keep_attempt(step.start, attempt)

    def before_microbatch(self, step: Step, attempt: Attempt, patches: Patches) -> None:
        if isinstance(attempt, TracedAttempt):
            attempt.tracer.begin_microbatch(self._run.state.batch)

    def before_backward(self, attempt: Attempt, loss: Loss) -> None:
        if isinstance(attempt, TracedAttempt):
            attempt.tracer.watch_loss(loss.trained.values())

    def add_faults(self, step: Step, attempt: Attempt, verdict: Verdict) -> Verdict:
        if not isinstance(attempt, TracedAttempt) or verdict.nonfinite_fault is None:
            return verdict
        own_origin = self._own_origin(step, attempt)
        own_depth = attempt.tracer.depth(own_origin.get("microbatch", -1))
        origins, depths = zip(*self._run.ranks.gather((own_origin, own_depth)), strict=True)
        if Cause.NONFINITE_LOSS in verdict.faults:
            verdict = verdict.with_fault(with_loss_origin(verdict.faults[Cause.NONFINITE_LOSS], origins, depths))
        if Cause.NONFINITE_GRAD in verdict.faults:
            verdict = verdict.with_fault(with_gradient_origin(verdict.faults[Cause.NONFINITE_GRAD], origins))
        return verdict

    def _own_origin(self, step: Step, attempt: TracedAttempt) -> Detail:
        """Return where the fault began on this rank, with the sample of its first row, or {} if it did not."""
        first_bad_loss = min(attempt.losses.bad_microbatches(), default=None)
        origin = attempt.tracer.origin(first_bad_loss)
        if not origin:
            return {}
        sample: Detail = {}
        if origin.get("rows"):
            sample = self._name_row(step, attempt.microbatches[origin["microbatch"]], origin["rows"][0])
        ranks = self._run.ranks
        return {"rank": ranks.rank, "host": ranks.hostname, **sample, **origin}


def _parts_of(attempt: Attempt) -> list[Any]:
    return [microbatch.data for microbatch in attempt.microbatches]
