"""Finds a loss that is `divergence_ratio` times its best, and tells whether the weights or the data are to blame."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from composer_lossguard.checks.curves import CALM_SHARE, CurveTracker
from composer_lossguard.checks.reference import ReferenceMicrobatch
from composer_lossguard.checks.stability_metrics import StabilityMetrics
from composer_lossguard.checks.weight_probes import MICROBATCHES, ProbedMicrobatch, WeightProbes
from composer_lossguard.libraries.model_heads import guessing_loss
from composer_lossguard.reporting.causes import Action, Cause
from composer_lossguard.reporting.incidents import Detail, Incident
from composer_lossguard.reporting.stored_state import Stored
from composer_lossguard.step.check import Check
from composer_lossguard.step.feature import Run
from composer_lossguard.step.records import Step
from composer_lossguard.step.verdict import Verdict
from composer_lossguard.utils.batches import token_ids

# This many spikes in a row above `divergence_ratio` times the best loss are a jump. A single one may be a hard batch.
_JUMP_STEPS = 2
# A level that gets there from near its best within this many steps has jumped too.
_SUDDEN_STEPS = 4
# The weights still cope with the old data if their loss on it has risen by less than this share.
_OLD_DATA_SHARE = 0.1
# A probe gives a step's own loss if it is within this share of it. Dropout keeps the two from being equal.
_FAITHFUL_SHARE = 0.1
# A sound language model that meets pure noise has a loss of up to about this many times a uniform guess's.
_MOST_LOSS_OVER_GUESSING = 3


@dataclass
class DivergenceMemory(Stored):
    """What a checkpoint keeps about divergence. A resumed run gathers its evidence anew, from its next batches."""

    is_diverged: bool = False
    """The loss is far above its best, the user has been told, and no rollback has undone it."""
    calm_at: int = 0
    """The last step at which the level of the loss was near its best."""


@dataclass
class Suspicion:
    """A loss that is far above its best, and the evidence that has been gathered since."""

    began: int
    """The first step whose loss was far up."""
    best: float
    loss: float
    is_sudden: bool
    probed: list[ProbedMicrobatch] = field(default_factory=list)
    steps_probed: int = 0
    """The steps in which a probe was tried. One that failed has added nothing to `probed`."""
    is_probe_faithful: bool = False
    """Whether a probe has given a step's own loss. It may not, if a callback adds to the batch inside the step."""


