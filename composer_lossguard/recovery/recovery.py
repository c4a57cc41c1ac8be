"""The one owner of rollbacks. It acts on each `Finding`, within the budget of rollbacks.

A rollback throws work away, so a small rise of the loss is no reason for one. Re-warming, a new epoch or augmentation
can cause such a rise in a healthy run.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from composer_lossguard.recovery.earlier_states import EarlierStates
from composer_lossguard.recovery.failures import Failures
from composer_lossguard.recovery.finding import Finding, LRCut
from composer_lossguard.recovery.learning_rate import LearningRate
from composer_lossguard.recovery.memory import RollbackMemory
from composer_lossguard.recovery.snapshot_keeper import SnapshotKeeper
from composer_lossguard.reporting.causes import Action, Cause
from composer_lossguard.reporting.incidents import Detail, Incident
from composer_lossguard.reporting.lost_work import LostWork
from composer_lossguard.step.feature import Feature, Run
from composer_lossguard.step.records import Step
from composer_lossguard.step.restore_points import RestorePoint, RestorePoints
from composer_lossguard.utils.text import counted

# Damage within this many snapshot intervals of a rollback is the same damage again.
_REPEAT_INTERVALS = 2
# This many intervals of ordinary steps earn one rollback back. A shorter interval counts as `_SHORTEST_INTERVAL`.
_EARNING_INTERVALS = 10
_SHORTEST_INTERVAL = 10


class Recovery(Feature):
    """Rolls the run back. Every method decides from numbers that all ranks share."""

    def __init__(
        self,
        run: Run,
        earlier: EarlierStates,
        keeper: SnapshotKeeper,
        learning_rate: LearningRate,
        failures: Failures,
        after_rollback: Sequence[Callable[[], None]],
    ) -> None:
        """`after_rollback` has the checks drop their evidence about the weights that are gone."""
        self._run = run
        self._options = run.options.rollback
        self._budgets = run.budgets
        self._earlier = earlier
        self._keeper = keeper
        self._learning_rate = learning_rate
        self._failures = failures
        self._after_rollback = after_rollback
        self._points = run.stored.section("restore_points", RestorePoints)
        self._work = run.stored.section("work", LostWork)
        self._memory = run.stored.section("recovery", RollbackMemory)

    @property
    def _is_repeat(self) -> bool:
        """Whether the last rollback is so recent that any damage now is the same damage again."""
        if self._memory.rolled_back_at is None:
            return False
        return self._budgets.steps - self._memory.rolled_back_at <= _REPEAT_INTERVALS * self._options.interval

    def after_step(self, step: Step) -> Iterable[Incident]:
        """Count an ordinary step towards earning a rollback back."""
        if not step.decision.is_ordinary or step.is_suspect:
            return ()
        memory = self._memory
        memory.calm_steps += 1
        if memory.calm_steps >= _EARNING_INTERVALS * max(self._options.interval, _SHORTEST_INTERVAL):
            memory.calm_steps = 0
            memory.spent = max(0, memory.spent - 1)
            self._budgets.forget_excuses()
        return ()

    def recover(self, incidents: list[Incident], step: Step | None) -> list[Incident]:
        answered = []
        for incident in incidents:
            if incident.cause is Cause.NONFINITE_STATE:
                # The learning rate is kept, since a finite update does not write a NaN.
                incident = Finding.of(incident, self._earlier.points(), LRCut.NEVER)
            elif step is not None and incident is step.incident and self._has_too_many_skips(step):
                incident = self._instead_of_halt(step, incident)

            if not isinstance(incident, Finding):
                answered.append(incident)
            elif not self._is_moot(incident):
                answered += self._answer(incident)
        return answered

    def _has_too_many_skips(self, step: Step) -> bool:
        return step.decision.is_over_budget and not self._run.options.dry_run

    def _instead_of_halt(self, step: Step, halt: Incident) -> Incident:
        """Return a finding, or a skip if no rollback could help. Keep the halt if too many skips have been excused."""
        instead = self._failures.find(step, halt)
        if isinstance(instead, Finding) or self._budgets.excuse_skips(self._run.options):
            return instead
        return replace(halt, details=instead.details)

    def _is_moot(self, finding: Finding) -> bool:
        """Return whether a finding that need not be acted on is about weights that a rollback has replaced."""
        has_just_rolled_back = self._memory.rolled_back_at == self._budgets.steps
        return finding.weights_still_work and has_just_rolled_back

    def _answer(self, finding: Finding) -> list[Incident]:
        """Roll back if that can be done, and return the incident that says what was done."""
        if finding.advice_if_repeated and self._is_repeat:
            finding = replace(finding, advice=finding.advice_if_repeated)
        incident = self._roll_back(finding)
        if finding.weights_still_work and not incident.is_rollback:
            return []
        return [incident]

    def _roll_back(self, finding: Finding) -> Incident:
        """Restore the first of the targets that can be restored, and return the incident with the outcome.

        If there is no rollback, the incident's action is HALT and its reason says why.
        """
        policy = self._run.policy
        obstacle = self._obstacle(finding.cut)
        if obstacle is not None:
            return policy.with_action(finding, finding.batch, Action.HALT, obstacle)
        for point in finding.targets:
            if self._run.options.dry_run or self._keeper.restore(point):
                return policy.with_action(self._record(finding, point), finding.batch, Action.ROLLBACK)
            self._points.forget(point)
        reason = "there is no better snapshot or checkpoint to go back to"
        return policy.with_action(finding, finding.batch, Action.HALT, reason)

    def _obstacle(self, cut: LRCut) -> str | None:
        """Return why the run may not roll back, or None if it may."""
        if self._memory.spent >= self._options.max_rollbacks:
            return f"no rollback is left, of {self._options.max_rollbacks}"
        if cut is LRCut.ALWAYS and self._is_repeat and self._learning_rate.backoff.is_lr_cleared:
            return "neither a rollback nor a lower learning rate has helped"
        return None

    def _record(self, finding: Finding, point: RestorePoint) -> Incident:
        """Adjust the learning rate, count the rollback, and return the incident with what was undone and lowered."""
        steps_undone = self._earlier.steps_since(point)
        detail: Detail = {"restored_batch": point.batch, "steps_undone": steps_undone}
        steps_to_damage = self._budgets.steps - max(point.step, self._memory.rolled_back_at or 0)
        lr_sentence = self._learning_rate.roll_back(point, finding.cut, self._is_repeat, steps_to_damage, detail)
        advice = f"{lr_sentence} {finding.advice}".strip()
        extent = f"to {point} ({_describe_work(steps_undone, self._work.tokens_a_step)})"

        self._memory.spent += 1
        self._memory.calm_steps = 0
        self._memory.rolled_back_at = self._budgets.steps
        if not self._run.options.dry_run:
            self._budgets.count_rollback(steps_undone)
            self._points.go_back_to(point, self._budgets.steps_taken)
            self._work.go_back_to(point.work)
        for callback in self._after_rollback:
            callback()
        return replace(finding.with_detail(detail), extent=extent, advice=advice)


def _describe_work(steps: int, tokens_a_step: float) -> str:
    """Return, say, "19 steps, about 18,356 tokens"."""
    words = counted(steps, "step")
    tokens = steps * tokens_a_step
    if tokens:
        words += f", about {tokens:,.0f} tokens"
    return words
