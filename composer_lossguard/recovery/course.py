"""Watches where the run is heading, and rules on rollbacks: whether, how far back, and at what rate."""

import math
from dataclasses import dataclass, field

from composer_lossguard.monitors.signs import Sign
from composer_lossguard.options.sections import GuardOptions
from composer_lossguard.recovery import blame as blaming
from composer_lossguard.recovery.curves import Curves
from composer_lossguard.recovery.lr_backoff import Rate
from composer_lossguard.reporting.causes import Action, Cause
from composer_lossguard.step.budgets import Budgets
from composer_lossguard.step.evidence import Blame, Comparison, Decision, Suspicion, Symptom
from composer_lossguard.step.restore_points import RestorePoint, RestorePoints
from composer_lossguard.step.trend import LEVEL_STEPS
from composer_lossguard.utils.stored import Stored

# A rise of this share is worth an experiment where a lower rate could cure it. A far one is `divergence_ratio`.
_MILD = 0.1
# Ordinary steps that end a spell of spikes.
_QUIET_STEPS = 3
# Spikes in one episode after which the data's new level is accepted. Skipping waits out a longer burst.
_LASTING, _LASTING_IF_SKIPPED = 3, 8
_MIN_GAP = 10
# Damage comes before even the early signs show it, by up to about this many steps.
_LEAD = 40
_TRIES_TOLD = 8


@dataclass
class Logbook(Stored):
    rollbacks: int = 0
    spent: int = 0
    """Rollbacks that no calm stretch has earned back."""
    undone_steps: int = 0
    pardons: int = 0
    """Spent skip budgets that were put down to the data."""
    calm_steps: int = 0
    tried: list[str] = field(default_factory=list)
    restored_step: int = -1
    taken_at_rollback: int = 0
    probation_until: int = -1
    last_spike_at: int = -_QUIET_STEPS - 1
    rise_began: int = 0
    signs_calm_at: int = 0
    jumped_at: int = -1
    """When the weights were last found to have got worse in one step."""
    next_experiment_at: int = 0
    is_diverged: bool = False


@dataclass(frozen=True)
class Ruling:
    action: Action
    """TAKE if there is nothing to say."""
    blame: Blame = Blame.UNKNOWN
    reason: str = ""
    target: RestorePoint | None = None
    lowers_rate: bool = False


