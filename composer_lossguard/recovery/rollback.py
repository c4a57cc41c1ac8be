"""Keeps the restore points and carries out a rollback. The four reasons for one each have a file of their own."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from composer_lossguard.core.policy import Decision, StepPolicy
from composer_lossguard.core.restore_points import RestorePoint, RestorePoints
from composer_lossguard.core.state_check import StateCheck
from composer_lossguard.learning_rate.backoff import LRBackoff
from composer_lossguard.libraries.train_state import TrainState
from composer_lossguard.recovery.memory import RecoveryMemory
from composer_lossguard.recovery.snapshot_schedule import SnapshotSchedule
from composer_lossguard.recovery.snapshots import Snapshots
from composer_lossguard.reporting.causes import Action
from composer_lossguard.reporting.incidents import Detail, Incident
from composer_lossguard.reporting.lost_work import LostWork
from composer_lossguard.stability.metrics import StabilityMetrics
from composer_lossguard.utils.text import counted

# The loss is calm while its level is less than this share above its best.
_CALM_SHARE = 0.1
# Damage within so many snapshot intervals of a rollback is the same damage again.
_REPEAT_INTERVALS = 2
# So many intervals of ordinary steps earn one rollback back. A shorter interval counts as `_SHORTEST_INTERVAL`.
_EARNING_INTERVALS = 10
_SHORTEST_INTERVAL = 10
# A cut has helped if the damage then takes this many times as long to come back.
_SLOWER_BY = 1.5


class LRCut(Enum):
    """Whether a rollback lowers the learning rate."""

    NEVER = auto()
    IF_REPEATED = auto()
    """Sudden damage may be a one-off, so the rate is blamed only when it comes back."""
    ALWAYS = auto()


@dataclass(frozen=True)
class RecoveryState:
    """Recovery's parts of the guard's stored state, which outlive a fit."""

    memory: RecoveryMemory
    points: RestorePoints
    lr: LRBackoff
    signs: StabilityMetrics
    work: LostWork


class Rollback:
    """Every method decides from numbers that all ranks share."""

    def __init__(
        self,
        train_state: TrainState,
        policy: StepPolicy,
        stored: RecoveryState,
        snapshots: Snapshots,
        state_check: StateCheck,
    ) -> None:
        self._train_state = train_state
        self._policy = policy
        self._options = policy.options.rollback
        self._budgets = policy.budgets
        self._curves = policy.curves
        self._stored = stored
        self._snapshots = snapshots
        self._state_check = state_check
        self.memory = stored.memory
        self.schedule = SnapshotSchedule(self._options, policy.budgets)
        self.is_on = self._options.max_rollbacks > 0
        self.lr_factor = self._options.lr_factor
        self.far_share = self._options.divergence_ratio - 1
        """The share by which a diverged loss is above its best."""
        if policy.options.divergence.action == "ignore":
            self.far_share = math.inf
        self.on_restore: list[Callable[[], None]] = []
        """Called after a rollback, to drop evidence about the weights that are gone."""
        self._curves_at: dict[RestorePoint, dict[str, Any]] = {}
        stored.points.snapshots.clear()  # Those of an earlier fit have been released.

    # The state of the run

    @property
    def is_loss_far(self) -> bool:
        """Whether the latest loss or the loss's level is far above its best."""
        trend = self._curves.trend
        return trend.has_risen(self.far_share) or trend.has_jumped(self.far_share)

    @property
    def is_loss_calm(self) -> bool:
        """Whether the loss is near its best."""
        return not self._curves.trend.has_risen(_CALM_SHARE) and not self.is_loss_far

    @property
    def is_repeat(self) -> bool:
        """Whether the last rollback is so recent that any damage now is the same damage again."""
        if self.memory.rolled_back_at is None:
            return False
        return self._budgets.steps - self.memory.rolled_back_at <= _REPEAT_INTERVALS * self._options.interval

    @property
    def is_stopped_dry_run(self) -> bool:
        """Whether this is a dry run past its first rollback. From there on, the real run would be another."""
        return self._policy.options.dry_run and self.memory.rolled_back_at is not None

    @property
    def steps_left(self) -> float:
        """The steps that follow the current one, or inf if the run's length is unknown."""
        return max(0, self._policy.run_length - self._train_state.batch - 1)

    def after_step(self, decision: Decision) -> None:
        """Count an ordinary step: it proves the restore points, and goes towards earning a rollback back."""
        memory = self.memory
        trend = self._curves.trend
        self.schedule.after_step(decision)
        if trend.has_level and not trend.has_risen(_CALM_SHARE):
            memory.calm_at = self._budgets.steps
        if decision.cause is not None or decision.overflow or self.is_loss_far:
            return
        self._stored.points.prove()
        memory.calm_steps += 1
        if memory.calm_steps >= _EARNING_INTERVALS * max(self._options.interval, _SHORTEST_INTERVAL):
            memory.calm_steps = 0
            memory.spent = max(0, memory.spent - 1)
            memory.excused_skips = 0

    # Restore points

    def describe_state(self) -> RestorePoint:
        """Return a restore point for the state between two steps."""
        stored = self._stored
        may_be_noise = self.memory.harder_since is not None
        return RestorePoint(
            step=self._budgets.steps,
            batch=self._train_state.batch,
            steps_taken=self._budgets.steps_taken,
            age=self._curves.age,
            level=self._curves.trend.level,
            lr=stored.lr.current,
            peak_lr=stored.lr.peak,
            is_settled=self.is_loss_calm and not stored.signs.are_rising and not may_be_noise,
            work=stored.work.kept,
        )

    def take_snapshot(self) -> None:
        """Copy the state to host memory. The caller has verified that it is finite on every rank."""
        points = self._stored.points
        point = self.describe_state()
        in_reach_until_next = self._oldest_in_reach + self.schedule.interval
        if points.add_snapshot(point, self._options.snapshots, in_reach_until_next):
            self._snapshots.take(point, points.snapshots)
            self._curves_at[point] = {"curves": self._curves.state_dict(), "signs": self._stored.signs.state_dict()}
            self._curves_at = {kept: self._curves_at[kept] for kept in points.snapshots}
        self.schedule.restart(self._train_state.batch)

    @property
    def _oldest_in_reach(self) -> float:
        """The least count of taken steps that a restore point may have, under `max_steps_undone`."""
        return self._budgets.steps_taken - (self._options.max_steps_undone or math.inf)

    def points(self, until_step: float = math.inf) -> list[RestorePoint]:
        """Return the restore points within reach that are not after this step, newest first."""
        if not self.is_on:
            return []
        return [point for point in self._stored.points.usable(self._oldest_in_reach) if point.step <= until_step]

    def settled_points(self, until_step: float = math.inf) -> list[RestorePoint]:
        """Return those from before any sign of trouble. Later weights fail again at any learning rate."""
        return [point for point in self.points(until_step) if point.is_settled]

    def steps_since(self, point: RestorePoint) -> int:
        """Return how many updates a rollback to this point would undo."""
        since_in_weights = self._curves.age - point.age
        since_taken = self._budgets.steps_taken - point.steps_taken
        return max(0, min(since_in_weights, since_taken))

    # Going back

    def roll_back(self, incident: Incident, batch: int, targets: Sequence[RestorePoint], cut: LRCut) -> Incident:
        """Restore the first of the targets that can be restored, and return the incident with the outcome.

        If there is no rollback, the incident's action is HALT and its reason says why.
        """
        obstacle = self._obstacle(cut)
        if obstacle is not None:
            return self.decide(incident, batch, Action.HALT, obstacle)
        for point in targets:
            steps_undone = self.steps_since(point)
            if self._policy.options.dry_run or self._restore(point):
                incident = self._record(incident, point, steps_undone, cut)
                return self.decide(incident, batch, Action.ROLLBACK)
            self._stored.points.give_up(point)
        return self.decide(incident, batch, Action.HALT, "there is no better snapshot or checkpoint to go back to")

    def decide(self, incident: Incident, batch: int, action: Action, reason: str = "") -> Incident:
        """Return the incident with this action. In a dry run it is only a warning of what would be done."""
        incident = incident.decided(batch, action, reason)
        if self._policy.options.dry_run and action is not Action.WARN:
            return replace(incident, action=Action.WARN, would=action)
        return incident

    def _obstacle(self, cut: LRCut) -> str | None:
        """Return why the run may not roll back, or None if it may. With rollback off there is nothing to explain."""
        if not self.is_on:
            return ""
        if self.memory.spent >= self._options.max_rollbacks:
            return f"no rollback is left, of {self._options.max_rollbacks}"
        if cut is LRCut.ALWAYS and self.is_repeat and self.memory.is_lr_cleared:
            return "neither a rollback nor a lower learning rate has helped"
        return None

    def _restore(self, point: RestorePoint) -> bool:
        """Put the training state and its curves back, and return whether that gave a finite state."""
        if not self._snapshots.restore(point):
            return False
        if self._state_check.damage():  # A frozen weight may be damaged, and no snapshot holds those.
            return False
        if point.path is None:
            self._curves.load_state_dict(self._curves_at[point]["curves"])
            self._stored.signs.load_state_dict(self._curves_at[point]["signs"])
        else:
            self._curves.begin_again()
            self._curves.age = point.age
            self._stored.signs.begin_again()
        return True

    def _record(self, incident: Incident, point: RestorePoint, steps_undone: int, cut: LRCut) -> Incident:
        """Adjust the learning rate, count the rollback, and return the incident with both in it."""
        stored = self._stored
        memory = self.memory
        detail: Detail = {"restored_batch": point.batch, "steps_undone": steps_undone}
        about_lr = self._adjust_lr(point, cut, detail)
        advice = f"{about_lr} {incident.advice}".strip()
        extent = f"to {point} ({_describe_work(steps_undone, stored.work.tokens_a_step)})"

        memory.spent += 1
        memory.calm_steps = 0
        memory.rolled_back_at = self._budgets.steps
        if not self._policy.options.dry_run:
            memory.rollbacks += 1
            memory.undone_steps += steps_undone
            memory.is_diverged = False
            stored.lr.peak = point.peak_lr
            stored.points.forget_after(point)
            stored.work.go_back_to(point.work)
            self._budgets.clear()
            self.schedule.restart(self._train_state.batch)
        for forget in self.on_restore:
            forget()
        return replace(incident.with_detail(detail), extent=extent, advice=advice)

    def _adjust_lr(self, point: RestorePoint, cut: LRCut, detail: Detail) -> str:
        """Lower the learning rate, or take back a cut that did not help. Return a sentence that says which."""
        memory = self.memory
        lr = self._stored.lr
        if not self.is_repeat:
            memory.steps_to_damage = 0
            memory.is_lr_cleared = False
            memory.cut_before = [lr.scale, lr.cap]
        blames_lr = cut is LRCut.ALWAYS or (cut is LRCut.IF_REPEATED and self.is_repeat)
        if not blames_lr or memory.is_lr_cleared or self._options.lr_factor == 1:
            return ""

        steps_to_damage = self._budgets.steps - max(point.step, memory.rolled_back_at or 0)
        if steps_to_damage < _SLOWER_BY * memory.steps_to_damage:
            memory.is_lr_cleared = True
            lr.set_cut(*memory.cut_before)
            return "A lower learning rate did not help, so it is not the cause, and the cut was taken back."
        memory.steps_to_damage = steps_to_damage

        lr_scale = self._policy.options.lr_scale
        old_rate = lr_scale * lr.after_warm_up
        detail["lowered_lr_from"] = old_rate
        if self._policy.options.dry_run:
            return f"The learning rate would be lowered from {old_rate:.3g}."
        lr.cut(self._options.lr_factor, point, self._policy.run_length)
        new_rate = lr_scale * lr.after_warm_up
        detail["lowered_lr_to"] = new_rate
        return f"The learning rate was lowered from {old_rate:.3g} to {new_rate:.3g}, with a warm-up."


def _describe_work(steps: int, tokens_a_step: float) -> str:
    """Return, say, "19 steps, about 18,356 tokens"."""
    words = counted(steps, "step")
    tokens = steps * tokens_a_step
    if tokens:
        words += f", about {tokens:,.0f} tokens"
    return words
