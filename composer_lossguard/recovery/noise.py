"""The fourth reason to roll back: a stretch of noise has ended, and it did harm and taught nothing."""

from collections.abc import Iterable
from dataclasses import dataclass

from composer_lossguard.core.feature import Feature, Run
from composer_lossguard.core.records import Step
from composer_lossguard.core.restore_points import RestorePoint
from composer_lossguard.curves.tracker import CurveTracker
from composer_lossguard.divergence.weight_probes import MICROBATCHES, ProbedMicrobatch, WeightProbes
from composer_lossguard.recovery.rollback import LRCut, Rollback
from composer_lossguard.reporting.causes import Action, Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.reporting.stored_state import Stored

# Text is noise unless the loss on it is this share lower than on tokens that are drawn at random from it.
_LEARNT_SHARE = 0.05
# Noise has done harm if the loss on the data that follows is this share above that of the weights from before it.
_HARM_SHARE = 0.1


@dataclass
class NoiseMemory(Stored):
    """The stretch of data that is being watched. `DivergenceRollback` begins it."""

    harder_since: int | None = None
    """The step at which much harder data began, for as long as that data may be noise."""
    last_noise_step: int | None = None
    """The latest step since then whose data looked like noise."""


class Noise(Feature):
    """Watches much harder data for as long as the model predicts it no better than shuffled tokens.

    The data is trained on meanwhile, because a new language looks like noise until the model begins to learn it.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._budgets = run.budgets
        self._trend = run.part(CurveTracker).trend
        self._probes = run.part(WeightProbes)
        self._memory = run.stored.section("noise", NoiseMemory)
        self._since_noise: list[ProbedMicrobatch] = []
        """The microbatches that were not noise, since the last one that was."""
        self._rollback = run.part(Rollback)
        self._rollback.after_rollback.append(self._stop_watching)

    def describe_state(self, point: RestorePoint) -> None:
        if self._memory.harder_since is not None:
            point.is_settled = False

    def _stop_watching(self) -> None:
        self._memory.harder_since = None
        self._memory.last_noise_step = None
        self._since_noise = []

    def before_step(self, step: Step) -> None:
        """While watching, probe whether the step's first microbatch is noise."""
        if self._memory.harder_since is None:
            return
        microbatch = self._probes.first_microbatch(step)
        shuffled_loss = self._probes.measure_random_text(microbatch)
        if shuffled_loss is None:
            self._stop_watching()
            return
        measured = self._probes.measure(microbatch)
        if measured is None:
            self._stop_watching()
        elif measured.loss < (1 - _LEARNT_SHARE) * shuffled_loss:
            self._since_noise.append(measured)
        else:
            self._memory.last_noise_step = self._budgets.steps
            self._since_noise = []

    def after_step(self, step: Step) -> Iterable[Incident]:
        """Once the data is predictable again, roll back if the weights from before the noise do better on it."""
        first_step = self._memory.harder_since
        last_step = self._memory.last_noise_step
        probed = self._since_noise
        needs_more_probes = len(probed) < MICROBATCHES and self._run.steps_left > 0
        if first_step is None or not probed or needs_more_probes:
            return []
        self._stop_watching()
        points = self._rollback.points(first_step)
        if last_step is None or not points:
            return []
        comparison = self._rollback.compare(probed, points[0])
        if comparison is None or not comparison.is_worse_by(_HARM_SHARE, self._trend):
            return []

        # The message gives Composer's batch numbers, which can be reset, unlike the guard's count of steps.
        batch_offset = step.number + 1 - self._budgets.steps
        first_batch = first_step + batch_offset
        last_batch = last_step + batch_offset
        text = (
            f"noise that began at batch {first_batch}, and ended at batch {last_batch} or before, "
            "taught nothing and raised the loss on other data"
        )
        details = [{"signal": "loss", "first_batch": first_batch, "last_batch": last_batch}, comparison.detail("data")]
        incident = Incident(Cause.SPIKE, text, details=details)
        outcome = self._rollback.roll_back(incident, step.number, points, LRCut.NEVER)
        if Action.ROLLBACK not in (outcome.action, outcome.would):
            outcome = incident.decided(step.number, Action.WARN, outcome.reason)  # The weights still work.
        return [outcome]
