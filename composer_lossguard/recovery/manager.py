"""Between steps: verifies the state, reads the early signs, runs experiments, and carries out the policy's rulings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from composer_lossguard.hosts.savers import CheckpointReader
from composer_lossguard.monitors.stability import Stability
from composer_lossguard.recovery.course import Ruling
from composer_lossguard.recovery.experiment import Experiments, Reference
from composer_lossguard.recovery.snapshots import Rollback
from composer_lossguard.reporting.causes import Action, Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.step import messages as accounts
from composer_lossguard.step.attempt import Step
from composer_lossguard.step.checkpoints import CheckpointKeeper
from composer_lossguard.step.evidence import Blame, Comparison, Suspicion, Symptom
from composer_lossguard.step.rank_report import RankReport
from composer_lossguard.step.restore_points import RestorePoint
from composer_lossguard.step.state_check import Named, StateCheck
from composer_lossguard.utils.patching import Patches

if TYPE_CHECKING:
    from composer_lossguard.step.fit import Fit


@dataclass(frozen=True)
class Outcome:
    suspicion: Suspicion
    seen: Comparison
    ruling: Ruling
    batch: int
    done: str

    def told_with(self, incidents: list[Incident]) -> list[Incident]:
        """It completes the incident that raised the suspicion, which is the last, or else makes one of its own."""
        suspicion, ruling = self.suspicion, self.ruling
        explained = partial(accounts.with_experiment, seen=self.seen, blame=ruling.blame)
        if suspicion.symptom is Symptom.JUMP and (ruling.blame is Blame.DATA or ruling.action is Action.TAKE):
            return [explained(x) if x.cause is Cause.SPIKE else x for x in incidents]
        if ruling.action is Action.TAKE:
            return incidents
        is_told = suspicion.symptom in (Symptom.BROKEN, Symptom.STUCK)
        *others, own = incidents if is_told else [*incidents, accounts.of_suspicion(suspicion, ruling.blame)]
        if ruling.target:
            own = replace(own, details=[*own.details[:7], {"restored_batch": ruling.target.batch}, *own.details[7:]])
        return [*others, explained(own).decided(self.batch, ruling.action, self.done)]


class Oversight:
    def __init__(self, fit: "Fit", reader: CheckpointReader) -> None:
        self._fit, self._ranks, self._policy, self._course = fit, fit.ranks, fit.policy, fit.policy.course
        self._reader = reader
        self._state = StateCheck(fit.train_state)
        self._stability = Stability(fit.train_state, fit.ranks, fit.policy, fit.reporter)
        self._experiments = Experiments(fit.probe)
        self._rollback = Rollback(fit.train_state, fit.ranks, self._course.fallbacks, fit.policy.curves, reader)
        self.checkpoints = CheckpointKeeper(fit.savers, self._course.fallbacks)
        self._reference: Reference | None = None
        self._has_stepped = False
        self._snapshot_due_at = self._gradients_covered = 0

    def reserve_memory(self) -> str | None:
        """Says what the run can roll back from."""
        return self._rollback.reserve(self._policy.options.rollback.snapshots) if self._course.can_roll_back else None

    def begin_fit(self, loaded: str | None, patches: Patches) -> None:
        batch, fallbacks = self._fit.batch_number, self._course.fallbacks
        if paths := [checkpoint.path for checkpoint in fallbacks.checkpoints if checkpoint.can_be_loaded]:
            # The run has rotated since it wrote this list, or has moved to another machine.
            gone = [path for path in paths if path and not self._reader.exists(path)] if self._ranks.rank == 0 else []
            fallbacks.forget_checkpoints(self._ranks.broadcast(gone))
        if loaded and batch and not any(known.batch == batch for known in fallbacks.checkpoints):
            fallbacks.add_checkpoint(self._course.fallback(batch, loaded))
        self.checkpoints.guard(patches, self._admit_checkpoint)
        self.checkpoints.update_pins()
        if damage := self.find_damage():
            where = f" in the checkpoint {loaded}" if loaded else " before the first step"
            self._mend(replace(damage, text=damage.text + where), batch)
        self._take_snapshot()

    # Around a step

    def before_step(self, step: Step, during: Patches) -> None:
        steps, self._reference = self._policy.budgets.steps, None
        # Not before a step has shown that a microbatch fits in memory.
        if self._has_stepped and self._course.wants_reference(*self._experiments.latest_reference(steps)):
            self._reference = self._experiments.measure_reference(steps, self._fit.feed.split(step.batch)[0])
        self._stability.before_step(during)

    def before_update(self) -> None:
        if (count := self._fit.gradients.count) != self._gradients_covered:
            self._gradients_covered = count
            self._rollback.cover_unfrozen_weights()

    def after_step(self, step: Step, incidents: list[Incident], suspicion: Suspicion | None) -> list[Incident]:
        """The step's incidents, with what became of the suspicion."""
        is_taken = not (step.decision.action.abandons_step or step.decision.overflow)
        if is_taken and not self._has_stepped:
            self._state.accept_buffers()
            self._has_stepped = True
        if is_taken and not step.decision.loss_spike:
            self._fit.inquiries.ordinary_batch = step.batch
            if self._reference:
                self._experiments.keep(self._reference)
        alarms = self._stability.after_step(step.number, is_taken, self._fit.outputs)
        if suspicion:
            outcome = self._settle(suspicion, step.number, step.attempt.plan.microbatches)
            incidents = outcome.told_with(incidents)
            if outcome.ruling.action is Action.ROLLBACK and is_taken:
                self._fit.undo.disown_taken_step()
        self.checkpoints.update_pins()
        return alarms + incidents

    def end_batch(self) -> None:
        is_due = (
            self._course.can_roll_back and self._policy.budgets.steps >= self._snapshot_due_at and self._course.is_calm
        )
        rollbacks = self._course.logbook.rollbacks
        is_sound = (is_due or self._course.buffers_bad_at is not None) and self._verify()
        if is_due and is_sound and self._course.logbook.rollbacks == rollbacks:
            self._take_snapshot()

    def end_fit(self) -> None:
        """A run must not exit 0 with weights that the last step ruined."""
        self._verify(may_heal=False)
        if not (self._course.logbook.is_diverged or self._policy.budgets.consecutive_skips):
            self.checkpoints.release_pins()
            if self._course.last_good_checkpoint is None:  # rotation has left only the final one
                self._course.fallbacks.prove()

    # The state

    def find_damage(self, buffers: Named | None = None) -> Incident | None:
        details, ranks = self._state.details(buffers), self._ranks
        if not ranks.total(len(details)):
            return None
        return accounts.of_state(ranks.gather(RankReport(ranks.rank, ranks.hostname, state=details)))

    def _verify(self, may_heal: bool = True) -> bool:
        """Whether the state is finite, after a rollback if it took one."""
        damage = self.find_damage()
        if (
            damage
            and may_heal
            and all("buffer" in x["part"] for x in damage.details)
            and self._course.waits_for_buffers()
        ):
            return False
        self._course.buffers_bad_at = None
        # Between steps the clock has moved on, and the damage belongs to the step before.
        return damage is None or self._mend(damage, max(0, self._fit.batch_number - 1))

    def _mend(self, damage: Incident, batch: int) -> bool:
        outcome = self._settle(self._course.broken(), batch, ())
        self._fit.reporter.incident(*outcome.told_with([damage]))
        return outcome.ruling.action is Action.ROLLBACK

    def _take_snapshot(self) -> None:
        course, batch = self._course, self._fit.batch_number
        fallback = course.fallback(batch)
        if course.can_roll_back and course.fallbacks.make_room(
            self._policy.options.rollback.snapshots, fallback.is_settled
        ):
            self._rollback.take_snapshot(fallback)
        self._snapshot_due_at = self._policy.budgets.steps + course.steps_to_snapshot(batch)

    def _admit_checkpoint(self) -> RestorePoint | None:
        fit, batch = self._fit, self._fit.batch_number
        has_state = any(optimizer.state for optimizer in fit.train_state.optimizers)
        if not self._policy.optimizer_has_stepped and not self._ranks.total(has_state):
            # torch would run a phantom optimizer step to fill it, or save what a sharded load rejects.
            fit.reporter.note(f"the checkpoint at batch {batch} is left out, because no step has been taken yet")
            return None
        if not self._verify():
            fit.reporter.note(f"the checkpoint at batch {batch} is left out, because the state is not finite")
            return None
        fit.health.before_save()
        fit.reporter.flush()
        return self._course.fallback(batch)

    # Suspicions

    def _settle(self, suspicion: Suspicion, batch: int, microbatches: Sequence[Any]) -> Outcome:
        """Experiment, rule and act."""
        course, seen = self._course, self._compare(suspicion, microbatches)
        ruling = course.rule(suspicion, seen)
        while ruling.target and not self._restore(ruling, suspicion):
            course.fallbacks.give_up(ruling.target)
            ruling = course.rule(suspicion, seen)
        if ruling.target:
            done = course.follow_rollback(suspicion, ruling, batch)
            self._experiments.forget()
            self._snapshot_due_at = self._policy.budgets.steps + course.steps_to_snapshot(self._fit.batch_number)
        else:
            done = ruling.reason
            course.follow(suspicion, ruling)
        return Outcome(suspicion, seen, ruling, batch, done)

    def _compare(self, suspicion: Suspicion, microbatches: Sequence[Any]) -> Comparison:
        course = self._course
        if not course.experiments or suspicion.symptom is Symptom.BROKEN:
            return Comparison()
        while (earlier := course.earlier_weights(suspicion)) and not self._rollback.can_restore(earlier):
            course.fallbacks.give_up(earlier)
        borrow = partial(self._rollback.borrowed_weights, earlier) if earlier else None
        return self._experiments.compare(suspicion, course.old_data_from(suspicion), microbatches, borrow)

    def _restore(self, ruling: Ruling, suspicion: Suspicion) -> bool:
        """False if the target is gone, or does not mend the state: no snapshot holds the frozen weights."""
        assert ruling.target is not None
        if not self._rollback.can_restore(ruling.target):
            return False
        self._rollback.restore(ruling.target)
        return suspicion.symptom is not Symptom.BROKEN or self.find_damage() is None
