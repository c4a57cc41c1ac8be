"""The state machine that decides on recovery. It is plain Python on numbers that all ranks share.

A symptom (symptoms.py) makes the run SUSPECT. A test (diagnosis.py) then blames the data or the weights, and damaged
weights get the next remedy (remedies.py). states.py has the transitions, and tuning.py the numbers.
"""

import math
from dataclasses import replace

from composer_lossguard.monitors.signs import Signs
from composer_lossguard.recovery.diagnosis import Diagnosis
from composer_lossguard.recovery.lr_backoff import LRBackoff
from composer_lossguard.recovery.remedies import Remedies
from composer_lossguard.recovery.states import (
    TRANSITIONS,
    Blame,
    Outcome,
    Probes,
    RecoveryMemory,
    RecoveryState,
    Restore,
    StepResult,
    Suspicion,
    Symptom,
    Trigger,
)
from composer_lossguard.recovery.symptoms import Symptoms
from composer_lossguard.recovery.tuning import TUNING
from composer_lossguard.reporting.causes import Action
from composer_lossguard.step.policy import StepPolicy
from composer_lossguard.step.restore_points import RestorePoints

_CANNOT_TRAIN_ON = (Symptom.NONFINITE_STATE, Symptom.TOO_MANY_SKIPS)
_IN_THE_LOSS = (Symptom.WEIGHTS_EDITED, Symptom.LOSS_SPIKE, Symptom.LOSS_RISE)


