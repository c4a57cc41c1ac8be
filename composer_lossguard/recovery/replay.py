"""Runs a step again from its start: to see where a NaN begins, whether it passes, or what the step is without a row."""

import torch
from composer import State

from composer_lossguard.hosts.ranks import Ranks
from composer_lossguard.hosts.train_state import TrainState
from composer_lossguard.step.attempt import Attempt, Findings, MicrobatchPlan, Step
from composer_lossguard.step.extra_pass import ExtraPasses
from composer_lossguard.step.passes import Passes
from composer_lossguard.step.trace import Tracer
from composer_lossguard.step.undo import StepUndo
from composer_lossguard.utils.patching import Patches


class Replayer:
    """Each method gives None on every rank if the passes failed on one. The step's gradients are gone either way."""

    def __init__(
        self, state: State, train_state: TrainState, ranks: Ranks, passes: Passes, extra: ExtraPasses, undo: StepUndo
    ) -> None:
        self._state, self._train_state, self._ranks = state, train_state, ranks
        self._passes, self._extra, self._undo = passes, extra, undo

    def run_instead(self, step: Step, traces: bool) -> Findings | None:
        """In place of the last attempt, so that the step can be taken from this one."""
        attempt = self._new_attempt(step, traces)
        findings = self._run("run the step again", step, attempt, replaces_attempt=True)
        return findings and self._adopt(step, attempt, findings)

    def run_compiled(self, step: Step) -> Findings:
        """As an ordinary step, for one that an eager replay has shown to be sound. Eager code rounds differently."""
        self._ranks.meet()
        self._undo.undo_passes()
        if step.randomness:
            step.randomness.restore()
        attempt = self._new_attempt(step, traces=False)
        return self._adopt(step, attempt, self._passes.run(step, attempt))

    def _new_attempt(self, step: Step, traces: bool) -> Attempt:
        for metric in (self._state.train_metrics or {}).values():
            metric.reset()
        tracer = Tracer(self._train_state.model) if traces else None
        return Attempt(self._passes.plan(step), self._passes.new_losses(), tracer)

    def _adopt(self, step: Step, attempt: Attempt, findings: Findings) -> Findings:
        losses = step.attempt.logged_losses  # Composer holds this very dict
        losses.clear()
        losses.update(attempt.logged_losses)
        attempt.logged_losses, step.attempt = losses, attempt
        return findings

    def run_aside(
        self, purpose: str, step: Step, plan: MicrobatchPlan, is_search: bool = False
    ) -> tuple[Attempt, Findings] | None:
        """Traced, and only to learn something."""
        attempt = Attempt(plan, self._passes.new_losses(), Tracer(self._train_state.model), is_search)
        with Patches() as patches:
            patches.set(self._state, "train_metrics", None)
            findings = self._run(purpose, step, attempt, replaces_attempt=False)
        return (attempt, findings) if findings else None

    def _run(self, purpose: str, step: Step, attempt: Attempt, replaces_attempt: bool) -> Findings | None:
        def passes() -> Findings:
            if step.randomness:
                step.randomness.restore()
            return self._passes.run(step, attempt)

        batch = self._state.batch
        self._ranks.meet()
        self._undo.undo_passes()
        findings = self._extra.run(purpose, passes, has_backward=True, replaces_attempt=replaces_attempt)
        if findings is None:  # Composer was stopped in the middle of a microbatch
            self._state.batch, self._state.outputs = batch, ()
            self._state.loss = torch.full((), torch.nan, device=self._ranks.device)
        if findings is None or not replaces_attempt:
            self._undo.undo_passes()
        return findings
