"""Connects recovery to the step: applies the cut of the learning rate, and asks each reason for a rollback in turn."""

import math

from torch.nn.parameter import is_lazy

from composer_lossguard.core.guarded_step import StepExtension
from composer_lossguard.core.policy import StepPolicy
from composer_lossguard.core.records import Step
from composer_lossguard.core.state_check import StateCheck
from composer_lossguard.core.undo import StepUndo
from composer_lossguard.learning_rate.scaler import LRScaler
from composer_lossguard.libraries.train_state import TrainState
from composer_lossguard.recovery.divergence import Divergence
from composer_lossguard.recovery.failures import Failures
from composer_lossguard.recovery.noise import Noise
from composer_lossguard.recovery.reference import ReferenceMicrobatch
from composer_lossguard.recovery.rollback import RecoveryState, Rollback
from composer_lossguard.recovery.runaway import Runaway
from composer_lossguard.recovery.snapshots import Snapshots
from composer_lossguard.recovery.weight_probes import WeightProbes
from composer_lossguard.replay.replayer import Replayer
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.reporting.reporter import IncidentReporter
from composer_lossguard.utils.patching import Patches


class RecoveryManager(StepExtension):
    """Recovery for one `fit()`."""

    def __init__(
        self,
        train_state: TrainState,
        policy: StepPolicy,
        stored: RecoveryState,
        probes: WeightProbes,
        snapshots: Snapshots,
        replayer: Replayer,
        state_check: StateCheck,
        undo: StepUndo,
        reporter: IncidentReporter,
    ) -> None:
        self._train_state = train_state
        self._options = policy.options
        self._lr = stored.lr
        self._snapshots = snapshots
        self._state_check = state_check
        self._undo = undo
        self._reporter = reporter

        self.rollback = rollback = Rollback(train_state, policy, stored, snapshots, state_check)
        self._reference = ReferenceMicrobatch(policy, rollback, probes)
        self.failures = Failures(policy, rollback, snapshots, replayer, self._reference)
        self._watches_loss = rollback.far_share < math.inf
        self._divergence = Divergence(policy, stored.signs, rollback, probes, self._reference)
        self._runaway = Runaway(policy.curves.trend, stored.signs, rollback)
        self._noise = Noise(policy, rollback, probes)

        self.is_step_kept = False
        """Whether the latest step is in the weights."""
        self.last_skipped_for: Cause | None = None
        """The cause of the latest step's skip, or None if it was taken."""
        self._lr_scaler = LRScaler(train_state, self._options.lr_scale)
        self._scheduled_lr = 0.0
        self._trainable = self._trainable_now()
        self._has_stepped = False

    def scale_lr(self, until: Patches) -> None:
        """Apply `lr_scale` and the cut to the optimizer's rates, until the patches are closed."""
        self._apply_cut()
        until.callback(self._lr_scaler.release)

    def _apply_cut(self) -> None:
        self._scheduled_lr = self._lr_scaler.scheduled()
        self._lr_scaler.apply(self._lr.factor(self._scheduled_lr))

    def before_step(self, step: Step, until_it_ends: Patches) -> None:
        if self._watches_loss or self.rollback.is_on:
            self._reference.before_step(step)
        if self._watches_loss:
            self._divergence.before_step(step)
            self._noise.before_step(step)
        self.scale_lr(until_it_ends)
        step.scheduled_lr = self._scheduled_lr

    def before_update(self) -> None:
        if self._lr.is_cut or self._options.lr_scale != 1:  # A callback may have set a rate inside the step.
            self._apply_cut()
        if not self.rollback.is_on:
            return
        trainable = self._trainable_now()
        if trainable != self._trainable:
            self._trainable = trainable
            self._snapshots.cover_thawed_weights()

    def _trainable_now(self) -> list[bool]:
        return [weight.requires_grad and not is_lazy(weight) for weight in self._train_state.parameters()]

    def after_step(self, step: Step, incidents: list[Incident]) -> list[Incident]:
        evidence = step.findings.evidence
        decision = step.decision
        rollback = self.rollback
        lr_scale = self._options.lr_scale * self._lr.factor(self._scheduled_lr)
        self._reporter.step(step.number, evidence.loss, evidence.grad_norm, self._scheduled_lr * lr_scale)
        self._lr.advance(evidence.scheduled_lr, rollback.steps_left)
        if decision.is_taken and not self._has_stepped:
            self._has_stepped = True
            self._state_check.accept_buffers()
            self._note_written_buffers()
        rollback.after_step(decision)
        self._reference.after_step(step)

        rollbacks_before = rollback.memory.rollbacks
        incidents = self._ask_reasons(step, incidents)
        has_rolled_back = rollback.memory.rollbacks > rollbacks_before
        if has_rolled_back and decision.is_taken:
            self._undo.pause_averaging_and_scaler()

        self.is_step_kept = not (decision.action.abandons_step or has_rolled_back)
        self.last_skipped_for = decision.cause if decision.action.abandons_step else None
        self._reporter.metrics({"rollbacks": rollback.memory.rollbacks, "lr_scale": lr_scale})
        return incidents

    def _ask_reasons(self, step: Step, incidents: list[Incident]) -> list[Incident]:
        """Ask each reason for a rollback, until one has rolled back."""
        reasons = [self.failures.after_step]
        if self._watches_loss:
            reasons += [self._divergence.after_step, self._noise.after_step]
        if self._watches_loss and self._options.rollback.lr_factor < 1:
            reasons.append(self._runaway.after_step)
        rollbacks_before = self.rollback.memory.rollbacks
        for reason in reasons:
            incidents = reason(step, incidents)
            if self.rollback.memory.rollbacks > rollbacks_before:
                break
        return incidents

    @property
    def wants_snapshot(self) -> bool:
        """Whether a snapshot should be taken before the next step."""
        return self.rollback.is_on and self.rollback.schedule.is_due

    def take_snapshot(self) -> None:
        """Take a snapshot if rollback is on. The caller has verified that the state is finite on every rank."""
        if self.rollback.is_on:
            self._note_written_buffers()
            self.rollback.take_snapshot()

    def _note_written_buffers(self) -> None:
        if self.rollback.is_on and self._has_stepped:
            self._snapshots.note_written_buffers(self._undo.saved_buffers)
