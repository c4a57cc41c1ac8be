"""Between steps: checks that the state is finite before it is copied to a snapshot, saved, or left as the result."""

from collections.abc import Callable
from dataclasses import replace

from composer_lossguard.core.checkpoints import CheckpointKeeper
from composer_lossguard.core.guarded_step import report_or_halt
from composer_lossguard.core.policy import StepPolicy
from composer_lossguard.core.restore_points import RestorePoint, RestorePoints
from composer_lossguard.core.state_check import StateCheck
from composer_lossguard.libraries.ranks import Ranks
from composer_lossguard.libraries.train_state import TrainState
from composer_lossguard.recovery.manager import RecoveryManager
from composer_lossguard.recovery.snapshots import CheckpointLoader
from composer_lossguard.reporting.causes import Action
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.reporting.reporter import IncidentReporter


class StateVerifier:
    """For one `fit()`. A state that is not finite is rolled back, or halts the run."""

    def __init__(
        self,
        train_state: TrainState,
        ranks: Ranks,
        policy: StepPolicy,
        points: RestorePoints,
        recovery: RecoveryManager,
        state_check: StateCheck,
        checkpoints: CheckpointKeeper,
        loader: CheckpointLoader,
        reporter: IncidentReporter,
    ) -> None:
        self._train_state, self._ranks, self._budgets, self._points = train_state, ranks, policy.budgets, points
        self._recovery, self._state_check, self._checkpoints, self._loader = recovery, state_check, checkpoints, loader
        self._reporter = reporter
        self._buffers_bad_at: int | None = None

    def begin_fit(self, loaded: str | None) -> None:
        batch, points = self._train_state.batch, self._points
        # The run has rotated since it wrote this list, or has moved to another machine.
        if paths := [x.path for x in points.checkpoints if x.path and x.can_be_loaded]:
            points.forget_checkpoints(self._loader.missing(paths))
        if loaded and batch and not any(known.batch == batch for known in points.checkpoints):
            points.add_checkpoint(replace(self._recovery.rollback.describe_state(), path=loaded))
        self._checkpoints.begin_fit()
        if damage := self._state_check.damage():
            where = f" in the checkpoint {loaded}" if loaded else " before the first step"
            self._recover(replace(damage, text=damage.text + where), batch)
        self._recovery.take_snapshot()

    def end_batch(self) -> None:
        self._checkpoints.update_pins()
        is_due = self._recovery.wants_snapshot
        if (is_due or self._buffers_bad_at is not None) and self._verify() and self._recovery.wants_snapshot:
            self._recovery.take_snapshot()

    def admit_checkpoint(self, before_save: Callable[[], None]) -> RestorePoint | None:
        """Describes the state that is about to be saved, or gives None to keep it from being saved."""
        batch, budgets = self._train_state.batch, self._budgets
        has_state = any(optimizer.state for optimizer in self._train_state.optimizers)
        if budgets.steps and not budgets.steps_taken and not self._ranks.total(has_state):
            # torch would run a phantom optimizer step to fill it, or save what a sharded load rejects.
            self._reporter.note(f"the checkpoint at batch {batch} is left out, because no step has been taken yet")
            return None
        if not self._verify():
            self._reporter.note(f"the checkpoint at batch {batch} is left out, because the state is not finite")
            return None
        before_save()
        self._reporter.flush()
        return self._recovery.rollback.describe_state()

    def end_fit(self) -> None:
        """A run must not exit 0 with weights that the last step ruined, or having skipped most of its data."""
        self._verify(may_heal=False)
        budgets, memory = self._budgets, self._recovery.rollback.memory
        cause = self._recovery.last_skipped_for
        if cause and memory.excused_skips and budgets.steps_taken < budgets.skipped_total:
            text = f"{budgets.skipped_total} of the run's {budgets.steps} steps were skipped for bad data"
            report_or_halt(self._reporter, [Incident(cause, text).decided(self._train_state.batch - 1, Action.HALT)])
        if not (memory.is_diverged or budgets.consecutive_skips):
            self._points.prove()  # no step will be taken from the final checkpoint
            self._checkpoints.release_pins()

    def _verify(self, may_heal: bool = True) -> bool:
        """Whether the state is finite, after a rollback if it took one."""
        damage, taken = self._state_check.damage(), self._budgets.steps_taken
        if damage and may_heal and all("buffer" in detail["part"] for detail in damage.details):
            # Buffers get one step in which a forward pass may overwrite them.
            self._buffers_bad_at = taken if self._buffers_bad_at is None else self._buffers_bad_at
            if self._buffers_bad_at == taken:
                return False
        self._buffers_bad_at = None
        # Between steps the clock has moved on, and the damage belongs to the step before.
        return damage is None or self._recover(damage, max(0, self._train_state.batch - 1))

    def _recover(self, damage: Incident, batch: int) -> bool:
        incident = self._recovery.failures.undo_nonfinite_state(damage, batch)
        report_or_halt(self._reporter, [incident])
        return incident.action is Action.ROLLBACK
