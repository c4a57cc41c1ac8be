"""What to do with a step. Every input is agreed between the ranks, so every rank decides alike."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from composer_lossguard.monitors.rules import HealthLog, Served
from composer_lossguard.monitors.signs import Alarm, Readings
from composer_lossguard.options.sections import GuardOptions
from composer_lossguard.recovery.course import Course
from composer_lossguard.recovery.curves import Curves
from composer_lossguard.reporting.causes import Action, Cause
from composer_lossguard.step.budgets import Budgets
from composer_lossguard.step.evidence import Decision, Evidence, Inquiry, Suspicion
from composer_lossguard.step.spikes import SHIFT_STEPS

# A spike's gradient is left alone within this factor of its usual norm, as the run's own clipping often leaves it.
_CLIPPED_FROM = 3


class Policy:
    def __init__(self, options: GuardOptions) -> None:
        self.options = options
        self.budgets, self.curves = Budgets(), Curves(options.spikes)
        self.course = Course(options, self.budgets, self.curves)
        self.health_log, self.served = HealthLog(), Served()
        self.is_first_fit = True
        self.drops_rows = options.rows.action == "drop" and not options.dry_run
        self.drops_bad_tokens = self.drops_rows and options.tokens.action == "skip"
        self.spares_backward = options.skip_backward and not options.dry_run
        spikes = options.spikes.action
        self.skips_noise = self.course.experiments and (
            spikes == "skip" or (spikes == "clip" and self.course.can_roll_back)
        )

    @property
    def sections(self) -> dict[str, Any]:
        """The owners of its stored state. Checkpoints hold these names."""
        course = self.course
        steering = {"logbook": course.logbook, "rate": course.rate, "fallbacks": course.fallbacks}
        return {
            "budgets": self.budgets,
            "curves": self.curves,
            **steering,
            "health": self.health_log,
            "served": self.served,
        }

    @property
    def _window(self) -> int:
        return min(self.options.skip_window, self.course.run_length or self.options.skip_window)

    # Before a step

    @property
    def may_run_again(self) -> bool:
        """Whether the step needs a copy of its batch and random state."""
        return self._wants_replay or self.drops_rows

    @property
    def _wants_replay(self) -> bool:
        return self.options.replay != "never" and self.budgets.nonfinite_streak == 0

    @property
    def wants_signs(self) -> bool:
        return self.options.stability.action != "ignore" and self.curves.age >= self.curves.signs.look_at

    # Deciding. Nothing is remembered until `commit`, as the step may be run again.

    def inquire(self, evidence: Evidence, asked: Container[Inquiry]) -> Inquiry | None:
        """What to find out before deciding, given what has been asked already."""
        cause = self._gravest(evidence)
        is_nonfinite = cause in (Cause.NONFINITE_LOSS, Cause.NONFINITE_GRAD)
        can_drop = self.drops_bad_tokens if cause is Cause.BAD_TOKEN else self.drops_rows and is_nonfinite
        can_drop &= not (is_nonfinite and self.options.action == "raise")
        if can_drop and evidence.found_rows and not self._loses_too_many(evidence, evidence.found_rows):
            return Inquiry.LEAVE_OUT_ROWS
        if cause is None and not evidence.strains_optimizer and self.options.spikes.action in ("warn", "ignore"):
            return None
        decision = self.decide(evidence)
        is_unsound = not evidence.faults.isdisjoint({Cause.NONFINITE_LOSS, Cause.NONFINITE_GRAD})
        is_raw = Inquiry.CHECK_MOMENTS not in asked  # a finite gradient that is merely too large has no origin to trace
        wanted = {
            Inquiry.CHECK_STATE: is_unsound and is_raw and cause not in (None, Cause.INVALID_LOSS),
            Inquiry.REPLAY: is_nonfinite and is_raw and self._wants_replay,
            Inquiry.FIND_ROWS: is_nonfinite and is_raw and can_drop,
            Inquiry.TRACE: (is_nonfinite or cause is Cause.SCALE_COLLAPSE)
            and is_raw
            and decision.action in (Action.HALT, Action.ROLLBACK)
            and Inquiry.REPLAY not in asked,
            Inquiry.CHECK_MOMENTS: evidence.strains_optimizer and not decision.action.abandons_step,
            Inquiry.CHECK_ORDER: self.skips_noise and decision.loss_spike is not None,
            Inquiry.CHECK_CLIPPING: decision.action is Action.CLIP,
        }
        return next((inquiry for inquiry, is_wanted in wanted.items() if is_wanted and inquiry not in asked), None)

    def _loses_too_many(self, evidence: Evidence, more: int = 0) -> bool:
        lost = evidence.dropped_rows + more
        return lost > self.options.rows.max_share * evidence.rows or lost >= evidence.rows > 0

    def _overflows(self, evidence: Evidence) -> bool:
        faults = evidence.faults
        return evidence.loss_scale is not None and Cause.NONFINITE_GRAD in faults and Cause.NONFINITE_LOSS not in faults

    def _collapses(self, evidence: Evidence) -> bool:
        scale, minimum, dry_run = evidence.loss_scale, self.options.min_loss_scale, self.options.dry_run
        if scale is None or not (self._overflows(evidence) or Cause.NONFINITE_LOSS in evidence.faults):
            return False
        backs_off = self._overflows(evidence) or (dry_run and Cause.NONFINITE_GRAD in evidence.faults)
        # A dry run goes on below the minimum, and says so only as it crosses.
        return scale * (evidence.backoff if backs_off else 1) < minimum and not (dry_run and scale < minimum)

    def _gravest(self, evidence: Evidence) -> Cause | None:
        """The fault that decides the step's fate."""
        options, faults = self.options, set(evidence.faults)
        if options.tokens.action == "replace" or options.dry_run:
            faults.discard(Cause.BAD_TOKEN)
        if options.replay == "retry":
            faults.discard(Cause.TRANSIENT)
        if self._overflows(evidence):
            faults.discard(Cause.NONFINITE_GRAD)
        if self._collapses(evidence):
            faults.add(Cause.SCALE_COLLAPSE)
        if self._loses_too_many(evidence):
            faults |= evidence.dropped_for
        return next((cause for cause in _BY_GRAVITY if cause in faults), None)

    def decide(self, evidence: Evidence, can_undo: bool = True) -> Decision:
        cause = self._gravest(evidence)
        overflow = self._overflows(evidence) and cause in (None, Cause.SCALE_COLLAPSE)
        if cause is not None:
            decision = Decision(*self._sentence(cause, evidence))
        else:
            decision = Decision() if overflow else self._judge_spikes(evidence)
        if decision.action is Action.SKIP and not can_undo:
            reason = "the optimizer had already run its closure once, and what it did since cannot be taken back"
            decision = Decision(Action.HALT, decision.cause, reason)
        if overflow or evidence.faults or evidence.dropped_rows:
            return replace(decision, overflow=overflow, asides=self._asides(evidence, decision))
        return decision

    def _sentence(self, cause: Cause, evidence: Evidence) -> tuple[Action, Cause, str]:
        options = self.options
        if cause is Cause.INVALID_LOSS:  # there is nothing to train on, even in a dry run
            return Action.HALT, cause, ""
        if options.dry_run:
            return Action.WARN, cause, ""
        if cause is Cause.SCALE_COLLAPSE:
            return Action.HALT, cause, ""
        if cause is Cause.NONFINITE_STATE:
            return Action.ROLLBACK, cause, ""
        if cause is Cause.BAD_TOKEN and options.tokens.action == "raise":
            return Action.HALT, cause, "tokens.action is raise"
        if cause.traits.is_nonfinite and options.action == "raise":
            return Action.HALT, cause, "action is raise"
        if overdraft := self.budgets.overdraft(options, self._window):
            # Bad data alone has not touched the weights, so a rollback could not help.
            return Action.ROLLBACK if cause.traits.is_nonfinite else Action.HALT, cause, overdraft
        if self.drops_rows and self._loses_too_many(evidence, evidence.found_rows):
            bad = evidence.dropped_rows + evidence.found_rows
            return Action.SKIP, cause, f"{bad} of {evidence.rows} rows are bad, which exceeds rows.max_share"
        return Action.SKIP, cause, ""

    def _asides(self, evidence: Evidence, decision: Decision) -> tuple[tuple[Cause, Action], ...]:
        is_lost = decision.action.abandons_step
        asides = dict.fromkeys(sorted(evidence.dropped_for), Action.SKIP if is_lost else Action.DROP)
        if Cause.BAD_TOKEN in evidence.faults:
            asides[Cause.BAD_TOKEN] = Action.REPLACE if self.options.tokens.action == "replace" else Action.WARN
        if Cause.TRANSIENT in evidence.faults:
            asides[Cause.TRANSIENT] = Action.SKIP if is_lost else Action.RETRY
        return tuple((cause, action) for cause, action in asides.items() if cause is not decision.cause)

    def _judge_spikes(self, evidence: Evidence) -> Decision:
        curves, chosen = self.curves, self.options.spikes.action
        loss_spike, norm_spike = curves.loss.judge(evidence.loss), curves.norm.judge(evidence.grad_norm)
        if not (loss_spike or norm_spike):
            return Decision()
        spiking = Decision(Action.WARN, Cause.SPIKE, "", loss_spike, norm_spike, curves.norm.expected)
        if evidence.is_noise and self.budgets.noise_streak < self.options.skip_window:
            return replace(spiking, action=Action.SKIP, reason="the batch is noise: its tokens are in no order")
        is_familiar = loss_spike is not None and curves.is_familiar(loss_spike)
        if chosen == "ignore" or (is_familiar and not norm_spike):
            return replace(spiking, action=Action.TAKE, cause=None)
        if loss_spike and loss_spike.new_level is not None:
            reason = f"after {SHIFT_STEPS} such steps, spikes are measured from {loss_spike.new_level:.4g}"
            spiking = replace(spiking, reason=reason)
        if chosen == "warn" or self.options.dry_run:
            return spiking
        if chosen == "skip" and not is_familiar:
            return replace(spiking, action=Action.SKIP)
        norm = evidence.grad_norm if evidence.clipped_norm is None else evidence.clipped_norm
        is_large = norm > _CLIPPED_FROM * spiking.usual_norm or (norm_spike and norm > 0.99 * evidence.grad_norm)
        return replace(spiking, action=Action.CLIP if is_large else Action.WARN)

    def overrules(self, later: Decision, first: Decision) -> bool:
        """Whether a later closure of the same step, as SAM and LBFGS run them, changes its fate."""
        is_fault = later.cause not in (None, Cause.SPIKE)
        return is_fault and not (self.options.dry_run and first.cause not in (None, Cause.SPIKE))

    def answer(self, chosen: str, otherwise: Action = Action.WARN) -> Action:
        """For a finding outside the steps, given the action that its section of the options has chosen."""
        return Action.HALT if chosen == "raise" and not self.options.dry_run else otherwise

    # After a step

    def commit(self, evidence: Evidence, decision: Decision, scheduled_rate: float) -> Suspicion | None:
        """Once per batch. It returns any reason to doubt the weights."""
        is_sound = decision.cause in (None, Cause.SPIKE) and not decision.overflow
        is_noise = evidence.is_noise and decision.action is Action.SKIP
        is_news = not is_noise and not (decision.loss_spike and self.curves.is_familiar(decision.loss_spike))
        is_spiky = bool(decision.norm_spike or (decision.loss_spike and is_news)) or is_noise
        self.budgets.count(evidence, decision, self._window)
        self.course.rate.advance(scheduled_rate)
        if is_sound and not is_noise:
            self.curves.observe(evidence.loss, evidence.grad_norm)
        self.course.note(decision, is_ordinary=is_sound and not is_spiky)
        return self.course.suspect(decision, is_news)

    def spike_opens_episode(self, decision: Decision) -> bool:
        """Asked after `commit`. The first spike in the loss of an episode is worth a closer look."""
        streak = self.budgets.noise_streak
        return decision.loss_spike is not None and (streak or self.curves.loss.episode_length) == 1

    def read_signs(self, readings: Readings) -> list[Alarm]:
        trend = self.curves.trend
        is_converged = abs(trend.level) < 0.05 * abs(trend.start or 0)
        alarms = self.curves.signs.observe(self.curves.age, readings, self.options.stability.interval, is_converged)
        self.course.note_signs()
        return alarms

    @property
    def optimizer_has_stepped(self) -> bool:
        return not self.budgets.steps or self.budgets.steps_taken > 0


_BY_GRAVITY = (
    Cause.INVALID_LOSS,
    Cause.NONFINITE_STATE,
    Cause.BAD_TOKEN,
    Cause.BAD_ROW,
    Cause.SCALE_COLLAPSE,
    Cause.EMPTY_BATCH,
    Cause.NONFINITE_LOSS,
    Cause.NONFINITE_GRAD,
    Cause.TRANSIENT,
)
