"""The guarded step, from top to bottom: repair the loss, all-reduce one verdict, and take the step or skip it.

Composer runs the forward and backward passes as a closure inside `optimizer.step`. `run_batch` stands around that
call, and `run_closure` around the closure. Raising from the closure is what keeps the optimizer from its update.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from composer_lossguard.core import messages
from composer_lossguard.core.gradients import GradientCheck
from composer_lossguard.core.passes import Passes
from composer_lossguard.core.policy import NONFINITE, StepPolicy
from composer_lossguard.core.rank_report import RankReport
from composer_lossguard.core.records import Attempt, Findings, MicrobatchPlan, Step
from composer_lossguard.core.state_check import StateCheck
from composer_lossguard.core.undo import StepUndo
from composer_lossguard.errors import SetupError, TrainingHalted
from composer_lossguard.libraries.composer import TOTAL_KEY
from composer_lossguard.libraries.ranks import Ranks
from composer_lossguard.libraries.torch import report_overflow
from composer_lossguard.libraries.train_state import TrainState
from composer_lossguard.reporting.causes import Action, Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.reporting.reporter import IncidentReporter
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.tensors import scale_gradients


class StepExtension:
    """What recovery and the monitors plug into the step. The step is whole without any."""

    def before_step(self, step: Step, until_it_ends: Patches) -> None:
        pass

    def retry(self, step: Step, findings: Findings) -> Findings:
        """After a bad verdict: run the step again, perhaps without some rows, and give the findings that count."""
        return findings

    def before_update(self) -> None:
        pass

    def after_step(self, step: Step, incidents: list[Incident]) -> list[Incident]:
        """The step's incidents, with any that it adds or changes. The one that decided the step is last."""
        return incidents


class _SkipUpdate(Exception):
    """Carries every rank from the decision past the optimizer. It never leaves this file."""


class GuardedStep:
    """Every rank makes the same decision here, because it is made from the all-reduced verdict alone."""

    current: Step

    def __init__(
        self,
        train_state: TrainState,
        ranks: Ranks,
        passes: Passes,
        gradients: GradientCheck,
        state_check: StateCheck,
        policy: StepPolicy,
        undo: StepUndo,
        reporter: IncidentReporter,
        extensions: Sequence[StepExtension] = (),
    ) -> None:
        self._train_state, self._ranks, self._passes = train_state, ranks, passes
        self._gradients, self._state_check, self._policy = gradients, state_check, policy
        self._undo, self._reporter, self._extensions = undo, reporter, extensions

    def run_batch(self, step: Step, train_batch: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        self.current = step
        with Patches() as until_it_ends:
            self._undo.begin_step(step.is_scaled)
            for extension in self._extensions:
                extension.before_step(step, until_it_ends)
            try:
                with self._ranks.inside_batch():
                    losses = train_batch()
            except _SkipUpdate:
                losses = step.attempt.logged_losses
                self._undo.undo_step()

        if step.microbatches is None:
            raise SetupError("the optimizer's step() did not call its closure, so Composer ran no forward pass")
        self._policy.commit(step.findings.evidence, step.decision)
        incidents = messages.incidents_of(step, self._policy)
        for extension in self._extensions:
            incidents = extension.after_step(step, incidents)
        self._log_metrics(step)
        report_or_halt(self._reporter, incidents)
        return losses

    def run_closure(
        self, closure: Callable[..., Tensor], microbatches: Sequence[Any], losses: dict[str, Tensor], **kwargs: Any
    ) -> Tensor:
        step, policy, undo = self.current, self._policy, self._undo
        # SAM and LBFGS pass the same microbatches again. After running out of memory they are split anew.
        is_first = microbatches is not step.microbatches
        step.microbatches, step.closure = microbatches, partial(closure, **kwargs)
        undo.copies_weights |= not is_first

        # The passes repair each microbatch's loss, and end with the verdict.
        step.attempt = Attempt(self._passes.plan(step) if step.dropped else MicrobatchPlan(microbatches), losses)
        findings = self._passes.run(step, step.attempt)
        if is_first:
            findings = self._inspect_further(step, findings)
        decision = policy.decide(findings.evidence, can_undo=is_first or undo.has_weights)
        if is_first or policy.overrules(decision, step.decision):
            step.findings, step.decision = findings, decision

        if step.decision.action.abandons_step:
            self._ranks.join_oom_handshake()  # the exception jumps over Composer's own handshake
            raise _SkipUpdate
        if step.decision.action is Action.CLIP:
            factor = step.decision.usual_norm / (step.findings.evidence.clipped_norm or 1)
            scale_gradients(self._train_state.parameters(), factor)
        if decision.overflow and self._train_state.scaler is not None:
            report_overflow(self._train_state.scaler, self._train_state.optimizers[0], self._ranks.device)
        for extension in self._extensions:
            extension.before_update()
        total = losses[TOTAL_KEY]
        if undo.copies_weights and self._ranks.count > 1 and findings.evidence.loss != 0:
            # SAM leaves its second pass out on a rank whose own loss is 0, and the others would wait for it.
            return torch.where(total == 0, torch.finfo(total.dtype).tiny, total)
        return total

    def _inspect_further(self, step: Step, findings: Findings) -> Findings:
        """What the verdict alone cannot tell. A healthy step needs none of it."""
        policy, ranks = self._policy, self._ranks
        if policy.worst_fault(findings.evidence) not in (None, Cause.INVALID_LOSS):
            if findings.evidence.faults & NONFINITE and (damage := self._state_check.damage(self._undo.saved_buffers)):
                return findings.with_fault(damage)
            for extension in self._extensions:
                findings = extension.retry(step, findings)
        if findings.evidence.strains_optimizer and not policy.decide(findings.evidence).action.abandons_step:
            reports = ranks.gather(RankReport(ranks.rank, ranks.hostname, gradients=self._gradients.too_large()))
            if any(report.gradients for report in reports):
                # Without the scale, so that under fp16 it is not taken for an overflow that the scaler would see.
                return findings.with_evidence(loss_scale=None).with_fault(messages.of_gradients(reports))
        if policy.options.spikes.action in ("clip", "skip"):
            decision = policy.decide(findings.evidence)
            if Action.CLIP in (decision.action, decision.would):
                return findings.with_evidence(clipped_norm=ranks.total(self._gradients.measure().square) ** 0.5)
        return findings

    def _log_metrics(self, step: Step) -> None:
        budgets = self._policy.budgets
        metrics = {
            "skipped": int(step.decision.action.abandons_step),
            "skipped_total": budgets.skipped_total,
            "dropped_rows_total": budgets.dropped_rows_total,
            "grad_norm": step.findings.evidence.grad_norm,
        }
        self._reporter.metrics({**metrics, "overflow": int(step.decision.overflow)} if step.is_scaled else metrics)


def report_or_halt(reporter: IncidentReporter, incidents: Sequence[Incident]) -> None:
    """Every halt is raised from here, on all ranks and with the same message."""
    for incident in incidents:
        reporter.incident(incident)
        if incident.action is Action.HALT:
            raise TrainingHalted(reporter.end_with_halt(incident), incident.cause.value)
