"""The state machine that decides on recovery. It is plain Python on numbers that all ranks share.

A symptom makes the run SUSPECT. One paired test then clears the weights or finds them damaged, and damage gets the
next remedy. states.py has the transitions, comparison.py the test, remedies.py the ladder and tuning.py the numbers.
"""

import math
from dataclasses import asdict, dataclass, replace

from composer_lossguard.monitors.signs import Signs
from composer_lossguard.recovery.comparison import Comparison
from composer_lossguard.recovery.lr_backoff import LRBackoff
from composer_lossguard.recovery.remedies import Remedies
from composer_lossguard.recovery.states import (
    TRANSITIONS,
    Blame,
    Outcome,
    RecoveryMemory,
    RecoveryState,
    Suspicion,
    Symptom,
    Trigger,
    Weights,
)
from composer_lossguard.recovery.tuning import TUNING
from composer_lossguard.reporting.causes import Action, Cause
from composer_lossguard.step.evidence import Decision, Evidence
from composer_lossguard.step.policy import StepPolicy
from composer_lossguard.step.restore_points import RestorePoint, RestorePoints
from composer_lossguard.step.trend import LEVEL_STEPS


@dataclass(frozen=True)
class StepResult:
    """What the machine is told of a step, after the policy has counted it."""

    evidence: Evidence
    decision: Decision
    scheduled_lr: float
    steps_left: float = math.inf
    has_labels: bool = False