class Course:
    def __init__(self, options: GuardOptions, budgets: Budgets, curves: Curves) -> None:
        self._options, self._budgets, self._curves = options, budgets, curves
        self.logbook, self.rate, self.fallbacks = Logbook(), Rate(), RestorePoints()
        self.can_roll_back = options.rollback.max_rollbacks > 0 and not options.dry_run
        self._heeds_divergence = options.divergence.action != "ignore" and options.rollback.divergence_ratio < math.inf
        self._can_cure = self.can_roll_back and self._heeds_divergence and options.rollback.lr_factor < 1
        acts = options.spikes.action == "skip" or options.divergence.action == "raise"
        self.experiments = self.can_roll_back or (acts and not options.dry_run)
        """Whether the run acts on what only an experiment can tell."""
        self.run_length: int | None = None
        self.buffers_bad_at: int | None = None
        self._far = options.rollback.divergence_ratio - 1

    # The state of the run

    @property
    def is_calm(self) -> bool:
        """Whether a copy of the state made now would predate any trouble."""
        budgets = self._budgets
        is_quiet = budgets.steps > self.logbook.last_spike_at + _QUIET_STEPS + 1
        return is_quiet and not (budgets.consecutive_skips or budgets.nonfinite_streak or self._is_far_up)

    @property
    def _is_far_up(self) -> bool:
        return self._heeds_divergence and self._curves.trend.has_risen(self._far)

    @property
    def _is_settled(self) -> bool:
        return not (self._curves.trend.has_risen(_MILD / 2, sigmas=2) or self._curves.signs.are_rising)

    @property
    def last_good_checkpoint(self) -> RestorePoint | None:
        return self.fallbacks.last_good_checkpoint(settled=self.logbook.is_diverged)

    def steps_to_snapshot(self, batch: int) -> int:
        return self._options.rollback.interval - batch % self._options.rollback.interval

    def wants_reference(self, steps_since: float, its_loss: float) -> bool:
        """Whether to measure anew the loss that later weights will be compared with. Young weights change fast."""
        trend, share = self._curves.trend, 8 if self._can_cure and self._curves.signs.are_rising else 2
        gap = min(max(_LEAD, self._options.rollback.interval), self._curves.age // share)
        is_outdated = its_loss - trend.level > _MILD * trend.yardstick(trend.level) + 2 * trend.noise
        return self.experiments and steps_since >= _MIN_GAP and (steps_since >= gap or is_outdated) and self.is_calm

    def fallback(self, batch: int, path: str | None = None) -> RestorePoint:
        """Describes the state as it is now."""
        return RestorePoint(
            self._budgets.steps,
            batch,
            self._curves.trend.level,
            self.rate.current,
            self._is_settled,
            self._budgets.steps_taken,
            path=path,
        )

    def note(self, decision: Decision, is_ordinary: bool) -> None:
        """After a step has been counted."""
        log, steps = self.logbook, self._budgets.steps
        if not is_ordinary and (decision.loss_spike or decision.norm_spike):
            log.last_spike_at = steps - 1
        if not self._curves.trend.has_risen(_MILD / 4, sigmas=1):
            log.rise_began, log.is_diverged = max(steps - LEVEL_STEPS // 2, log.rise_began), False
        self.rate.note_trouble(not self._is_settled)
        if is_ordinary and not self._is_far_up:
            self.fallbacks.prove()
            log.calm_steps += 1
            if log.calm_steps >= 10 * max(self._options.rollback.interval, _MIN_GAP):
                log.calm_steps, log.spent, log.pardons = 0, max(0, log.spent - 1), 0

    def note_signs(self) -> None:
        """A rise that a look finds may have begun just after the look before."""
        if self._curves.signs.are_rising:
            self.fallbacks.unsettle_after(self.logbook.signs_calm_at - _LEAD)
        else:
            self.logbook.signs_calm_at = self._budgets.steps

    # Suspecting

    def suspect(self, decision: Decision, is_news: bool) -> Suspicion | None:
        """`is_news` is whether the step's spike, if it has one, is unexplained."""
        curves, log, steps = self._curves, self.logbook, self._budgets.steps
        if decision.action is Action.ROLLBACK and decision.cause:
            if decision.cause is Cause.NONFINITE_STATE:
                return self.broken()
            began = self._budgets.trouble_began(self._options)
            return Suspicion(Symptom.STUCK, decision.cause, began, reason=decision.reason)
        if decision.action is Action.HALT:
            return None
        spike, trend = decision.loss_spike, curves.trend
        if self.experiments and spike and is_news and curves.loss.episode_length in (1, self._lasting):
            return Suspicion(
                Symptom.JUMP, Cause.DIVERGENCE, steps - curves.loss.episode_age, spike.expected, spike.value
            )
        if steps < log.next_experiment_at:
            return None
        if self._can_cure and log.spent < self._options.rollback.max_rollbacks:
            if trend.has_risen(_MILD) and not self.rate.has_returned:
                return Suspicion(Symptom.RISE, Cause.DIVERGENCE, log.rise_began, trend.best, trend.level)
            if curves.signs.have_run_away:
                return Suspicion(Symptom.STALL, Cause.INSTABILITY, steps, trend.best, trend.level)
        if self._is_far_up and (self.experiments or not log.is_diverged):
            return Suspicion(Symptom.RISE, Cause.DIVERGENCE, log.rise_began, trend.best, trend.level)
        return None

    def waits_for_buffers(self) -> bool:
        """Asked when only buffers are not finite. They get one step in which a forward pass may overwrite them."""
        self.buffers_bad_at = self._budgets.steps_taken if self.buffers_bad_at is None else self.buffers_bad_at
        return self.buffers_bad_at == self._budgets.steps_taken

    def broken(self) -> Suspicion:
        return Suspicion(Symptom.BROKEN, Cause.NONFINITE_STATE, self._budgets.steps)

    @property
    def _lasting(self) -> int:
        return _LASTING_IF_SKIPPED if self._options.spikes.action == "skip" else _LASTING

    def old_data_from(self, suspicion: Suspicion) -> int:
        """The latest step whose batch may serve as the earlier data."""
        if suspicion.symptom is Symptom.STALL:  # long enough ago for healthy weights to have improved since
            return self._budgets.steps - max(_MIN_GAP, self._curves.age // 4)
        return suspicion.began - 1

    def earlier_weights(self, suspicion: Suspicion) -> RestorePoint | None:
        """The best to compare with. In a slow rise, even weights from after its start may show that it is real."""
        if not self.can_roll_back:
            return None
        sound = self.fallbacks.choose(suspicion.began, proven=suspicion.symptom is not Symptom.BROKEN, settled=False)
        if suspicion.symptom is not Symptom.RISE or sound is None:
            return sound
        later = [x for x in self.fallbacks.snapshots if x.step < self._budgets.steps - LEVEL_STEPS]
        return min([sound, *later], key=self._level_of)

    def _level_of(self, fallback: RestorePoint) -> float:
        """Infinite if it is not known, or is so far below the best that it must be from easier data."""
        trend = self._curves.trend
        return fallback.level if fallback.level > trend.best - _MILD * trend.yardstick(trend.best) else math.inf

    # Ruling

    def rule(self, suspicion: Suspicion, seen: Comparison) -> Ruling:
        """Nothing is remembered until `follow`."""
        options, log, symptom = self._options, self.logbook, suspicion.symptom
        earlier, limit = self.earlier_weights(suspicion), options.rollback.max_rollbacks
        blame = blaming.assign(suspicion, seen, earlier.level if earlier else math.nan)
        if symptom in (Symptom.BROKEN, Symptom.STUCK):
            if options.dry_run:
                return Ruling(Action.WARN, blame)
            if blame is Blame.DATA:  # as many more skips as the rollbacks would have allowed
                goes_on = log.pardons + log.spent < limit
                return Ruling(Action.SKIP if goes_on else Action.HALT, blame)
            return self._go_back(suspicion, blame, otherwise=Action.HALT)

        is_far = suspicion.level - suspicion.expected >= self._far * self._curves.trend.yardstick(suspicion.expected)
        is_far &= symptom is not Symptom.STALL
        if blame is Blame.DATA:
            return Ruling(Action.WARN if symptom is Symptom.JUMP or is_far else Action.TAKE, blame)
        if not self._heeds_divergence or (symptom is Symptom.JUMP and not (is_far and blame is Blame.WEIGHTS)):
            return Ruling(Action.TAKE, blame)
        is_proven = blame is Blame.WEIGHTS
        is_far &= blaming.is_worse_on_old_data(suspicion, seen) is not False
        halts = is_far and is_proven and options.divergence.action == "raise"
        otherwise = Action.HALT if halts else Action.WARN if is_far and not log.is_diverged else Action.TAKE
        if is_proven and earlier and (symptom is Symptom.STALL or blaming.would_gain(suspicion, seen)):
            return self._go_back(suspicion, blame, Action.HALT if is_far else otherwise)
        return Ruling(otherwise, blame)

    def _go_back(self, suspicion: Suspicion, blame: Blame, otherwise: Action) -> Ruling:
        log, limit, symptom = self.logbook, self._options.rollback.max_rollbacks, suspicion.symptom
        if log.spent >= limit:
            reason = f"no rollback is left (rollback.max_rollbacks is {limit})" if limit else ""
            return Ruling(otherwise, blame, reason)
        is_repeat = suspicion.began <= log.probation_until
        is_gradual = symptom is Symptom.STALL or (symptom is Symptom.RISE and log.jumped_at < suspicion.began)
        by_updates = is_gradual or is_repeat or self.rate.has_jumped or self._curves.signs.have_run_away
        lowers_rate = by_updates and self._options.rollback.lr_factor < 1
        goes_further = is_repeat and (lowers_rate or suspicion.cause is Cause.DIVERGENCE)
        target = self.fallbacks.choose(
            suspicion.began, symptom is not Symptom.BROKEN, by_updates, log.restored_step if goes_further else None
        )
        if target is None:
            return Ruling(otherwise, blame, "there is no snapshot or good checkpoint to go back to")
        if not self._has_time_to_redo(target):  # then it is the weights as they were that the run ends with
            target = min(self.earlier_weights(suspicion) or target, target, key=self._level_of)
            if symptom is Symptom.STALL and self._level_of(target) >= suspicion.level:
                return Ruling(otherwise, blame)
        return Ruling(Action.ROLLBACK, blame, target=target, lowers_rate=lowers_rate)

    def _has_time_to_redo(self, target: RestorePoint) -> bool:
        since = self._budgets.steps - target.step
        left = (self.run_length or math.inf) - target.batch - since
        # Weights that have only grown large go on learning, so a new start has more to catch up with.
        times = 2 if self._curves.signs.runaways == [Sign.WEIGHT_SIZE.value] else 1
        return left >= times * min(since, self._curves.age)

    def follow(self, suspicion: Suspicion, ruling: Ruling) -> None:
        """Remember a ruling other than a rollback."""
        curves, log, steps = self._curves, self.logbook, self._budgets.steps
        if suspicion.symptom is Symptom.STUCK:
            log.pardons += 1
            self._budgets.clear()
        elif suspicion.symptom is Symptom.JUMP:
            if ruling.blame is Blame.WEIGHTS:
                log.jumped_at = steps - 1
            elif ruling.blame is Blame.DATA and curves.loss.episode_length == 1:
                curves.note_source(suspicion.level)
            elif ruling.blame is Blame.DATA:
                curves.loss.accept_episode()
                curves.norm.accept_episode()
                self._accept_level()
        elif ruling.blame is Blame.DATA:
            self._accept_level()
        elif suspicion.symptom is Symptom.STALL:
            log.next_experiment_at = steps + curves.age // 10
        elif suspicion.symptom is Symptom.RISE:
            log.next_experiment_at = steps + max(_MIN_GAP, (steps - suspicion.began) // 4)
        if ruling.action is not Action.TAKE and suspicion.cause is Cause.DIVERGENCE and ruling.blame is not Blame.DATA:
            log.is_diverged = True
            self.fallbacks.unsettle_after(suspicion.began)

    def _accept_level(self) -> None:
        self._curves.trend.begin_again()
        self.logbook.rise_began, self.logbook.is_diverged = self._budgets.steps, False

    def follow_rollback(self, suspicion: Suspicion, ruling: Ruling, batch: int) -> str:
        """After the target and its curves have been restored. Says what was done."""
        log, steps, target = self.logbook, self._budgets.steps, ruling.target
        assert target is not None
        taken = self._budgets.steps_taken
        done = f"every rank is back at {target}"
        if ruling.lowers_rate:
            failed = self.rate.current
            self.rate.cut(self._options.rollback.lr_factor, target.rate, self._curves.age, self.run_length)
            scale = self._options.lr_scale
            done += (
                f", and the learning rate warms up to at most {scale * self.rate.cap:.3g}, from {scale * failed:.3g}"
            )
        self.fallbacks.forget_after(target, target.step if ruling.lowers_rate else suspicion.began)
        self._budgets.clear()
        self.logbook.load_state_dict(
            {
                "rollbacks": log.rollbacks + 1,
                "spent": log.spent + 1,
                "pardons": log.pardons,
                "undone_steps": log.undone_steps
                + max(
                    0, taken - max(target.steps_taken, log.taken_at_rollback if target.step <= log.restored_step else 0)
                ),
                "taken_at_rollback": taken,
                "tried": [*log.tried, f"at batch {batch}, for {suspicion.cause}: {done}"][-_TRIES_TOLD:],
                "restored_step": target.step,
                "probation_until": steps + 2 * self._options.rollback.interval,
                "rise_began": steps,
                "signs_calm_at": steps,
            }
        )
        return done
