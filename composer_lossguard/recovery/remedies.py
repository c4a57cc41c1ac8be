"""The ladder of remedies: roll back; go further back and lower the learning rate, if updates are to blame; stop."""

import math
from dataclasses import replace

from composer_lossguard.recovery.lr_backoff import LRBackoff
from composer_lossguard.recovery.states import Outcome, RecoveryMemory, Restore, Symptom
from composer_lossguard.recovery.tuning import TUNING
from composer_lossguard.reporting.causes import Action
from composer_lossguard.step.policy import StepPolicy
from composer_lossguard.step.restore_points import RestorePoint, RestorePoints

_GRADUAL = (Symptom.LOSS_RISE, Symptom.RUNAWAY_SIGN)
_NOT_BY_UPDATES = (Symptom.WEIGHTS_EDITED, Symptom.ODD_DATA_ENDED, Symptom.LAST_STEP)


class Remedies:
    """Chooses and carries out a rollback, once the machine has found the weights damaged."""

    def __init__(self, policy: StepPolicy, memory: RecoveryMemory, points: RestorePoints, lr: LRBackoff) -> None:
        self._policy, self._budgets, self._options = policy, policy.budgets, policy.options.rollback
        self._memory, self._points, self._lr = memory, points, lr

    @property
    def furthest_back(self) -> float:
        """The least count of taken steps that a restore point may have."""
        return self._budgets.steps_taken - (self._options.max_steps_undone or math.inf)

    def points_before(self, step: int) -> list[RestorePoint]:
        """From the newest back."""
        usable = self._points.usable(self.furthest_back) if self._options.max_rollbacks else []
        return [point for point in usable if point.step <= step]

    def is_in_probation(self, step: int) -> bool:
        at = self._memory.rolled_back_at
        return at is not None and step <= at + TUNING.probation_intervals * self._options.interval

    def count_calm_step(self) -> None:
        memory = self._memory
        memory.calm_steps += 1
        if memory.calm_steps >= TUNING.calm_intervals * max(self._options.interval, TUNING.calm_intervals):
            memory.calm_steps, memory.spent, memory.excused_skips = 0, max(0, memory.spent - 1), 0

    def lift_cuts(self) -> None:
        """For `keep_cut: false`."""
        self._lr.set_cut()
        self._memory.cut_before = [self._lr.scale, self._lr.cap]

    def apply(self, found: Outcome, has_lr_evidence: bool, steps_left: float, restore: Restore) -> Outcome:
        """`found` with a rollback, or the reason for none. `found.restored` is the newest point known to be good."""
        memory, suspicion, limit = self._memory, found.suspicion, self._options.max_rollbacks
        if memory.spent >= limit:
            return replace(found, restored=None, reason=f"no rollback is left, of {limit}" if limit else "")
        is_repeat = self.is_in_probation(suspicion.began)
        is_proven = suspicion.symptom not in _NOT_BY_UPDATES and (has_lr_evidence or suspicion.symptom in _GRADUAL)
        # An update with a finite gradient does not write a NaN, but a loss spike that keeps coming back is the rate's.
        by_updates = is_proven or (is_repeat and suspicion.symptom in (Symptom.LOSS_SPIKE, Symptom.TOO_MANY_SKIPS))
        if is_proven and is_repeat and memory.is_lr_cleared:
            return replace(found, restored=None, reason="neither a rollback nor a lower learning rate has helped")
        for point in self._targets(found, by_updates, is_repeat, steps_left):
            undone = min(self._policy.curves.age - point.age, self._budgets.steps_taken - point.steps_taken)
            failing_lr = self._lr.current
            if self._policy.options.dry_run or restore(point):
                done = replace(found, action=Action.ROLLBACK, restored=point, steps_undone=max(0, undone))
                return self._remember(done, failing_lr, by_updates, is_proven, is_repeat)
            self._points.give_up(point)
        return replace(found, restored=None, reason="there is no better snapshot or checkpoint to go back to")

    def _targets(self, found: Outcome, by_updates: bool, is_repeat: bool, steps_left: float) -> list[RestorePoint]:
        """Best first."""
        suspicion, good = found.suspicion, found.restored
        points = self.points_before(good.step if good else suspicion.began)
        if not by_updates or not points:
            return points
        # Weights from after the loss or a sign began to rise fail again at any learning rate.
        sound = [x for x in points if x.is_settled and not (is_repeat and x.step >= self._memory.restored_step)]
        sound = sound or [x for x in points if x.is_settled] or points[-1:]
        if steps_left >= self._policy.curves.age - sound[0].age:
            return sound + [x for x in points if x not in sound]
        # With no time to train those steps again, the run ends with about the weights that it goes back to.
        by_loss = sorted(points, key=lambda x: math.inf if math.isnan(x.level) else x.level)
        has_only_stalled = found.comparison is not None and not found.comparison.is_worse
        return [x for x in by_loss if x.level < suspicion.level or not has_only_stalled]

    def _remember(
        self, done: Outcome, failing_lr: float, by_updates: bool, is_proven: bool, is_repeat: bool
    ) -> Outcome:
        memory, lr, point, steps = self._memory, self._lr, done.restored, self._budgets.steps
        assert point is not None
        if not is_repeat:
            memory.steps_to_damage, memory.futile_cuts, memory.is_lr_cleared = 0, 0, False
            memory.cut_before = [lr.scale, lr.cap]
        took = steps - max(point.step, memory.rolled_back_at or 0)
        if by_updates and took < TUNING.slower_by * memory.steps_to_damage:
            memory.futile_cuts += 1 if is_proven else TUNING.futile_cuts
        if memory.futile_cuts >= TUNING.futile_cuts and not memory.is_lr_cleared:
            memory.is_lr_cleared, done = True, replace(done, took_cuts_back=True)
            lr.set_cut(*memory.cut_before)
        elif by_updates and not memory.is_lr_cleared and self._options.lr_factor < 1:
            done, memory.steps_to_damage = replace(done, lowered_lr_from=failing_lr), took
            if not self._policy.options.dry_run:
                factor = self._options.lr_factor
                # The damage began at the last calm step's rate, unless that was too early in a warm-up to tell.
                too_high = max(min(memory.calm_lr, failing_lr), factor**2 * failing_lr) if is_proven else None
                lr.cut(factor, too_high, point, self._policy.run_length)
        memory.spent, memory.calm_steps = memory.spent + 1, 0
        memory.rolled_back_at, memory.restored_step = steps, point.step
        if not self._policy.options.dry_run:
            memory.rollbacks, memory.undone_steps = memory.rollbacks + 1, memory.undone_steps + done.steps_undone
            lr.peak = point.peak_lr
            self._points.forget_after(point)
        return done
