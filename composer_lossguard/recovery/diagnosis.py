"""Are the weights or the data to blame for a symptom? This runs the probes, and changes nothing."""

import math

from composer_lossguard.recovery.remedies import Remedies
from composer_lossguard.recovery.states import Blame, Outcome, Probes, StepResult, Suspicion, Symptom
from composer_lossguard.recovery.symptoms import Symptoms
from composer_lossguard.recovery.tuning import TUNING
from composer_lossguard.step.policy import StepPolicy


class Diagnosis:
    """Where it finds damage, the outcome's `restored` is the newest restore point that is known to be better."""

    def __init__(self, policy: StepPolicy, symptoms: Symptoms, remedies: Remedies, probes: Probes) -> None:
        self._policy, self._symptoms, self._remedies, self._probes = policy, symptoms, remedies, probes

    def of(self, suspicion: Suspicion, step: StepResult) -> Outcome | None:
        """None if it takes another step to tell."""
        match suspicion.symptom:
            case Symptom.NONFINITE_STATE:
                return Outcome(suspicion, Blame.WEIGHTS)
            case Symptom.TOO_MANY_SKIPS:
                return self._of_skips(suspicion, step)
            case Symptom.RUNAWAY_SIGN:
                return self._of_runaway(suspicion)
            case Symptom.ODD_DATA_ENDED:
                return self._of_odd_data(suspicion, step)
        return self._paired_test(suspicion)

    def _paired_test(self, suspicion: Suspicion) -> Outcome | None:
        symptom, points = suspicion.symptom, self._remedies.points_before(suspicion.began)[: TUNING.points_tried]
        # The losses from training stand in for the earlier weights, until it looks as if those might be better.
        if (rough := self._probes.compare(suspicion.began, None)) is None:
            return Outcome(suspicion, Blame.UNKNOWN)
        may_memorise = points and symptom in (Symptom.LOSS_RISE, Symptom.LAST_STEP) and rough.gap > TUNING.memorised
        if (gap := self._probes.gap_before_update() if may_memorise else math.nan) is None:
            return None
        looks_sound = rough.damage < TUNING.least_damage and not rough.shows_memorisation(gap)
        if looks_sound and symptom is not Symptom.LAST_STEP:
            return Outcome(suspicion, Blame.DATA, rough)
        is_edit, is_in_doubt = symptom is Symptom.WEIGHTS_EDITED, False
        # After a long symptom nothing from before it is in reach, and the oldest point may still be better.
        for point in points or self._remedies.points_before(self._policy.budgets.steps)[-1:]:
            if (paired := self._probes.compare(suspicion.began, point)) is None:
                continue
            paired = paired.without_memorisation(gap)
            is_comparable = is_edit or paired.is_like_for_like
            if paired.is_worse:
                return Outcome(suspicion, Blame.WEIGHTS if is_comparable else Blame.DATA, paired, point)
            is_in_doubt |= is_comparable and paired.damage > TUNING.least_damage
        # No restore point is better. Either there is none, or too high a learning rate has harmed them too.
        is_damaged = rough.is_worse and not rough.has_objective_changed
        if is_damaged and (not points or self._symptoms.point_at_lr(suspicion)):
            return Outcome(suspicion, Blame.WEIGHTS, rough)
        # Damage that is still within the noise must not become the baseline that later damage is measured from.
        return Outcome(suspicion, Blame.UNKNOWN if is_in_doubt and not is_edit else Blame.DATA, rough)

    def _of_runaway(self, suspicion: Suspicion) -> Outcome:
        """With that much evidence, no progress is damage enough."""
        reach = self._policy.options.rollback.max_steps_undone or math.inf
        steps_back = math.ceil(min(TUNING.stall_share * self._policy.curves.age, reach / 2))
        compared = self._probes.compare(suspicion.began - steps_back, None)
        return Outcome(suspicion, Blame.WEIGHTS if compared and not compared.is_better else Blame.UNKNOWN, compared)

    def _of_odd_data(self, suspicion: Suspicion, step: StepResult) -> Outcome:
        """It is undone only if it did harm and taught nothing. No rule here knows what noise looks like."""
        steps, harmless = self._policy.budgets.steps, Outcome(suspicion, Blame.DATA)
        point = next((x for x in self._remedies.points_before(steps) if x.is_settled), None)
        if point is None or self._probes.has_learnt_from(suspicion.began, steps - 1) is not False:
            return harmless
        if (compared := self._probes.compare(suspicion.began, point)) is None:
            return harmless
        # While it goes on, the weights that were trained on it do better on the latest microbatch.
        has_ended = compared.earlier_new and compared.current_new[-1] > compared.earlier_new[-1]
        if step.steps_left and not has_ended:
            return Outcome(suspicion, Blame.UNKNOWN)
        on_old_data = compared.on_old_data()
        return Outcome(suspicion, Blame.WEIGHTS, on_old_data, point) if on_old_data.is_worse else harmless

    def _of_skips(self, suspicion: Suspicion, step: StepResult) -> Outcome:
        if not (step.decision.cause and step.decision.cause.traits.is_nonfinite):
            return Outcome(suspicion, Blame.DATA)
        points = self._remedies.points_before(suspicion.began)[: TUNING.points_tried]
        blame, point = self._probes.blame_for_nan(points)
        return Outcome(suspicion, blame, restored=point or next((x for x in points if x.is_proven), None))
