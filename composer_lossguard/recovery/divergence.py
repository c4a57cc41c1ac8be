"""The second reason to roll back: the loss is `divergence_ratio` times its best, and earlier weights do better."""

from dataclasses import dataclass, field, replace

from composer_lossguard.core.policy import StepPolicy
from composer_lossguard.core.records import Step
from composer_lossguard.core.restore_points import RestorePoint
from composer_lossguard.recovery.comparison import Comparison
from composer_lossguard.recovery.reference import ReferenceMicrobatch
from composer_lossguard.recovery.rollback import LRCut, Rollback
from composer_lossguard.recovery.weight_probes import MICROBATCHES, ProbedMicrobatch, WeightProbes
from composer_lossguard.reporting.causes import Action, Cause
from composer_lossguard.reporting.incidents import Detail, Incident
from composer_lossguard.stability.metrics import StabilityMetrics
from composer_lossguard.utils.batches import token_ids

# So many far spikes in a row are a jump. One alone is a hard batch.
_JUMP_STEPS = 2
# A level that gets from calm to far in so few steps has jumped too.
_SUDDEN_STEPS = 4
# How many of the newest restore points are compared, besides the last settled one.
_POINTS_TRIED = 2
# The weights still cope with the old data if their loss on it has risen by less than this share.
_OLD_DATA_SHARE = 0.1

_HOW_TO_SWITCH_OFF = "If this loss is meant to rise, set divergence: ignore."


@dataclass
class _Suspicion:
    """A loss that is far above its best, and the evidence that has been gathered since."""

    began: int
    """The first step whose loss was far up."""
    best: float
    loss: float
    is_sudden: bool
    probed: list[ProbedMicrobatch] = field(default_factory=list)
    steps_probed: int = 0


