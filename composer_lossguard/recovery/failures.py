"""The first reason to roll back: the state is not finite, or steps keep failing."""

import copy
from dataclasses import replace

from composer_lossguard.core.policy import StepPolicy
from composer_lossguard.core.records import MicrobatchPlan, Step
from composer_lossguard.core.restore_points import RestorePoint
from composer_lossguard.recovery.reference import ReferenceMicrobatch
from composer_lossguard.recovery.rollback import LRCut, Rollback
from composer_lossguard.recovery.snapshots import Snapshots
from composer_lossguard.replay.replayer import Replayer
from composer_lossguard.reporting.causes import Action, Cause
from composer_lossguard.reporting.incidents import Incident

# How many restore points a failing step is replayed with.
_POINTS_TRIED = 3
# A run that has never taken a step is excused this share of `skip_window`, and any other the whole of it.
_EXCUSED_BEFORE_FIRST_STEP = 0.1


class Failures:
    """Turns a halt into a rollback, or into one more skip if the data is at fault."""

    def __init__(
        self,
        policy: StepPolicy,
        rollback: Rollback,
        snapshots: Snapshots,
        replayer: Replayer,
        reference: ReferenceMicrobatch,
    ) -> None:
        self._policy = policy
        self._rollback = rollback
        self._snapshots = snapshots
        self._replayer = replayer
        self._reference = reference

    def after_step(self, step: Step, incidents: list[Incident]) -> list[Incident]:
        """Revise the incident that decided the step, which is the last, if it is about to halt the run."""
        decision = step.decision
        if decision.cause is Cause.NONFINITE_STATE:
            return [*incidents[:-1], self.undo_nonfinite_state(incidents[-1], step.number)]
        if decision.is_over_budget and self._rollback.is_on and not self._policy.options.dry_run:
            return [*incidents[:-1], self._handle_too_many_skips(step, incidents[-1])]
        return incidents

    def undo_nonfinite_state(self, incident: Incident, batch: int) -> Incident:
        """Roll back to the newest point. An update with a finite gradient writes no NaN, so the rate is kept."""
        return self._rollback.roll_back(incident, batch, self._rollback.points(), LRCut.NEVER)

    def _handle_too_many_skips(self, step: Step, incident: Incident) -> Incident:
        """Find out whether the weights or the data make the steps fail, and act on that."""
        if step.decision.cause is None or not step.decision.cause.traits.is_nonfinite:
            return self._excuse_skips(step, incident)  # No weights get through a bad token id or an empty batch.

        first_skip = self._policy.budgets.first_counted_skip(self._policy.options)
        points = self._rollback.points(first_skip)
        fails_again = self._fails(step, self._replayer.plan(step)) is True
        if fails_again:
            for index, point in enumerate(points[:_POINTS_TRIED]):
                if self._gets_through(step, point):
                    incident = _with_blame(incident, "weights")
                    return self._rollback.roll_back(incident, step.number, points[index:], LRCut.IF_REPEATED)

        if self._reference.data is None:
            is_data_at_fault = fails_again and bool(points)
        else:
            is_data_at_fault = self._gets_through_reference(step)
        if is_data_at_fault:
            return self._excuse_skips(step, incident)

        # Nothing gets through, as with a broken kernel. A rollback is all there is to try.
        proven = [point for point in points if point.is_proven]
        return self._rollback.roll_back(_with_blame(incident, "unknown"), step.number, proven or points, LRCut.NEVER)

    def _gets_through(self, step: Step, point: RestorePoint) -> bool:
        """Return whether the point's weights give a finite loss and gradient on the step's batch."""
        with self._snapshots.borrowed_weights(point) as is_loaded:
            return is_loaded and self._fails(step, self._replayer.plan(step)) is False

    def _gets_through_reference(self, step: Step) -> bool:
        """Return whether the current weights give a finite loss and gradient on data that they once trained on."""
        microbatch = copy.deepcopy(self._reference.data)
        earlier_step = Step(step.number, step.epoch, microbatch, microbatch, is_scaled=step.is_scaled)
        earlier_step.closure = step.closure
        return self._fails(earlier_step, MicrobatchPlan([microbatch])) is False

    def _fails(self, step: Step, plan: MicrobatchPlan) -> bool | None:
        """Run the passes again, and return whether they are non-finite, or None if they could not be run."""
        replay = self._replayer.run_aside("tell bad data from bad weights", step, plan)
        if replay is None:
            return None
        _, findings = replay
        return self._policy.is_nonfinite(findings.evidence)

    def _excuse_skips(self, step: Step, incident: Incident) -> Incident:
        """Take the skips off the budgets, since they harmed nothing. A run whose data is all bad still halts."""
        budgets = self._policy.budgets
        memory = self._rollback.memory
        incident = _with_blame(incident, "data")
        memory.excused_skips += len(budgets.budget_skips)
        allowed: float = self._policy.options.skip_window
        if budgets.steps_taken == 0:
            allowed *= _EXCUSED_BEFORE_FIRST_STEP
        if memory.excused_skips > allowed:
            return incident
        budgets.clear()
        return replace(incident, action=Action.SKIP, reason="the data is at fault and the weights are unharmed")


def _with_blame(incident: Incident, blame: str) -> Incident:
    return incident.with_detail({"blame": blame})
