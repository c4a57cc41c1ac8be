"""Observes and agrees: turns what each rank saw in an attempt into findings that all ranks share."""

import math
from typing import Any

import torch
from composer import State
from torch import Tensor

from composer_lossguard.agreement import accounts
from composer_lossguard.agreement.accounts import RankReport
from composer_lossguard.agreement.ranks import Ranks
from composer_lossguard.agreement.verdict import Observation, Verdict, agree
from composer_lossguard.checks.gradients import GradientCheck, Inspection
from composer_lossguard.checks.state import StateCheck
from composer_lossguard.host.composer import TOTAL_KEY
from composer_lossguard.options.sections import GuardOptions
from composer_lossguard.policy.policy import Evidence
from composer_lossguard.records.incidents import Account
from composer_lossguard.records.notices import Notices
from composer_lossguard.recovery.skip import StepUndo
from composer_lossguard.step.attempt import Attempt, Findings, Step


class Judge:
    def __init__(
        self,
        state: State,
        ranks: Ranks,
        options: GuardOptions,
        gradients: GradientCheck,
        state_check: StateCheck,
        undo: StepUndo,
        notices: Notices,
    ) -> None:
        self._state, self._ranks, self._options = state, ranks, options
        self._gradients, self._state_check, self._undo, self._notices = gradients, state_check, undo, notices

    def judge(self, step: Step, attempt: Attempt, supervised: list[bool | Tensor]) -> Findings:
        """Runs after the last backward pass and before clipping."""
        measured = self._gradients.measure()
        seen = Observation(
            bad_losses=attempt.losses.count_nonfinite(),
            bad_tokens=step.tokens.count,
            supervised=0 if attempt.has_no_tokens else _any(supervised),
            messages=len(attempt.errors) + len(self._notices.unsaid),
            loss=attempt.logged_losses[TOTAL_KEY].detach(),
            gradient_square=measured.square,
            loss_keys=attempt.logged_losses,
        )
        verdict = agree(self._ranks, seen)
        attempt.clipping_norm = measured.clipping_norm
        attempt.own_norm = math.sqrt(verdict.own_gradient_square * self._ranks.count)
        gathered = self._ranks.gather(self._report(step, attempt, verdict)) if verdict.needs_details else []
        self._notices.say_once([report.notices for report in gathered])
        return self._conclude(step, verdict, gathered)

    def _report(self, step: Step, attempt: Attempt, verdict: Verdict) -> RankReport:
        losses = attempt.losses.details() if verdict.bad_losses else []
        has_bad_norm = not math.isfinite(verdict.grad_norm)
        gradients = self._gradients.inspect() if has_bad_norm else Inspection([], False, 0.0)
        scale = self._state.scaler.get_scale() if step.scaled and self._state.scaler else None
        is_plain_overflow = scale is not None and not verdict.bad_losses and not self._collapses(scale, True)
        # Between closures the optimizer has moved the weights, and a skip moves them back.
        suspect_state = (verdict.bad_losses or has_bad_norm) and attempt.is_first_closure and not is_plain_overflow
        return RankReport(
            rank=self._ranks.rank,
            host=self._ranks.host,
            losses=losses,
            gradients=gradients.details,
            bad_gradient_in_replica=gradients.in_replica,
            gradient_square=gradients.square,
            tokens=step.tokens.details() if verdict.bad_tokens else [],
            token_count=int(step.tokens.count),
            state=self._state_check.details(self._undo.saved_buffers) if suspect_state else [],
            errors=attempt.errors,
            notices=dict(self._notices.unsaid),
            loss_keys=[] if verdict.keys_agree else list(attempt.logged_losses),
            loss_scale=scale,
            origin=attempt.tracer.origin(losses[0]["microbatch"] if losses else None) if attempt.tracer else {},
        )

    def _collapses(self, scale: float, backs_off: bool) -> bool:
        minimum = self._options.min_loss_scale
        factor = self._state.scaler.get_backoff_factor() if backs_off and self._state.scaler else 1.0
        # A dry run goes on below the minimum, and says so only as it crosses.
        return scale * factor < minimum and not (self._options.dry_run and scale < minimum)

    def _conclude(self, step: Step, verdict: Verdict, gathered: list[RankReport]) -> Findings:
        bad_gradients = any(report.gradients for report in gathered)
        grad_norm = verdict.grad_norm
        if not math.isfinite(grad_norm) and not bad_gradients:
            grad_norm = math.sqrt(sum(report.gradient_square for report in gathered))
        overflow = step.scaled and bad_gradients and not verdict.bad_losses
        tokens = accounts.of_tokens(gathered) if verdict.bad_tokens else None
        scale = gathered[0].loss_scale if gathered else None
        backs_off = overflow or (bad_gradients and self._options.dry_run)

        fault: str | None = None
        account: Account | None = None
        if not verdict.keys_agree or any(report.errors for report in gathered):
            fault, account = "invalid_loss", accounts.of_invalid_loss(gathered)
        elif any(report.state for report in gathered):
            fault, account = "nonfinite_state", accounts.of_state(gathered)
        elif tokens and self._options.tokens.action != "replace" and not self._options.dry_run:
            fault, account, tokens, overflow = "bad_token", tokens, None, False
        elif scale is not None and (overflow or verdict.bad_losses) and self._collapses(scale, backs_off):
            fault, account = "scale_collapse", accounts.of_scale_collapse(gathered, self._options.min_loss_scale)
        elif verdict.empty:
            fault, account, overflow = "empty_batch", Account("no rank has a supervised token"), False
        elif verdict.bad_losses:
            fault, account = "nonfinite_loss", accounts.of_loss(gathered)
        elif bad_gradients and not overflow:
            fault, account = "nonfinite_grad", accounts.of_gradients(gathered)
        return Findings(Evidence(fault, verdict.loss, grad_norm, overflow), account, tokens)


def _any(flags: list[bool | Tensor]) -> Any:
    on_device = [flag for flag in flags if isinstance(flag, Tensor)]
    if any(flag is True for flag in flags):
        return 1
    return torch.stack(on_device).any() if on_device else 0
