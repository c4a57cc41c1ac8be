"""When to doubt the weights. A symptom runs no probe and changes nothing: it only sets off the test."""

import math
from dataclasses import replace

from composer_lossguard.monitors.signs import Signs
from composer_lossguard.recovery.lr_backoff import LRBackoff
from composer_lossguard.recovery.states import RecoveryMemory, StepResult, Suspicion, Symptom
from composer_lossguard.recovery.tuning import TUNING
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.step.curves import LEVEL_STEPS
from composer_lossguard.step.policy import StepPolicy

# The loss's level is a median, which lags by half its window.
_LAG = LEVEL_STEPS // 2


class Symptoms:
    """Reads the loss curve, the early signs and the learning rate."""

    def __init__(self, policy: StepPolicy, signs: Signs, memory: RecoveryMemory, lr: LRBackoff) -> None:
        self._options = options = policy.options
        self._budgets, self._curves, self._trend = policy.budgets, policy.curves, policy.curves.trend
        self._signs, self._memory, self._lr = signs, memory, lr
        self.far_rise = math.inf if options.divergence.action == "ignore" else options.rollback.divergence_ratio - 1
        """The share by which a diverged loss is above its best."""
        self.watches_loss = self.far_rise < math.inf
        acts_on_spikes = options.spikes.action == "skip" or options.divergence.action == "raise"
        self.tests_spikes = acts_on_spikes or options.rollback.max_rollbacks > 0

    @property
    def is_far_up(self) -> bool:
        return self._trend.has_risen(self.far_rise)

    @property
    def is_calm(self) -> bool:
        return not (self._signs.are_rising or self._has_risen_mildly)

    @property
    def _has_risen_mildly(self) -> bool:
        return self._trend.has_risen(TUNING.mild_rise, TUNING.rise_sigmas)

    def is_far(self, suspicion: Suspicion) -> bool:
        return suspicion.level - suspicion.expected >= self.far_rise * self._trend.loss_unit(suspicion.expected)

    def point_at_lr(self, suspicion: Suspicion) -> bool:
        return self._signs.have_run_away or self._memory.lr_jumped_at >= max(0, suspicion.began - LEVEL_STEPS)

    def follow(self, earlier_peak_lr: float) -> None:
        memory, steps = self._memory, self._budgets.steps
        if self._curves.age > _LAG and self._lr.current > TUNING.lr_jump * earlier_peak_lr:
            memory.lr_jumped_at = steps
        if self.is_calm:
            # Until the loss has fallen, a calm step is weak evidence of a safe learning rate, so a cut counts twice.
            trust = 1 if self._trend.has_fallen else self._options.rollback.lr_factor
            memory.calm_at, memory.calm_lr = steps, trust * self._lr.current
        if memory.is_diverged and not self._trend.has_risen(self.far_rise / 2, sigmas=1):
            memory.is_diverged = not self._trend.best < math.inf or memory.next_test_at > steps

    def of_bad_step(self, step: StepResult) -> Suspicion | None:
        if step.decision.cause is Cause.NONFINITE_STATE:
            return Suspicion(Symptom.NONFINITE_STATE, self._budgets.steps)
        if step.decision.is_over_budget and self._options.rollback.max_rollbacks and not self._options.dry_run:
            return Suspicion(Symptom.TOO_MANY_SKIPS, self._budgets.first_counted_skip(self._options))
        return None

    def of_sound_step(self, step: StepResult, pending: Suspicion | None) -> Suspicion | None:
        """What is sudden is tested at once, and what is gradual when its next test is due or it has worsened."""
        if sudden := self._edit(step) or self._spike(step):
            return sudden
        is_due = self._budgets.steps >= self._memory.next_test_at or not step.steps_left
        if pending and pending.symptom is Symptom.ODD_DATA_ENDED:
            # Weights that the data has harmed may do no better on good data, so the loss need not show its end.
            return pending if is_due or self._has_dropped(step.evidence.loss, pending.expected) else None
        gradual = self._gradual(pending) if is_due or pending else None
        return gradual if is_due or (pending and gradual and self._has_worsened(pending, gradual)) else None

    def of_last_step(self, step: StepResult) -> Suspicion | None:
        if step.steps_left or not (self._memory.rollbacks and self.watches_loss):
            return None
        began = self._budgets.steps - TUNING.microbatches
        return Suspicion(Symptom.LAST_STEP, began, self._trend.best, self._trend.level)

    def _edit(self, step: StepResult) -> Suspicion | None:
        memory, steps = self._memory, self._budgets.steps
        if not (step.evidence.has_edited_weights and self.watches_loss):
            return None
        if steps > memory.edited_at + self._options.rollback.interval:
            memory.harmless_edits = 0
        memory.edited_at = steps
        if memory.harmless_edits >= TUNING.habitual_edits:
            return None
        return Suspicion(Symptom.WEIGHTS_EDITED, steps - 1, self._trend.level, step.evidence.loss)

    def _spike(self, step: StepResult) -> Suspicion | None:
        """The first of an episode, and the one at which the episode has lasted."""
        spike, episode = step.decision.loss_spike, self._curves.loss
        if not (spike and self.tests_spikes) or self._curves.is_known_source(spike):
            return None
        lasting = TUNING.lasting_skipped_spikes if self._options.spikes.action == "skip" else TUNING.lasting_spikes
        if episode.episode_length not in (1, lasting):
            return None
        return Suspicion(Symptom.LOSS_SPIKE, self._budgets.steps - episode.episode_age, spike.expected, spike.value)

    def _has_dropped(self, loss: float, level_before: float) -> bool:
        recent = self._trend.recent[:-1]
        is_back = loss - level_before < self.far_rise / 2 * self._trend.loss_unit(level_before)
        return is_back or (len(recent) >= _LAG and loss < min(recent) - TUNING.standard_errors * self._trend.noise)

    def _has_worsened(self, pending: Suspicion, now: Suspicion) -> bool:
        """The wait between two tests of a mild symptom must not hide a grave one."""
        return now.symptom is not pending.symptom or (self.is_far(now) and not self.is_far(pending))

    def _gradual(self, pending: Suspicion | None) -> Suspicion | None:
        """A runaway sign and a mild rise are worth a test only where a lower learning rate could cure them."""
        memory, trend, rollback = self._memory, self._trend, self._options.rollback
        can_cut = self.watches_loss and rollback.lr_factor < 1 and memory.spent < rollback.max_rollbacks
        if can_cut and self._signs.have_run_away:
            return Suspicion(Symptom.RUNAWAY_SIGN, self._budgets.steps, trend.best, trend.level)
        if pending:
            return replace(pending, level=trend.level)
        if self.is_far_up or (can_cut and self._has_risen_mildly):
            return Suspicion(Symptom.LOSS_RISE, max(memory.calm_at - _LAG, memory.baseline_at), trend.best, trend.level)
        return None