class RecoveryMachine:
    """Without rollbacks it still follows the loss, to warn of a divergence and to keep the last good checkpoint."""

    weights: Weights

    def __init__(self, policy: StepPolicy, signs: Signs) -> None:
        self._options = options = policy.options
        self._budgets, self._curves, self._trend = policy.budgets, policy.curves, policy.curves.trend
        self._signs = signs
        self.memory, self.points, self.lr = RecoveryMemory(), RestorePoints(), LRBackoff()
        self.remedies = Remedies(policy, self.memory, self.points, self.lr)
        self.can_roll_back = options.rollback.max_rollbacks > 0
        self._far = math.inf if options.divergence.action == "ignore" else options.rollback.divergence_ratio - 1
        self._can_cut = self.can_roll_back and self._far < math.inf and options.rollback.lr_factor < 1
        self._tests_spikes = (
            self.can_roll_back or options.spikes.action == "skip" or options.divergence.action == "raise"
        )
        self.wants_probes = self._tests_spikes or self._far < math.inf
        self._lasting = TUNING.lasting_skipped_spikes if options.spikes.action == "skip" else TUNING.lasting_spikes

    @property
    def state(self) -> RecoveryState:
        return RecoveryState(self.memory.state)

    @property
    def is_far_up(self) -> bool:
        return self._trend.has_risen(self._far)

    @property
    def is_settled(self) -> bool:
        """Whether the weights, as they are now, could be trained on from at a lower learning rate."""
        return self.state is RecoveryState.HEALTHY and self._is_calm

    @property
    def _is_calm(self) -> bool:
        return not (self._signs.are_rising or self._trend.has_risen(TUNING.mild_rise, TUNING.rise_sigmas))

    @property
    def _pending(self) -> Suspicion | None:
        stored = self.memory.pending
        return Suspicion(**{**stored, "symptom": Symptom(stored["symptom"])}) if stored else None  # type: ignore[arg-type]

    def _move(self, trigger: Trigger, pending: Suspicion | None = None) -> None:
        self.memory.state = TRANSITIONS[self.state, trigger].value
        self.memory.pending = {**asdict(pending), "symptom": pending.symptom.value} if pending else None

    def after_step(self, step: StepResult) -> Outcome | None:
        self._follow(step)
        if step.decision.cause is Cause.NONFINITE_STATE:
            return self.state_is_nonfinite(step.steps_left)
        if step.decision.is_over_budget:
            return self._too_many_skips(step)
        outcome = self._investigate(step) if step.decision.is_sound else None
        is_undecided = outcome is None or outcome.action is Action.TAKE
        if is_undecided and self.memory.rollbacks and step.steps_left <= 1:
            gap = self.weights.gap_before_update()  # asked one step early too, so that the last has it
            return outcome if step.steps_left else self._check_final_weights(step, gap) or outcome
        return outcome

    def _investigate(self, step: StepResult) -> Outcome | None:
        if not (suspicion := self._symptom(step)):
            return None
        was_pending = self._pending
        self._move(Trigger.SYMPTOM, suspicion)
        if suspicion.symptom is Symptom.ODD_DATA_ENDED:
            return self._review_odd_data(suspicion, step)
        if (found := self._test(suspicion)) is None:
            return None
        if found.blame is Blame.DATA:
            return self._clear(found, was_pending)
        self.memory.next_test_at = self._budgets.steps + self._steps_between_tests(suspicion)
        found = replace(found, has_lr_evidence=self._has_lr_evidence(suspicion) or self._signs.are_rising)
        return self._act(found, step) if self._is_urgent(found, step) else found

    def _check_final_weights(self, step: StepResult, gap: float | None) -> Outcome | None:
        suspicion = Suspicion(Symptom.LAST_STEP, self._budgets.steps, self._trend.best, self._trend.level)
        if self._far == math.inf or not self._is_lower_loss_better(suspicion, step):
            return None
        for point in self.remedies.points_before(suspicion.began)[: TUNING.points_tried]:
            since = max(point.step, suspicion.began - TUNING.microbatches)
            paired = self._compare(since, point, math.nan if gap is None else gap)
            if paired and paired.is_worse and not paired.has_objective_changed:
                self._move(Trigger.SYMPTOM, suspicion)
                return self._remedy(Outcome(suspicion, Action.TAKE, Blame.WEIGHTS, paired, point), 0, Action.WARN)
        return None

    def state_is_nonfinite(self, steps_left: float) -> Outcome:
        suspicion = Suspicion(Symptom.NONFINITE_STATE, self._budgets.steps)
        self._move(Trigger.SYMPTOM, suspicion)
        return self._remedy(Outcome(suspicion, blame=Blame.WEIGHTS), steps_left, otherwise=Action.HALT)

    def _follow(self, step: StepResult) -> None:
        memory, steps, decision, peak = self.memory, self._budgets.steps, step.decision, self.lr.peak
        self.lr.advance(step.scheduled_lr)
        if self._curves.age > LEVEL_STEPS // 2 and self.lr.current > TUNING.lr_jump * peak:
            memory.lr_jumped_at = steps
        if self._is_calm:
            memory.calm_at, memory.calm_lr = steps, self.lr.current
        if memory.is_diverged and not self._trend.has_risen(self._far / 2, sigmas=1):
            memory.is_diverged = not self._trend.best < math.inf or memory.next_test_at > steps
        if self.state is RecoveryState.PROBATION and not self.remedies.is_in_probation(steps):
            self._move(Trigger.CLEARED)
        if decision.cause is None and not decision.overflow and not self.is_far_up:
            self.points.prove()
            memory.calm_steps += 1
            if memory.calm_steps >= TUNING.calm_intervals * max(self._options.rollback.interval, TUNING.calm_intervals):
                memory.calm_steps, memory.spent, memory.excused_skips = 0, max(0, memory.spent - 1), 0

    def _symptom(self, step: StepResult) -> Suspicion | None:
        memory, steps, trend, pending = self.memory, self._budgets.steps, self._trend, self._pending
        spike, episode = step.decision.loss_spike, self._curves.loss
        if self._options.dry_run and (memory.is_diverged or self.state is RecoveryState.PROBATION):
            return None  # the run that would have been rolled back is not this one
        if step.evidence.has_edited_weights and self._far < math.inf:
            memory.harmless_edits *= steps <= memory.edited_at + self._options.rollback.interval
            memory.edited_at = steps
            if memory.harmless_edits < TUNING.habitual_edits:
                return Suspicion(Symptom.WEIGHTS_EDITED, steps - 1, trend.level, step.evidence.loss)
        is_new_spike = (
            spike and not self._curves.is_known_source(spike) and episode.episode_length in (1, self._lasting)
        )
        if spike and is_new_spike and self._tests_spikes:
            return Suspicion(Symptom.LOSS_SPIKE, steps - episode.episode_age, spike.expected, spike.value)
        if pending and self.state is RecoveryState.ODD_DATA and self._has_odd_data_ended(pending, step):
            return replace(pending, symptom=Symptom.ODD_DATA_ENDED)
        if steps < memory.next_test_at and step.steps_left:
            return None
        can_cut = self._can_cut and memory.spent < self._options.rollback.max_rollbacks
        has_risen = self.is_far_up or (can_cut and trend.has_risen(TUNING.mild_rise, TUNING.rise_sigmas))
        if can_cut and self._signs.have_run_away:
            return Suspicion(Symptom.RUNAWAY_SIGN, steps, trend.best, trend.level)
        if pending and self.state is RecoveryState.SUSPECT and pending.symptom is not Symptom.RUNAWAY_SIGN:
            return replace(pending, level=trend.level)
        if has_risen:
            began = max(memory.calm_at - LEVEL_STEPS // 2, memory.baseline_at)  # the level lags by half its window
            return Suspicion(Symptom.LOSS_RISE, began, trend.best, trend.level)
        if self.state is RecoveryState.SUSPECT:
            self._move(Trigger.CLEARED)
        return None

    def _test(self, suspicion: Suspicion) -> Outcome | None:
        """Are the weights worse than they were? None if it takes another step to tell."""
        found, steps = Outcome(suspicion), self._budgets.steps
        if suspicion.symptom is Symptom.RUNAWAY_SIGN:  # with that much evidence, no progress is damage enough
            lookback = min(
                TUNING.stall_share * self._curves.age, (self._options.rollback.max_steps_undone or steps) / 2
            )
            compared = self.weights.compare(steps - math.ceil(lookback), None)
            return replace(
                found,
                blame=Blame.WEIGHTS if compared and not compared.is_better else Blame.UNKNOWN,
                comparison=compared,
            )
        if (compared := self.weights.compare(suspicion.began, None)) is None:
            return found
        points = self.remedies.points_before(suspicion.began)[: TUNING.points_tried]
        may_memorise = points and suspicion.symptom is Symptom.LOSS_RISE and compared.gap > TUNING.memorised
        if (gap := self.weights.gap_before_update() if may_memorise else math.nan) is None:
            return None
        # Loading earlier weights is left for when it looks as if they might be better.
        if compared.damage < TUNING.least_damage and compared.without_memorisation(gap) is compared:
            return replace(found, blame=Blame.DATA, comparison=compared)
        for point in points:
            if (paired := self._compare(suspicion.began, point, gap)) and paired.is_worse:
                is_sound = paired.is_worse_on_new and not paired.has_objective_changed
                if is_sound or suspicion.symptom is Symptom.WEIGHTS_EDITED:
                    return Outcome(suspicion, Action.TAKE, Blame.WEIGHTS, paired, point)
                return replace(found, blame=Blame.DATA, comparison=paired)
        is_damaged = (
            compared.is_worse
            and not compared.has_objective_changed
            and (not points or self._has_lr_evidence(suspicion))
        )
        return replace(found, blame=Blame.WEIGHTS if is_damaged else Blame.DATA, comparison=compared)

    def _compare(self, began: int, point: RestorePoint, gap_before_update: float) -> Comparison | None:
        paired = self.weights.compare(began, point)
        return paired and paired.without_memorisation(gap_before_update)

    def _has_lr_evidence(self, suspicion: Suspicion) -> bool:
        return self._signs.have_run_away or self.memory.lr_jumped_at >= max(0, suspicion.began - LEVEL_STEPS)

    def _is_far(self, found: Outcome) -> bool:
        suspicion = found.suspicion
        return suspicion.level - suspicion.expected >= self._far * self._trend.yardstick(suspicion.expected)

    def _steps_between_tests(self, suspicion: Suspicion) -> int:
        if suspicion.symptom is Symptom.RUNAWAY_SIGN:
            return max(TUNING.quiet_steps, self._curves.age // 10)
        return max(TUNING.patience, (self._budgets.steps - suspicion.began) // 2)

    def _is_urgent(self, found: Outcome, step: StepResult) -> bool:
        """Whether to act now. Mild damage is given time to heal, and what a higher learning rate explains is none."""
        symptom, compared = found.suspicion.symptom, found.comparison
        if found.blame is not Blame.WEIGHTS or compared is None:
            return symptom is Symptom.LOSS_RISE and self.is_far_up  # the probe failed
        if symptom in (Symptom.WEIGHTS_EDITED, Symptom.RUNAWAY_SIGN) or (
            self._is_far(found) and compared.damage > self._far / 2
        ):
            return True
        has_lasted = self._budgets.steps - found.suspicion.began >= TUNING.patience or not step.steps_left
        point = found.restored
        is_lr_higher = point is None or (point.age > 0 and self.lr.current > TUNING.higher_lr * point.lr)
        return self.can_roll_back and has_lasted and (compared.damage > TUNING.rise_with_lr or not is_lr_higher)

    def _is_lower_loss_better(self, suspicion: Suspicion, step: StepResult) -> bool:
        """A reinforcement learner's loss starts near 0, and may rise steadily as the policy improves."""
        began_above_zero = (self._trend.start or 0) > TUNING.mild_rise * abs(suspicion.expected)
        is_plain = began_above_zero and (step.has_labels or suspicion.symptom is Symptom.LOSS_SPIKE)
        return is_plain or self._trend.has_fallen or self._signs.have_run_away

    def _act(self, found: Outcome, step: StepResult) -> Outcome:
        suspicion, is_far = found.suspicion, self._is_far(found) and found.suspicion.symptom is not Symptom.RUNAWAY_SIGN
        otherwise = Action.WARN if is_far and not self.memory.is_diverged else Action.TAKE
        is_edit = suspicion.symptom is Symptom.WEIGHTS_EDITED
        if (
            self._far == math.inf
            or found.blame is Blame.UNKNOWN
            or not (is_edit or self._is_lower_loss_better(suspicion, step))
        ):
            return self._conclude(replace(found, action=otherwise, restored=None))
        if is_edit and suspicion.began == self.memory.rolled_back_at:  # made again at once, so it is meant
            return self._clear(replace(found, action=Action.WARN, restored=None), None)
        halts = is_far and (self.can_roll_back or self._options.divergence.action == "raise")
        return self._remedy(found, step.steps_left, Action.HALT if halts else otherwise)

    def _remedy(self, found: Outcome, steps_left: float, otherwise: Action) -> Outcome:
        done = self.remedies.apply(found, self._has_lr_evidence(found.suspicion), steps_left, self.weights)
        return self._conclude(done if done.action is Action.ROLLBACK else replace(done, action=otherwise))

    def _conclude(self, done: Outcome) -> Outcome:
        memory, steps, is_dry = self.memory, self._budgets.steps, self._options.dry_run
        if done.action is Action.ROLLBACK:
            self._move(Trigger.ROLLED_BACK)
            self._budgets.clear()
            memory.baseline_at, memory.lr_jumped_at, memory.next_test_at = steps, -1, 0
            memory.is_diverged = False
        elif done.action is Action.HALT and not is_dry:
            self._move(Trigger.NO_REMEDY)
        is_mended = done.action is Action.ROLLBACK and not is_dry
        if done.action is not Action.TAKE and not is_mended and self._is_far(done):
            memory.is_diverged, memory.next_test_at = True, steps + TUNING.patience
            self.points.unsettle_after(done.suspicion.began)
        return done

    def _clear(self, found: Outcome, was_pending: Suspicion | None) -> Outcome:
        """The weights are sound, so the loss has a new level: the data's, or a new objective's."""
        suspicion, curves = found.suspicion, self._curves
        if suspicion.symptom is Symptom.WEIGHTS_EDITED:
            self.memory.harmless_edits += 1
        is_single_spike = suspicion.symptom is Symptom.LOSS_SPIKE and curves.loss.episode_length == 1
        if is_single_spike:
            curves.note_source(suspicion.level)
        if is_single_spike or (suspicion.symptom is Symptom.WEIGHTS_EDITED and found.blame is Blame.DATA):
            if was_pending and was_pending.symptom is Symptom.ODD_DATA_ENDED:
                self._move(Trigger.HARDER_DATA, was_pending)
            else:
                self._move(Trigger.CLEARED)
            return found
        if steps_above := self._trend.steps_above(
            (suspicion.expected + max(self._trend.recent[-1:], default=math.inf)) / 2
        ):
            suspicion = replace(suspicion, began=max(suspicion.began, self._budgets.steps - steps_above))
        curves.accept_new_level()
        self.memory.baseline_at, self.memory.is_diverged = self._budgets.steps, False
        has_forgotten = found.comparison is not None and found.comparison.damage > self._far / 2
        if (self._is_far(found) or has_forgotten) and self.can_roll_back and found.blame is Blame.DATA:
            self.memory.next_test_at = self._budgets.steps + TUNING.microbatches
            self._move(Trigger.HARDER_DATA, replace(suspicion, symptom=Symptom.ODD_DATA_ENDED))
        else:
            self._move(Trigger.CLEARED)
        return replace(found, is_new_baseline=True)

    def _has_odd_data_ended(self, pending: Suspicion, step: StepResult) -> bool:
        recent, loss = self._trend.recent[:-1], step.evidence.loss
        has_dropped = (
            len(recent) >= LEVEL_STEPS // 2 and loss < min(recent) - TUNING.standard_errors * self._trend.noise
        )
        is_back = loss - pending.expected < self._far / 2 * self._trend.yardstick(pending.expected)
        # Weights that it has harmed may do no better on good data, so the loss need not show its end.
        is_due = self._budgets.steps >= self.memory.next_test_at or not step.steps_left
        return has_dropped or is_back or is_due or not self.remedies.points_before(pending.began + 1)

    def _review_odd_data(self, suspicion: Suspicion, step: StepResult) -> Outcome:
        """It is undone only if it did harm and taught nothing. No rule here knows what noise looks like."""
        found, steps = Outcome(suspicion, blame=Blame.DATA), self._budgets.steps
        self.memory.next_test_at = steps + max(TUNING.quiet_steps, (steps - suspicion.began) // 4)
        points = [x for x in self.remedies.points_before(steps) if x.is_settled][:1]
        if not points or self.weights.has_learnt_from(suspicion.began, steps - 1) is not False:
            self._move(Trigger.CLEARED)
            return found
        compared = self.weights.compare(suspicion.began, points[0])
        latest_is_worse = compared and compared.earlier_new and compared.current_new[-1] > compared.earlier_new[-1]
        if compared and (latest_is_worse or not step.steps_left) and compared.on_old_data().is_worse:
            harm = replace(found, comparison=compared.on_old_data(), restored=points[0])
            return self._remedy(harm, step.steps_left, Action.WARN)
        if latest_is_worse or compared is None:
            self._move(Trigger.CLEARED)
        else:  # the odd data has not ended after all
            self._move(Trigger.HARDER_DATA, suspicion)
        return found

    def _too_many_skips(self, step: StepResult) -> Outcome | None:
        """None if the run has no rollbacks, and so halts."""
        memory, budgets, cause = self.memory, self._budgets, step.decision.cause
        if not self.can_roll_back or self._options.dry_run or cause is None:
            return None
        suspicion = Suspicion(Symptom.TOO_MANY_SKIPS, budgets.trouble_began(self._options))
        self._move(Trigger.SYMPTOM, suspicion)
        points = self.remedies.points_before(suspicion.began)[: TUNING.points_tried]
        blame, point = self.weights.blame_for_nan(points) if cause.traits.is_nonfinite else (Blame.DATA, None)
        found = Outcome(suspicion, blame=blame, restored=point or next((x for x in points if x.is_proven), None))
        if blame is not Blame.DATA:
            return self._remedy(found, step.steps_left, otherwise=Action.HALT)
        # Such skips harm nothing, but a run whose data is all bad must not go on for ever.
        memory.excused_skips += len(budgets.budget_skips)
        if memory.excused_skips > self._options.skip_window / (1 if budgets.steps_taken else TUNING.calm_intervals):
            return self._conclude(replace(found, action=Action.HALT, restored=None))
        budgets.clear()
        self._move(Trigger.CLEARED)
        return replace(found, action=Action.SKIP, restored=None)