class Divergence(Check):
    """Warns or halts if the weights are to blame, and else accepts the loss's new level.

    With rollbacks on, its subclass `DivergenceRollback` takes its place.
    """

    def __init__(
        self,
        run: Run,
        tracker: CurveTracker,
        probes: WeightProbes,
        reference: ReferenceMicrobatch,
        metrics: StabilityMetrics,
    ) -> None:
        self._run = run
        self._tracker = tracker
        self._trend = tracker.trend
        self._probes = probes
        self._reference = reference
        self._metrics = metrics
        self._memory = run.stored.section("divergence", DivergenceMemory)
        self._may_halt = run.options.divergence.action == "raise" or run.options.rollback.max_rollbacks > 0
        self._suspicion: Suspicion | None = None
        self._high_spikes = 0
        self._probe_of_step: ProbedMicrobatch | None = None
        # An earlier fit may only have warned of a divergence. If this fit may halt or roll back, it tests that again.
        self._set_diverged(self._memory.is_diverged and not self._may_halt)

    def _set_diverged(self, is_diverged: bool) -> None:
        self._memory.is_diverged = is_diverged
        self._run.summary.is_diverged = is_diverged

    def _drop_suspicion(self) -> None:
        self._suspicion = None
        self._high_spikes = 0

    def is_due(self, step: Step, verdict: Verdict) -> bool:
        if self._memory.is_diverged or not step.decision.is_sound:
            return False
        return self._suspicion is not None or self._tracker.has_loss_diverged

    def before_step(self, step: Step) -> None:
        """Under suspicion, probe the current weights on the step's first microbatch, before they are trained on it."""
        suspicion = self._suspicion
        self._probe_of_step = None
        if suspicion is None:
            return
        suspicion.steps_probed += 1
        self._probe_of_step = self._probes.measure(self._probes.first_microbatch(step))
        if self._probe_of_step is not None:
            suspicion.probed.append(self._probe_of_step)

    def after_step(self, step: Step) -> Iterable[Incident]:
        """Raise a suspicion if the loss is far up, and settle one whose evidence is complete."""
        if self._trend.has_level and not self._trend.has_risen(CALM_SHARE):
            self._memory.calm_at = self._run.budgets.steps
        if not step.decision.is_sound:
            return []
        if self._memory.is_diverged:
            self._set_diverged(not self._has_recovered())
            return []

        if self._suspicion is None:
            self._suspicion = self._suspect(step)
        suspicion = self._suspicion
        if suspicion is None:
            return []
        suspicion.is_probe_faithful |= self._has_probe_given_loss_of(step)
        has_time = suspicion.steps_probed < MICROBATCHES and self._run.steps_left > 0
        if has_time and self._needs_more_evidence(suspicion):
            return []
        self._drop_suspicion()
        return self._settle(suspicion, step)

    def _has_probe_given_loss_of(self, step: Step) -> bool:
        """Return whether the probe before this step gave the loss that the step had on the same microbatch."""
        if self._probe_of_step is None:
            return False
        (own_loss,) = self._probes.mean_over_ranks([step.attempt.losses.totals[0]])
        return abs(self._probe_of_step.loss - own_loss) <= _FAITHFUL_SHARE * self._trend.loss_unit(own_loss)

    def _has_recovered(self) -> bool:
        """Return whether a diverged loss has come back over half of the way."""
        return self._trend.has_level and not self._trend.has_risen(self._tracker.divergence_share / 2, sigmas=1)

    def _suspect(self, step: Step) -> Suspicion | None:
        """Return a suspicion if the loss has jumped, or if its level is far above its best."""
        trend = self._trend
        steps = self._run.budgets.steps
        divergence_share = self._tracker.divergence_share
        spike = self._tracker.loss_spike
        is_new_spike = spike is not None and not self._tracker.curves.is_known_source(spike)
        if is_new_spike and trend.has_jumped(divergence_share):
            self._high_spikes += 1
        else:
            self._high_spikes = 0

        # The level is a median, and lags behind a jump. A run that can only warn loses nothing by waiting for it.
        if self._may_halt and self._high_spikes >= _JUMP_STEPS:
            began = steps - self._high_spikes
            return Suspicion(began, trend.best, step.verdict.loss, is_sudden=True)
        if trend.has_risen(divergence_share):
            halfway = (trend.best + trend.level) / 2
            is_sudden = steps - self._memory.calm_at <= _SUDDEN_STEPS
            began = steps - trend.steps_since_first_above(halfway)
            return Suspicion(began, trend.best, trend.level, is_sudden)
        return None

    def _needs_more_evidence(self, suspicion: Suspicion) -> bool:
        """Return whether to wait a step, to compare a probe with that step's own loss."""
        return self._reference.data is not None and not suspicion.is_probe_faithful

    def _settle(self, suspicion: Suspicion, step: Step) -> list[Incident]:
        """Probe the weights on old data, blame them or the new data, and return what the user must be told."""
        if not self._tracker.has_loss_diverged:
            return []  # It has passed by itself.
        on_old_data = None
        if suspicion.is_probe_faithful:
            on_old_data = self._reference.compare()
        if on_old_data is not None and not on_old_data.is_worse_by(_OLD_DATA_SHARE, self._trend):
            return self._blame_data(suspicion, step)

        self._set_diverged(True)
        if self._is_relaunch_of_a_halt():
            incident = self._describe(suspicion, "for which an earlier launch was halted")
            return [self._without_earlier_weights(incident, step.number)]
        if on_old_data is None:
            incident = self._describe(suspicion, "and no probe shows whether the weights or the data are the cause")
            return [replace(incident, batch=step.number)]
        if not self._is_loss_a_measure(suspicion, step):
            incident = self._describe(suspicion, "but it has never fallen, and so may be meant to rise")
            return [replace(incident, batch=step.number)]
        incident = self._blame_weights(suspicion, on_old_data.detail("weights", "old"))
        return [self._without_earlier_weights(incident, step.number)]

    def _blame_data(self, suspicion: Suspicion, step: Step) -> list[Incident]:
        """Accept the loss as that of new data or a new objective, unless it is higher than any data explains."""
        ceiling = math.inf
        if token_ids(step.batch) is not None:
            ceiling = _MOST_LOSS_OVER_GUESSING * guessing_loss(getattr(self._run.state, "outputs", None))
        # A loss that began above the ceiling is no mean over tokens.
        has_passed_ceiling = (self._trend.start or 0) < ceiling < suspicion.loss
        if self._run.ranks.total(has_passed_ceiling) == 0:
            self._tracker.curves.accept_new_level()
            return []
        self._set_diverged(True)
        incident = self._describe(suspicion, f"which is over {_MOST_LOSS_OVER_GUESSING} times that of a uniform guess")
        return [replace(incident, batch=step.number)]

    def _is_relaunch_of_a_halt(self) -> bool:
        """Return whether an earlier launch was halted for this rise. A resume inside it has no old data to probe."""
        if not self._may_halt or self._reference.data is not None:
            return False
        return self._run.reporter.was_halted_before(Cause.DIVERGENCE)

    def _without_earlier_weights(self, incident: Incident, batch: int) -> Incident:
        """Return the incident with its action, when the weights are damaged and there are none to go back to."""
        action = Action.HALT if self._may_halt else Action.WARN
        return self._run.policy.with_action(incident, batch, action)

    def _is_loss_a_measure(self, suspicion: Suspicion, step: Step) -> bool:
        """Return whether a lower loss means better weights. It may make a collective.

        In reinforcement learning it does not: there the loss may rise steadily from 0 in a healthy run.
        """
        if self._trend.has_fallen:
            return True
        has_own_labels = token_ids(step.batch, "labels") is not None
        has_labels = self._run.ranks.total(has_own_labels) > 0
        return self._trend.began_above_zero and (has_labels or suspicion.is_sudden)

    def _blame_weights(self, suspicion: Suspicion, comparison: Detail) -> Incident:
        return self._describe(suspicion, "because the weights got worse").with_detail(comparison)

    def _describe(self, suspicion: Suspicion, explanation: str) -> Incident:
        """Return the incident for a loss that has diverged."""
        verb = "jumped" if suspicion.is_sudden else "rose"
        text = f"the loss {verb} from {suspicion.best:.4g} to {suspicion.loss:.4g}, {explanation}"
        detail: Detail = {"signal": "loss", "value": suspicion.loss, "expected": suspicion.best}
        if self._metrics.are_rising:
            detail["lr_evidence"] = True
        return Incident(Cause.DIVERGENCE, text, details=[detail])
