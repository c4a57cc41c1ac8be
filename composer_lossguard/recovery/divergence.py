"""The second reason to roll back: the loss is `divergence_ratio` times its best, and earlier weights do better."""

from dataclasses import replace

from composer_lossguard.checks.comparison import Comparison
from composer_lossguard.checks.curves import CurveTracker
from composer_lossguard.checks.divergence import Divergence, Suspicion
from composer_lossguard.checks.reference import ReferenceMicrobatch
from composer_lossguard.checks.stability_metrics import StabilityMetrics
from composer_lossguard.checks.weight_probes import WeightProbes
from composer_lossguard.recovery.earlier_states import EarlierStates
from composer_lossguard.recovery.finding import Finding, LRCut
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.step.feature import Run
from composer_lossguard.step.records import Step
from composer_lossguard.step.restore_points import RestorePoint

# How many of the newest restore points are compared, besides the last stable one.
_POINTS_TRIED = 2

_HOW_TO_SWITCH_OFF = "If this loss is meant to rise, set divergence: ignore."


class DivergenceRollback(Divergence):
    """Settles a suspicion by comparing the current weights with earlier ones, on new microbatches and one old one."""

    def __init__(
        self,
        run: Run,
        tracker: CurveTracker,
        probes: WeightProbes,
        reference: ReferenceMicrobatch,
        metrics: StabilityMetrics,
        earlier: EarlierStates,
    ) -> None:
        super().__init__(run, tracker, probes, reference, metrics)
        self._earlier = earlier

    def start_afresh(self) -> None:
        """Forget the evidence against the weights that a rollback has replaced."""
        self._drop_suspicion()
        if not self._run.options.dry_run:
            self._set_diverged(False)

    def _suspect(self, step: Step) -> Suspicion | None:
        if self._earlier.is_stopped_dry_run:
            return None
        return super()._suspect(step)

    def _needs_more_evidence(self, suspicion: Suspicion) -> bool:
        has_earlier_weights = bool(self._earlier.points(suspicion.began))
        return has_earlier_weights or super()._needs_more_evidence(suspicion)

    def _settle(self, suspicion: Suspicion, step: Step) -> list[Incident]:
        """Ask for a rollback if a restore point does better than the current weights, and otherwise blame the data."""
        points = self._points_to_compare(suspicion)
        is_probe_untrusted = bool(suspicion.probed) and not suspicion.is_probe_faithful
        if not points or is_probe_untrusted or not self._is_loss_a_measure(suspicion, step):
            return super()._settle(suspicion, step)

        # On much harder data, less trained weights win just by being less sure. So they must win on old data too.
        probed = suspicion.probed + self._reference.probe()
        if not probed:
            return super()._settle(suspicion, step)
        half_of_divergence_share = self._tracker.divergence_share / 2
        has_compared = False
        for point in points:
            comparison = self._earlier.compare(probed, point)
            if comparison is None:
                continue
            has_compared = True
            if comparison.is_worse_by(half_of_divergence_share, self._trend):
                return [self._finding(suspicion, comparison, point, step.number)]
        if not has_compared:  # Points that cannot be loaded say nothing in favour of the current weights.
            return super()._settle(suspicion, step)

        if not self._tracker.has_loss_diverged:
            return []
        return self._blame_data(suspicion, step)

    def _without_earlier_weights(self, incident: Incident, batch: int) -> Incident:
        """Return a finding with nowhere to go back to, for which `Recovery` halts the run."""
        return Finding.of(replace(incident, batch=batch), targets=[], cut=LRCut.NEVER)

    def _points_to_compare(self, suspicion: Suspicion) -> list[RestorePoint]:
        """Return the newest restore points from before the suspicion, and the last stable one."""
        newest = self._earlier.points(suspicion.began)[:_POINTS_TRIED]
        last_stable = self._earlier.stable_points(suspicion.began)[:1]
        return newest + [point for point in last_stable if point not in newest]

    def _finding(self, suspicion: Suspicion, comparison: Comparison, better: RestorePoint, batch: int) -> Finding:
        """Ask for the better weights. After a gradual rise, ask for some from before it, if the run can catch up."""
        earlier = self._earlier
        targets = earlier.points(better.step)
        cut = LRCut.IF_REPEATED
        if not suspicion.is_sudden:
            cut = LRCut.ALWAYS
            stable = earlier.stable_points(better.step)[:1]
            if stable and earlier.steps_since(stable[0]) <= self._run.steps_left:
                targets = stable + [point for point in targets if point not in stable]

        incident = self._blame_weights(suspicion, comparison.detail("weights"))
        self._set_diverged(True)  # A rollback clears this.
        return replace(Finding.of(incident, targets, cut), batch=batch, advice_if_repeated=_HOW_TO_SWITCH_OFF)