class Divergence:
    """Rolls back, halts or warns if the weights are to blame for the loss, and else accepts its new level."""

    def __init__(
        self,
        policy: StepPolicy,
        signs: StabilityMetrics,
        rollback: Rollback,
        probes: WeightProbes,
        reference: ReferenceMicrobatch,
    ) -> None:
        self._policy = policy
        self._trend = policy.curves.trend
        self._signs = signs
        self._rollback = rollback
        self._memory = rollback.memory
        self._probes = probes
        self._reference = reference
        self._may_halt = rollback.is_on or policy.options.divergence.action == "raise"
        self._suspicion: _Suspicion | None = None
        self._far_spikes = 0
        rollback.on_restore.append(self._forget)
        if self._may_halt:
            self._memory.is_diverged = False  # An earlier fit may only have warned of it. This one tests it again.

    def _forget(self) -> None:
        self._suspicion = None
        self._far_spikes = 0

    def before_step(self, step: Step) -> None:
        """Under suspicion, probe the current weights on the step's first microbatch, before they have seen it."""
        suspicion = self._suspicion
        if suspicion is None:
            return
        suspicion.steps_probed += 1
        measured = self._probes.measure(self._probes.first_microbatch(step))
        if measured is not None:
            suspicion.probed.append(measured)

    def after_step(self, step: Step, incidents: list[Incident]) -> list[Incident]:
        """Raise a suspicion if the loss is far up, and settle one whose evidence is complete."""
        if not step.decision.is_sound:
            return incidents
        if self._memory.is_diverged:
            self._memory.is_diverged = not self._has_recovered()
            return incidents
        if self._suspicion is None and not self._rollback.is_stopped_dry_run:
            self._suspicion = self._suspect(step)
        suspicion = self._suspicion
        if suspicion is None:
            return incidents

        has_earlier_weights = bool(self._rollback.points(suspicion.began))
        needs_more_probes = suspicion.steps_probed < MICROBATCHES and self._rollback.steps_left > 0
        if has_earlier_weights and needs_more_probes:
            return incidents
        self._forget()
        incident = self._settle(suspicion, step)
        if incident is None:
            return incidents
        return [*incidents, incident]

    def _has_recovered(self) -> bool:
        """Return whether a diverged loss has come back over half of the way."""
        return self._trend.has_level and not self._trend.has_risen(self._rollback.far_share / 2, sigmas=1)

    def _suspect(self, step: Step) -> _Suspicion | None:
        """Return a suspicion if the loss has jumped, or if its level is far above its best."""
        trend = self._trend
        steps = self._policy.budgets.steps
        far_share = self._rollback.far_share
        spike = step.decision.loss_spike
        is_new_spike = spike is not None and not self._policy.curves.is_known_source(spike)
        if is_new_spike and trend.has_jumped(far_share):
            self._far_spikes += 1
        else:
            self._far_spikes = 0

        # The level lags. Waiting for it costs nothing if all that can follow is a warning.
        if self._may_halt and self._far_spikes >= _JUMP_STEPS:
            return _Suspicion(steps - self._far_spikes, trend.best, step.findings.evidence.loss, is_sudden=True)
        if trend.has_risen(far_share):
            halfway = (trend.best + trend.level) / 2
            is_sudden = steps - self._memory.calm_at <= _SUDDEN_STEPS
            return _Suspicion(steps - trend.steps_since_first_above(halfway), trend.best, trend.level, is_sudden)
        return None

    def _settle(self, suspicion: _Suspicion, step: Step) -> Incident | None:
        """Blame the weights or the data, act on that, and return what the user must be told."""
        is_loss_a_measure = self._is_loss_a_measure(suspicion, step)
        points = self._points_to_compare(suspicion)
        if is_loss_a_measure and points:
            # On much harder data, less trained weights win just by being less sure. So they must win on old data too.
            probed = suspicion.probed + self._reference.probe()
            for point in points:
                comparison = self._probes.compare(probed, point)
                if comparison is not None and comparison.is_worse_by(self._rollback.far_share / 2, self._trend):
                    return self._roll_back(suspicion, comparison, point, step.number)
        if points and self._memory.harder_since is None:
            self._memory.harder_since = suspicion.began  # The data is to blame, so it may be noise.
        if not self._rollback.is_loss_far:
            return None  # It has passed by itself.

        on_old_data = self._reference.compare()
        copes_with_old_data = on_old_data is not None and not on_old_data.is_worse_by(_OLD_DATA_SHARE, self._trend)
        no_point_is_better = is_loss_a_measure and bool(points)
        if copes_with_old_data or no_point_is_better:
            self._policy.curves.accept_new_level()  # The data or the objective has changed.
            return None

        self._memory.is_diverged = True
        if on_old_data is None or not is_loss_a_measure:
            return replace(self._describe(suspicion, "unknown"), batch=step.number)
        incident = self._describe(suspicion, "weights").with_detail(on_old_data.detail("weights", "old"))
        if self._may_halt:
            return self._rollback.roll_back(incident, step.number, [], LRCut.NEVER)
        return self._rollback.decide(incident, step.number, Action.WARN)

    def _is_loss_a_measure(self, suspicion: _Suspicion, step: Step) -> bool:
        """Return whether a lower loss means better weights. In reinforcement learning it may rise steadily from 0."""
        trend = self._trend
        if trend.has_fallen:
            return True
        has_labels = self._probes.mean_over_ranks([token_ids(step.batch, "labels") is not None])[0] > 0
        return trend.began_above_zero and (has_labels or suspicion.is_sudden)

    def _points_to_compare(self, suspicion: _Suspicion) -> list[RestorePoint]:
        """Return the newest restore points from before the suspicion, and the last settled one."""
        if not suspicion.probed:
            return []
        newest = self._rollback.points(suspicion.began)[:_POINTS_TRIED]
        last_settled = self._rollback.settled_points(suspicion.began)[:1]
        return newest + [point for point in last_settled if point not in newest]

    def _roll_back(self, suspicion: _Suspicion, comparison: Comparison, better: RestorePoint, batch: int) -> Incident:
        """Go back to the better weights. After a gradual rise, go back to before it, if there is time to catch up."""
        rollback = self._rollback
        targets = rollback.points(better.step)
        cut = LRCut.IF_REPEATED
        if not suspicion.is_sudden:
            cut = LRCut.ALWAYS
            settled = rollback.settled_points(better.step)[:1]
            if settled and rollback.steps_since(settled[0]) <= rollback.steps_left:
                targets = settled + [point for point in targets if point not in settled]

        incident = self._describe(suspicion, "weights").with_detail(comparison.detail("weights"))
        if rollback.is_repeat:
            incident = replace(incident, advice=_HOW_TO_SWITCH_OFF)
        self._memory.is_diverged = True  # A rollback clears this.
        return rollback.roll_back(incident, batch, targets, cut)

    def _describe(self, suspicion: _Suspicion, blame: str) -> Incident:
        """Return the incident for a loss that has diverged."""
        verb = "jumped" if suspicion.is_sudden else "rose"
        why = "because the weights got worse" if blame == "weights" else "and the data may be the cause"
        text = f"the loss {verb} from {suspicion.best:.4g} to {suspicion.loss:.4g}, {why}"
        detail: Detail = {"signal": "loss", "value": suspicion.loss, "expected": suspicion.best}
        if self._signs.are_rising:
            detail["lr_evidence"] = True
        return Incident(Cause.DIVERGENCE, text, details=[detail])
