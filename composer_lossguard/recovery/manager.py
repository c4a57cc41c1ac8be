"""Connects the recovery machine to the run: feeds it each step, takes the snapshots, and carries out its rollbacks."""

import math
from typing import Any

from torch.nn.parameter import is_lazy

from composer_lossguard.core.state_check import StateCheck
from composer_lossguard.core.undo import StepUndo
from composer_lossguard.hosts.ranks import Ranks
from composer_lossguard.hosts.train_state import TrainState
from composer_lossguard.monitors.signs import Signs
from composer_lossguard.recovery.edits import EditDetector
from composer_lossguard.recovery.lr_scaler import LRScaler
from composer_lossguard.recovery.machine import RecoveryMachine
from composer_lossguard.recovery.messages import OutcomeMessage
from composer_lossguard.recovery.snapshots import Snapshots
from composer_lossguard.recovery.states import Outcome, StepResult
from composer_lossguard.recovery.tuning import TUNING
from composer_lossguard.recovery.weight_probes import TrainedBatch, WeightProbes
from composer_lossguard.reporting.causes import Action, Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.reporting.lost_work import LostWork
from composer_lossguard.reporting.reporter import IncidentReporter
from composer_lossguard.step.attempt import Step
from composer_lossguard.step.policy import StepPolicy
from composer_lossguard.step.restore_points import RestorePoint
from composer_lossguard.step.step import StepExtension
from composer_lossguard.utils.batches import token_ids
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.tensors import local_values, tensors_in


