"""Guards the steps of one call of `fit()`: repair, observe, agree, decide, act, record."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from composer import Logger, State, TimeUnit
from torch import Tensor

from composer_lossguard.agreement import accounts
from composer_lossguard.agreement.ranks import Ranks
from composer_lossguard.base.patching import Patches
from composer_lossguard.checks.gradients import GradientCheck
from composer_lossguard.checks.state import StateCheck
from composer_lossguard.checks.tokens.batch import TokenFindings, token_check
from composer_lossguard.errors import LossError
from composer_lossguard.host import composer as host
from composer_lossguard.host.torch import report_overflow
from composer_lossguard.policy.policy import NONFINITE, Decision, Policy
from composer_lossguard.records.incidents import Incident
from composer_lossguard.records.notices import Notices
from composer_lossguard.records.recorder import Recorder
from composer_lossguard.recovery.backward import BackwardSparer
from composer_lossguard.recovery.checkpoints import StateKeeper
from composer_lossguard.recovery.clipping import share_gradient_pass
from composer_lossguard.recovery.replay import Replay
from composer_lossguard.recovery.skip import StepUndo
from composer_lossguard.step.attempt import Attempt, Findings, Step, StepAbandoned
from composer_lossguard.step.judge import Judge
from composer_lossguard.step.repairing import LossRepair
from composer_lossguard.step.setup import adapt_kill_loss_spike


class GuardedTraining:
    _step: Step
    _attempt: Attempt

    def __init__(
        self,
        state: State,
        logger: Logger,
        ranks: Ranks,
        policy: Policy,
        state_check: StateCheck,
        notices: Notices,
        recorder: Recorder,
        patches: Patches,
    ) -> None:
        self._state, self._logger, self._ranks, self._policy, self._recorder = state, logger, ranks, policy, recorder
        self._options = options = policy.options
        self.token_check = token_check(host.composer_model(state), options.tokens)
        self._bad_tokens = TokenFindings()
        self.repair = LossRepair(
            state, ranks, options.loss, patches, notices.add, self._loss_failed, options.tokens.ignore_index
        )
        self.keeper = StateKeeper(state, ranks, policy, state_check, recorder)
        self._gradients = GradientCheck(state, ranks)
        self._undo = StepUndo(state, patches)
        self._judge = Judge(state, ranks, options, self._gradients, state_check, self._undo, notices)
        self._sparer = BackwardSparer(state, ranks) if options.skip_backward and not options.dry_run else None

        trainer = host.running_trainer(state)
        host.wrap_batch(patches, trainer, self._run_batch)
        host.wrap_attempt(patches, trainer, self._run_closure)
        host.wrap_microbatch(patches, trainer, self._run_microbatch)
        share_gradient_pass(patches, state, lambda: self._attempt)
        adapt_kill_loss_spike(patches, state, lambda: None if self._step.evidence.fault else self.repair.last_total())
        self.keeper.begin_fit(patches)

    # Observing

    def after_dataloader(self) -> None:
        if self.token_check:
            self._state.batch, self._bad_tokens = self.token_check.defuse(self._state.batch)

    def before_forward(self) -> None:
        self.repair.before_forward()
        if self._attempt.tracer:
            self._attempt.tracer.begin_microbatch(self._state.batch)

    def before_backward(self) -> None:
        attempt = self._attempt
        loss = self.repair.before_backward()
        attempt.losses.add(loss)
        if attempt.tracer:
            attempt.tracer.watch_loss(loss.trained.values())
        if self._sparer:
            self._sparer.before_backward(attempt, loss)

    def after_backward(self) -> None:
        self.repair.after_backward()
        if self._sparer:
            self._sparer.after_backward(self._attempt)

    def after_last_backward(self) -> None:
        attempt = self._attempt
        self.repair.end_attempt(attempt.logged_losses)
        attempt.findings = self._judge.judge(self._step, attempt, self.repair.supervised)

    def _loss_failed(self, error: LossError) -> None:
        self._attempt.errors.append({"microbatch": len(self._attempt.losses.totals), "error": str(error)})

    def _run_microbatch(self, run: Callable[..., Any], scaled: bool, batch_size: float, is_final: bool) -> Any:
        # Composer divides by the count of supervised tokens on all ranks.
        self._attempt.has_no_tokens = batch_size == 0
        losses = run(scaled, batch_size or 1, is_final)
        if self._attempt.backward_is_spared:
            self._state.outputs = ()  # no backward pass has freed their graph
        return losses

    # Deciding

    def _run_closure(
        self, run: Callable[..., Tensor], microbatches: Sequence[Any], losses: dict[str, Tensor], **kwargs: Any
    ) -> Tensor:
        step = self._step
        # SAM and LBFGS pass the same microbatches again. After running out of memory they are split anew.
        is_first = microbatches is not step.microbatches
        if is_first:
            step.microbatches, step.logged_losses = microbatches, losses
        else:
            self._undo.copies_weights = True

        def execute(attempt: Attempt) -> Findings:
            self._attempt = attempt
            self.repair.begin_attempt(attempt.microbatches)
            try:
                run(attempt.microbatches, losses, **kwargs)
            finally:
                self.repair.release()
            assert attempt.findings is not None
            return attempt.findings

        replay = None
        if is_first and self._policy.wants_replay:
            replay = Replay(self._state, self._ranks, self._options, microbatches)
        first = Attempt(microbatches, losses, is_first)
        findings = execute(first)
        if replay and findings.evidence.fault in NONFINITE:
            findings = replay.run(step, first, execute, self._undo, self._policy.counters, self._recorder)
        if is_first or (findings.evidence.fault and not (self._options.dry_run and step.evidence.fault)):
            self._decide(findings, is_first)
        if step.decision.abandons_step:
            self._ranks.meet()  # the exception jumps over Composer's own handshake
            raise StepAbandoned
        if findings.evidence.overflow and self._state.scaler is not None:
            report_overflow(self._state.scaler, self._state.optimizers[0], self._ranks.device)
        total = losses[host.TOTAL_KEY]
        if self._undo.copies_weights and self._ranks.count > 1 and findings.evidence.loss != 0:
            # SAM leaves its second pass out on a rank whose own loss is 0, and the others would wait for it.
            return torch.where(total == 0, torch.finfo(total.dtype).tiny, total)
        return total

    def _decide(self, findings: Findings, is_first_closure: bool) -> None:
        step, account = self._step, findings.account
        decision = self._policy.decide(findings.evidence)
        if decision.action == "skip" and not is_first_closure and not self._undo.has_weights:
            reason = "the optimizer had already run its closure once, and what it did since cannot be taken back"
            decision = Decision("halt", decision.cause, reason)
        if decision.cause == "spike":
            own = (self._ranks.host, float(step.logged_losses[host.TOTAL_KEY]))
            account = accounts.of_spike(decision.loss_spike, decision.norm_spike, self._ranks.gather(own))
        step.evidence, step.decision, step.incident, step.replaced_tokens = findings.evidence, decision, None, None
        if decision.cause and account:
            step.incident = Incident(step.batch, decision.cause, decision.action, account, decision.reason)
        if findings.tokens:
            action = "replace" if self._options.tokens.action == "replace" else "warn"
            step.replaced_tokens = Incident(step.batch, "bad_token", action, findings.tokens, "stand-ins were used")

    # Acting and recording

    def _run_batch(self, run: Callable[[bool], dict[str, Tensor]], scaled: bool) -> dict[str, Tensor]:
        state = self._state
        step = self._step = Step(int(state.timestamp.batch), scaled, self._bad_tokens)
        self._policy.run_length = _run_length(state)
        self._undo.begin_step()
        try:
            with self._ranks.inside_batch():
                losses = run(scaled)
        except StepAbandoned:
            losses = step.logged_losses
            self._undo.undo(self._gradients.parameters(), scaled)
            if size := state.device_train_microbatch_size:  # the last thing that Composer's own step does
                self._logger.log_metrics({"trainer/device_train_microbatch_size": size})
        self._commit(step)
        return losses

    def _commit(self, step: Step) -> None:
        """Once per batch, however often it was attempted."""
        decision, incident, counters = step.decision, step.incident, self._policy.counters
        self._policy.commit(step.evidence, decision)
        if incident and incident.cause == "transient":
            for name in accounts.blamed_hosts(incident.account):
                counters.transients_by_host[name] = counters.transients_by_host.get(name, 0) + 1
        if rollback := self.keeper.rollback:
            if incident and decision.action == "rollback":
                reason = "; ".join(filter(None, [incident.reason, rollback.roll_back(decision)]))
                incident = replace(incident, reason=reason)
            elif not decision.abandons_step and not step.evidence.overflow and self._policy.is_calm:
                rollback.note_ordinary_step()
        metrics = {
            "lossguard/skipped": int(decision.abandons_step),
            "lossguard/skipped_total": counters.skipped_total,
            "lossguard/grad_norm": step.evidence.grad_norm,
            "lossguard/rollbacks": counters.rollbacks,
        }
        if step.scaled:
            metrics["lossguard/overflow"] = int(step.evidence.overflow)
        self._logger.log_metrics(metrics)
        self._recorder.step((step.batch, step.evidence.loss, step.evidence.grad_norm))
        if step.replaced_tokens:
            self._recorder.incident(step.replaced_tokens)
        if incident:
            (self._recorder.halt if decision.action == "halt" else self._recorder.incident)(incident)


def _run_length(state: State) -> int | None:
    """In batches, where that can be known."""
    duration, now = state.max_duration, state.timestamp
    if duration is None:
        return None
    if duration.unit == TimeUnit.BATCH:
        return int(duration.value)
    if duration.unit == TimeUnit.EPOCH and state.dataloader_len is not None:
        return int(duration.value) * int(state.dataloader_len)
    # Tokens and samples: extrapolate from the batches so far. The clock is the same on every rank.
    done = now.get(duration.unit).value if duration.unit in (TimeUnit.TOKEN, TimeUnit.SAMPLE) else 0
    return math.ceil(duration.value * now.batch.value / done) if done else None
