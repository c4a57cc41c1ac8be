"""The third reason to roll back: a stability metric has run away, and the loss has stopped falling."""

from composer_lossguard.core.records import Step
from composer_lossguard.core.restore_points import RestorePoint
from composer_lossguard.curves.trend import Trend
from composer_lossguard.recovery.rollback import LRCut, Rollback
from composer_lossguard.reporting.causes import Action, Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.stability.metrics import StabilityMetrics

# The loss has stopped falling if its fall over this latest share of the weights' age is within its noise.
_STALL_SHARE = 0.25
# The steps that are undone may be at most this share of those that are left to make up for them.
_AFFORDABLE_SHARE = 0.5


class Runaway:
    """Goes back to before the metric began to grow, and lowers the learning rate.

    The weights still work, so this never halts a run, and it acts only while the rest of the run can catch up.
    """

    def __init__(self, trend: Trend, signs: StabilityMetrics, rollback: Rollback) -> None:
        self._trend = trend
        self._signs = signs
        self._rollback = rollback

    def after_step(self, step: Step, incidents: list[Incident]) -> list[Incident]:
        """Roll back if a metric has run away, the loss has stalled, and a settled restore point is near enough."""
        rollback = self._rollback
        if not (self._signs.have_run_away and step.decision.is_taken) or rollback.is_stopped_dry_run:
            return incidents
        if not self._signs.has_loss_stalled(_STALL_SHARE, self._trend.noise):
            return incidents
        targets = [point for point in rollback.settled_points() if self._can_catch_up_from(point)]
        if not targets:
            return incidents

        alarm = self._signs.runaway_alarm()
        incident = Incident(Cause.INSTABILITY, f"{alarm}, and the loss stopped falling", details=[alarm.detail()])
        incident = rollback.roll_back(incident, step.number, targets, LRCut.ALWAYS)
        if Action.ROLLBACK not in (incident.action, incident.would):
            return incidents
        # A warning about the same metric in this step would say that training goes on.
        others = [other for other in incidents if other.cause is not Cause.INSTABILITY]
        return [*others, incident]

    def _can_catch_up_from(self, point: RestorePoint) -> bool:
        """Return whether the rest of the run can make up for a rollback to this point, at the lower rate."""
        steps_left = self._rollback.steps_left
        steps_to_regain_loss = (self._signs.age_at_current_loss() - point.age) / self._rollback.lr_factor
        is_near = self._rollback.steps_since(point) <= _AFFORDABLE_SHARE * steps_left
        return is_near and steps_to_regain_loss <= steps_left