class RecoveryManager(StepExtension):
    """For one `fit()`."""

    def __init__(
        self,
        train_state: TrainState,
        ranks: Ranks,
        policy: StepPolicy,
        machine: RecoveryMachine,
        signs: Signs,
        probes: WeightProbes,
        snapshots: Snapshots,
        edits: EditDetector,
        state_check: StateCheck,
        undo: StepUndo,
        reporter: IncidentReporter,
        work: LostWork,
    ) -> None:
        self._train_state, self._ranks, self._policy, self._options = train_state, ranks, policy, policy.options
        self._machine, self._signs, self._probes, self._snapshots = machine, signs, probes, snapshots
        self._edits, self._state_check, self._undo, self._reporter = edits, state_check, undo, reporter
        self._work = work
        self.is_step_kept = False
        """Whether the latest step is in the weights."""
        self._lr_scaler = LRScaler(train_state, self._options.lr_scale)
        self._scheduled_lr, self._alarm = 0.0, signs.runaway_alarm()
        self._step: Step | None = None
        self._curves_at: dict[RestorePoint, tuple[dict[str, Any], dict[str, Any]]] = {}
        self._trainable = self._trainable_now()
        self._snapshot_due_at = self._quiet_from = 0
        self._has_stepped = self._has_labels = False
        machine.begin_fit(probes, self._restore)
        if machine.can_roll_back:
            edits.reset()

    # Around a step

    def scale_lr(self, until: Patches) -> None:
        self._scheduled_lr = self._lr_scaler.scheduled()
        self._apply_cut()
        until.callback(self._lr_scaler.release)

    def _apply_cut(self) -> None:
        self._lr_scaler.apply(self._machine.lr.factor(self._scheduled_lr))

    def before_step(self, step: Step, until_it_ends: Patches) -> None:
        self._step, steps = step, self._policy.budgets.steps
        machine, symptoms = self._machine, self._machine.symptoms
        is_due = self._probes.batches.is_due(steps) or any(point.step == steps for point in machine.points.snapshots)
        step.keeps_microbatch = is_due and (symptoms.watches_loss or symptoms.tests_spikes)
        # There will be no next step in which to ask for it.
        self._probes.wants_gap |= step.number + 1 >= self._policy.run_length and machine.memory.rollbacks > 0
        self._probes.before_step(step)
        self.scale_lr(until_it_ends)
        step.scheduled_lr = self._scheduled_lr

    def before_update(self) -> None:
        if self._machine.lr.is_cut or self._options.lr_scale != 1:  # a callback may have set a rate inside the step
            self._scheduled_lr = self._lr_scaler.scheduled()
            self._apply_cut()
        if self._machine.can_roll_back and (trainable := self._trainable_now()) != self._trainable:
            self._trainable = trainable
            self._snapshots.cover_thawed_weights()
            self._edits.reset()

    def _trainable_now(self) -> list[bool]:
        return [x.requires_grad and not is_lazy(x) for x in self._train_state.parameters()]

    def after_step(self, step: Step, incidents: list[Incident]) -> list[Incident]:
        machine, evidence, decision = self._machine, step.findings.evidence, step.decision
        lr_scale = self._options.lr_scale * machine.lr.factor(self._scheduled_lr)
        self._reporter.step(step.number, evidence.loss, evidence.grad_norm, self._scheduled_lr * lr_scale)
        self._remember(step)
        self.is_step_kept = not decision.action.abandons_step
        steps_left = max(0, self._policy.run_length - step.number - 1)
        if self._signs.have_run_away:
            self._alarm = self._signs.runaway_alarm()  # a rollback rewinds the signs
        result = StepResult(evidence, decision, steps_left, self._has_labels)
        if outcome := machine.after_step(result):
            incidents = self._with_outcome(incidents, outcome, step.number)
            if outcome.action is Action.ROLLBACK and decision.is_taken and not self._options.dry_run:
                self._undo.pause_averaging_and_scaler()
        if machine.can_roll_back:
            self._edits.after_update()
        self._reporter.metrics({"rollbacks": machine.memory.rollbacks, "lr_scale": lr_scale})
        return incidents

    def _remember(self, step: Step) -> None:
        steps, batches = self._policy.budgets.steps, self._probes.batches
        self._probes.weights_have_changed()
        if step.decision.cause is Cause.SPIKE:
            self._quiet_from = steps + TUNING.quiet_steps
        if step.decision.is_taken and not self._has_stepped:
            self._has_stepped = True
            self._state_check.accept_buffers()
            size = sum(local_values(tensor).nbytes for _, tensor in tensors_in(step.attempt.kept_microbatch))
            sums = self._ranks.sum({"bytes": size, "labels": token_ids(step.batch, "labels") is not None})
            batches.fit_to(sums["bytes"] / self._ranks.count)
            self._has_labels = sums["labels"] > 0
            if self._machine.can_roll_back:
                self._snapshots.note_written_buffers(self._undo.saved_buffers)
        if step.keeps_microbatch and step.decision.is_sound:
            trained = TrainedBatch(steps - 1, step.attempt.kept_microbatch, step.attempt.losses.totals[0])
            batches.add(trained, [point.step for point in self._machine.points.snapshots])

    def _with_outcome(self, incidents: list[Incident], outcome: Outcome, batch: int) -> list[Incident]:
        lr, options = self._machine.lr, self._options
        message = OutcomeMessage(
            outcome,
            batch,
            steps_since=self._policy.budgets.steps - outcome.suspicion.began,
            alarm=self._alarm,
            new_lr=lr.cap if lr.cap < math.inf else lr.scale * lr.scheduled,
            lr_scale=options.lr_scale,
            tokens_a_step=self._work.tokens_a_step,
            is_dry_run=options.dry_run,
        )
        if outcome.action is Action.ROLLBACK and outcome.restored and not options.dry_run:
            self._work.go_back_to(outcome.restored.work)
            self.is_step_kept = False
            self._schedule_snapshot()
        elif outcome.is_new_baseline:
            self._snapshot_due_at = self._quiet_from = 0
        return message.added_to(incidents)

    # Between steps

    @property
    def last_skipped_for(self) -> Cause | None:
        """None if the last step was taken."""
        return self._step.decision.cause if self._step and self._step.decision.action.abandons_step else None

    def describe_state(self) -> RestorePoint:
        budgets, curves, lr = self._policy.budgets, self._policy.curves, self._machine.lr
        return RestorePoint(
            step=budgets.steps,
            batch=self._train_state.batch,
            steps_taken=budgets.steps_taken,
            age=curves.age,
            level=curves.trend.level,
            lr=lr.current,
            peak_lr=lr.peak,
            is_settled=self._machine.is_settled,
            work=self._work.kept,
        )

    def recover(self, damage: Incident, batch: int) -> Incident:
        """For a state that was found not to be finite between steps."""
        outcome = self._machine.state_is_nonfinite(max(0, self._policy.run_length - self._train_state.batch))
        return self._with_outcome([damage], outcome, batch)[0]

    @property
    def wants_snapshot(self) -> bool:
        """It is put off while steps are skipped or spiking, so that it predates any trouble."""
        budgets, machine = self._policy.budgets, self._machine
        if not machine.can_roll_back or budgets.steps < self._snapshot_due_at:
            return False
        is_in_trouble = budgets.consecutive_skips or budgets.nonfinite_streak or machine.symptoms.is_far_up
        return budgets.steps >= self._quiet_from and not is_in_trouble

    def take_snapshot(self) -> None:
        """The caller has verified that the state is finite on every rank."""
        machine, point = self._machine, self.describe_state()
        if not machine.can_roll_back:
            return
        if self._has_stepped:
            self._snapshots.note_written_buffers(self._undo.saved_buffers)
        oldest_in_reach = machine.remedies.furthest_back + self._interval
        if machine.points.add_snapshot(point, self._options.rollback.snapshots, oldest_in_reach):
            self._snapshots.take(point, machine.points.snapshots)
            self._curves_at = {x: self._curves_at[x] for x in machine.points.snapshots if x is not point}
            self._curves_at[point] = self._policy.curves.state_dict(), self._signs.state_dict()
        self._schedule_snapshot()

    @property
    def _interval(self) -> int:
        rollback = self._options.rollback
        return min(rollback.interval, max(1, (rollback.max_steps_undone or 2 * rollback.interval) // 2))

    def _schedule_snapshot(self) -> None:
        """On a multiple of the interval, but not so soon that all the snapshots are of one moment."""
        half = self._interval // 2
        wait = half + self._interval - (self._train_state.batch + half) % self._interval
        self._snapshot_due_at = self._policy.budgets.steps + wait

    def _restore(self, point: RestorePoint) -> bool:
        if not self._snapshots.restore(point) or self._state_check.damage():  # no snapshot holds the frozen weights
            return False
        curves = self._policy.curves
        if point.path is None:
            curves.load_state_dict(self._curves_at[point][0])
            self._signs.load_state_dict(self._curves_at[point][1])
        else:
            curves.begin_again()
            curves.age = point.age
            self._signs.begin_again()
        self._probes.batches.forget_after(point.step)
        self._edits.reset()
        return True