class RecoveryMachine:
    """Without rollbacks it still follows the loss, to warn of a divergence and to keep the last good checkpoint."""

    _probes: Probes
    _restore: Restore

    def __init__(self, policy: StepPolicy, signs: Signs) -> None:
        self._policy, self._options, self._signs = policy, policy.options, signs
        self._budgets, self._curves, self._trend = policy.budgets, policy.curves, policy.curves.trend
        self.memory, self.points, self.lr = RecoveryMemory(), RestorePoints(), LRBackoff()
        self.symptoms = Symptoms(policy, signs, self.memory, self.lr)
        self.remedies = Remedies(policy, self.memory, self.points, self.lr)
        self.can_roll_back = policy.options.rollback.max_rollbacks > 0

    @property
    def state(self) -> RecoveryState:
        return RecoveryState(self.memory.state)

    @property
    def is_settled(self) -> bool:
        """Whether the weights, as they are now, could be trained on from at a lower learning rate."""
        return self.state is RecoveryState.HEALTHY and self.symptoms.is_calm

    def _move(self, trigger: Trigger, pending: Suspicion | None = None) -> None:
        self.memory.state, self.memory.suspicion = TRANSITIONS[self.state, trigger].value, pending

    def begin_fit(self, probes: Probes, restore: Restore) -> None:
        self._probes, self._restore = probes, restore
        self.points.snapshots.clear()  # those of an earlier fit are gone
        if self.state is RecoveryState.HALTED:
            self._move(Trigger.NEW_FIT)

    def after_step(self, step: StepResult) -> Outcome | None:
        self._follow(step)
        # After the rollback that a dry run would have made, the real run would no longer be this one.
        has_parted = self._options.dry_run and (self.memory.is_diverged or self.state is RecoveryState.PROBATION)
        suspicion = self.symptoms.of_bad_step(step)
        if step.decision.is_sound and not has_parted:
            suspicion = self.symptoms.of_sound_step(step, self.memory.suspicion)
        outcome = self._investigate(suspicion, step) if suspicion else None
        is_open = not step.decision.is_over_budget and (outcome is None or outcome.action is Action.TAKE)
        if is_open and (suspicion := self.symptoms.of_last_step(step)):
            return self._investigate(suspicion, step)
        return outcome

    def state_is_nonfinite(self, steps_left: float) -> Outcome:
        """For a state that was found so between two steps."""
        suspicion = Suspicion(Symptom.NONFINITE_STATE, self._budgets.steps)
        self._move(Trigger.SYMPTOM, suspicion)
        return self._remedy(Outcome(suspicion, Blame.WEIGHTS), steps_left)

    def _follow(self, step: StepResult) -> None:
        earlier_peak_lr = self.lr.peak
        self.lr.advance(step.evidence.scheduled_lr, step.steps_left)
        self.symptoms.follow(earlier_peak_lr)
        if self.state is RecoveryState.PROBATION and not self.remedies.is_in_probation(self._budgets.steps):
            self._move(Trigger.CLEARED)
        if step.decision.cause is None and not step.decision.overflow and not self.symptoms.is_far_up:
            self.points.prove()
            self.remedies.count_calm_step()

    def _investigate(self, suspicion: Suspicion, step: StepResult) -> Outcome | None:
        odd_data = self.memory.suspicion if self.state is RecoveryState.ODD_DATA else None
        self._move(Trigger.SYMPTOM, suspicion)
        found = Diagnosis(self._policy, self.symptoms, self.remedies, self._probes).of(suspicion, step)
        if found is None:
            return None
        if found.blame is Blame.DATA and suspicion.symptom is Symptom.TOO_MANY_SKIPS:
            return self._excuse_skips(found)
        if found.blame is Blame.DATA:
            return self._clear(found, odd_data)
        self.memory.next_test_at = self._budgets.steps + self._steps_to_next_test(suspicion)
        found = replace(found, has_lr_evidence=self.symptoms.point_at_lr(suspicion) or self._signs.are_rising)
        if not self._is_urgent(found, step):
            return self._conclude(found, Action.TAKE)
        if suspicion.symptom is Symptom.WEIGHTS_EDITED and suspicion.began == self.memory.rolled_back_at:
            return self._start_new_baseline(replace(found, action=Action.WARN, restored=None))  # so it is meant
        if not self._may_act(found, step):
            return self._conclude(found, Action.WARN if self._is_unreported_divergence(suspicion) else Action.TAKE)
        return self._remedy(found, step.steps_left)

    def _steps_to_next_test(self, suspicion: Suspicion) -> int:
        """They grow with the time that has passed, so that a long suspicion costs few probes."""
        elapsed = self._budgets.steps - suspicion.began
        if suspicion.symptom in _IN_THE_LOSS:
            return max(TUNING.patience, elapsed // 2)
        is_sign = suspicion.symptom is Symptom.RUNAWAY_SIGN
        return max(TUNING.quiet_steps, self._curves.age // 10 if is_sign else elapsed // 4)

    def _is_urgent(self, found: Outcome, step: StepResult) -> bool:
        """Mild damage is given time to heal, and what a higher learning rate explains is none."""
        suspicion, compared, point = found.suspicion, found.comparison, found.restored
        if suspicion.symptom in _CANNOT_TRAIN_ON:
            return True
        if found.blame is Blame.UNKNOWN or compared is None:
            return suspicion.symptom is Symptom.LOSS_RISE and self.symptoms.is_far_up
        if suspicion.symptom not in (Symptom.LOSS_SPIKE, Symptom.LOSS_RISE):
            return True
        if self.symptoms.is_far(suspicion) and compared.damage > self.symptoms.far_rise / 2:
            return True
        has_lasted = self._budgets.steps - suspicion.began >= TUNING.patience or not step.steps_left
        is_lr_higher = point is None or (point.age > 0 and self.lr.current > TUNING.higher_lr * point.lr)
        return self.can_roll_back and has_lasted and (compared.damage > TUNING.rise_with_lr or not is_lr_higher)

    def _may_act(self, found: Outcome, step: StepResult) -> bool:
        """Only where lower loss means better weights. In reinforcement learning it may rise steadily from 0."""
        symptom, trend = found.suspicion.symptom, self._trend
        if symptom in (*_CANNOT_TRAIN_ON, Symptom.ODD_DATA_ENDED):
            return True
        began_above_zero = (trend.start or 0) > TUNING.mild_rise * abs(found.suspicion.expected)
        is_ordinary_loss = trend.has_fallen or (began_above_zero and (step.has_labels or symptom is Symptom.LOSS_SPIKE))
        is_sure = is_ordinary_loss or symptom is Symptom.WEIGHTS_EDITED or self._signs.have_run_away
        return is_sure and found.blame is Blame.WEIGHTS and self.symptoms.watches_loss

    def _is_unreported_divergence(self, suspicion: Suspicion) -> bool:
        """Whether the loss has diverged, and the user has not been told."""
        return suspicion.symptom in _IN_THE_LOSS and self.symptoms.is_far(suspicion) and not self.memory.is_diverged

    def _remedy(self, found: Outcome, steps_left: float) -> Outcome:
        suspicion = found.suspicion
        done = self.remedies.apply(found, self.symptoms.point_at_lr(suspicion), steps_left, self._restore)
        if done.action is Action.ROLLBACK:
            return self._conclude(done, Action.ROLLBACK)
        may_halt = self.can_roll_back or self._options.divergence.action == "raise"
        has_diverged = suspicion.symptom in _IN_THE_LOSS and self.symptoms.is_far(suspicion)
        if suspicion.symptom in _CANNOT_TRAIN_ON or (has_diverged and may_halt):
            return self._conclude(done, Action.HALT)
        is_told = self._is_unreported_divergence(suspicion) or suspicion.symptom in (
            Symptom.ODD_DATA_ENDED,
            Symptom.LAST_STEP,
        )
        return self._conclude(done, Action.WARN if is_told else Action.TAKE)

    def _conclude(self, found: Outcome, action: Action) -> Outcome:
        """For weights that have not been cleared."""
        memory, suspicion, steps, is_dry = self.memory, found.suspicion, self._budgets.steps, self._options.dry_run
        if action is Action.ROLLBACK:
            self._move(Trigger.ROLLED_BACK)
            self._budgets.clear()
            memory.baseline_at, memory.lr_jumped_at, memory.next_test_at, memory.is_diverged = steps, -1, 0, False
        elif action is Action.HALT and not is_dry:
            self._move(Trigger.NO_REMEDY)
        elif suspicion.symptom is Symptom.ODD_DATA_ENDED and found.blame is Blame.UNKNOWN:
            self._move(Trigger.HARDER_DATA, suspicion)
        elif suspicion.symptom not in _IN_THE_LOSS:  # those alone stay SUSPECT, and are tested again
            self._move(Trigger.CLEARED)
        is_unfixed = action is not Action.TAKE and (action is not Action.ROLLBACK or is_dry)
        if is_unfixed and self.symptoms.is_far(suspicion):
            memory.is_diverged, memory.next_test_at = True, steps + TUNING.patience
        if memory.is_diverged or self.state is RecoveryState.SUSPECT:
            self.points.unsettle_after(suspicion.began)
        return replace(found, action=action, restored=found.restored if action is Action.ROLLBACK else None)

    def _clear(self, found: Outcome, odd_data: Suspicion | None) -> Outcome:
        """The weights are sound. One edit or one hard batch changes nothing, and what lasts is the loss's new level."""
        found, symptom = replace(found, restored=None), found.suspicion.symptom
        if symptom is Symptom.WEIGHTS_EDITED:
            self.memory.harmless_edits += 1
        elif symptom is Symptom.LOSS_SPIKE and self._curves.loss.episode_length == 1:
            self._curves.note_source(found.suspicion.level)
        elif symptom in _IN_THE_LOSS:
            return self._start_new_baseline(found)
        if odd_data and symptom in _IN_THE_LOSS:
            self._move(Trigger.HARDER_DATA, odd_data)
        else:
            self._move(Trigger.CLEARED)
        return found

    def _start_new_baseline(self, found: Outcome) -> Outcome:
        suspicion, memory, steps = found.suspicion, self.memory, self._budgets.steps
        halfway = (suspicion.expected + max(self._trend.recent[-1:], default=math.inf)) / 2
        began = max(suspicion.began, steps - (self._trend.steps_above(halfway) or steps))
        self._curves.accept_new_level()
        memory.baseline_at, memory.is_diverged = steps, False
        has_forgotten = found.comparison is not None and found.comparison.damage > self.symptoms.far_rise / 2
        if self.can_roll_back and found.blame is Blame.DATA and (self.symptoms.is_far(suspicion) or has_forgotten):
            memory.next_test_at = steps + TUNING.microbatches
            self._move(Trigger.HARDER_DATA, replace(suspicion, symptom=Symptom.ODD_DATA_ENDED, began=began))
        else:
            self._move(Trigger.CLEARED)
        return replace(found, is_new_baseline=True)

    def _excuse_skips(self, found: Outcome) -> Outcome:
        """Skips for bad data harm nothing, but a run whose data is all bad must not go on for ever."""
        budgets, memory = self._budgets, self.memory
        memory.excused_skips += len(budgets.budget_skips)
        if memory.excused_skips > self._options.skip_window / (1 if budgets.steps_taken else TUNING.calm_intervals):
            return self._conclude(found, Action.HALT)
        budgets.clear()
        self._move(Trigger.CLEARED)
        return replace(found, action=Action.SKIP, restored=None)
