"""One step, from top to bottom: attempt, judge, decide, run again or act, and record."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from composer_lossguard.hosts.composer import TOTAL_KEY
from composer_lossguard.hosts.torch import report_overflow
from composer_lossguard.reporting.causes import Action
from composer_lossguard.step.attempt import Step, StepAbandoned
from composer_lossguard.step.evidence import Inquiry
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.tensors import scale_gradients

if TYPE_CHECKING:
    from composer_lossguard.step.fit import Fit


class StepLoop:
    def __init__(self, fit: "Fit") -> None:
        self._fit = fit

    def run_step(self, step: Step, run: Callable[[bool], dict[str, Tensor]]) -> dict[str, Tensor]:
        """Stands around Composer's step, which calls `run_closure` and then the optimizer."""
        fit, policy = self._fit, self._fit.policy
        scheduled_rate = fit.rates.scheduled()
        cut = policy.course.rate.factor(scheduled_rate)
        with Patches() as during:
            fit.oversight.before_step(step, during)
            fit.undo.begin_step(step.is_scaled)
            fit.rates.apply(cut)
            during.callback(fit.rates.release)
            during.enter_context(fit.ranks.inside_batch())
            try:
                losses = run(step.is_scaled)
            except StepAbandoned:
                losses = step.attempt.logged_losses
                fit.undo.undo(fit.gradients.parameters())
                fit.log_microbatch_size()

        suspicion = policy.commit(step.findings.evidence, step.decision, scheduled_rate)
        incidents = fit.telling.incidents_of(step)
        incidents = fit.oversight.after_step(step, incidents, suspicion)
        fit.telling.record(step, incidents, scheduled_rate, cut)
        return losses

    def run_closure(
        self,
        step: Step,
        run: Callable[..., Tensor],
        microbatches: Sequence[Any],
        losses: dict[str, Tensor],
        **kwargs: Any,
    ) -> Tensor:
        """Stands around the forward and backward passes. Raising here keeps the optimizer from its step."""
        fit, policy = self._fit, self._fit.policy
        # SAM and LBFGS pass the same microbatches again. After running out of memory they are split anew.
        is_first = microbatches is not step.microbatches
        step.microbatches, step.closure = microbatches, partial(run, **kwargs)
        fit.undo.copies_weights |= not is_first

        findings = fit.attempts.run_first(step, losses)
        asked: set[Inquiry] = set()
        while is_first and (inquiry := policy.inquire(findings.evidence, asked)):
            asked.add(inquiry)
            findings = fit.inquiries.answer(inquiry, step, findings)

        decision = policy.decide(findings.evidence, can_undo=is_first or fit.undo.has_weights)
        if is_first or policy.overrules(decision, step.decision):
            step.findings, step.decision = findings, decision

        if step.decision.action.abandons_step:
            fit.ranks.meet()  # the exception jumps over Composer's own handshake
            raise StepAbandoned
        if step.decision.action is Action.CLIP:
            scale_gradients(
                fit.gradients.parameters(), step.decision.usual_norm / (step.findings.evidence.clipped_norm or 1)
            )
        if decision.overflow and fit.train_state.scaler is not None:
            report_overflow(fit.train_state.scaler, fit.train_state.optimizers[0], fit.ranks.device)
        fit.oversight.before_update()
        total = losses[TOTAL_KEY]
        if fit.undo.copies_weights and fit.ranks.count > 1 and findings.evidence.loss != 0:
            # SAM leaves its second pass out on a rank whose own loss is 0, and the others would wait for it.
            return torch.where(total == 0, torch.finfo(total.dtype).tiny, total)
        return total
