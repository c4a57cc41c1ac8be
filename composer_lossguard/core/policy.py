"""What to do with a step. Every input is agreed between the ranks, so every rank decides alike."""

import math
from dataclasses import dataclass, field, replace

from composer_lossguard.curves.spike_rule import Spike
from composer_lossguard.curves.trend import Curves
from composer_lossguard.options.sections import GuardOptions
from composer_lossguard.reporting.causes import Action, Cause
from composer_lossguard.reporting.stored_state import Stored

NONFINITE = frozenset({Cause.NONFINITE_LOSS, Cause.NONFINITE_GRAD})
# Losing this share of the rows over so many steps is no longer rare bad data.
_ALARMING_SHARE, _RECENT_STEPS = 0.05, 50
# A spike's gradient is left alone within this factor of its usual norm, as the run's own clipping often leaves it.
_CLIPPED_FROM = 3
_BY_SEVERITY = (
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


@dataclass(frozen=True)
class Evidence:
    """The result of an attempt at a step."""

    faults: frozenset[Cause] = frozenset()
    loss: float = math.nan
    grad_norm: float = math.nan
    scheduled_lr: float = 0.0
    """The mean over the ranks, whose callbacks may each have set their own."""
    loss_scale: float | None = None
    """Under fp16, where a step is not finite: the scale, and in `backoff` what an overflow multiplies it by."""
    backoff: float = 1.0
    rows: int = 0
    dropped_rows: int = 0
    dropped_for: frozenset[Cause] = frozenset()
    found_rows: int = 0
    """Bad rows that the attempt still held, and that another could leave out."""
    strains_optimizer: bool = False
    """The gradient is so large that its square might not fit the optimizer's state."""
    clipped_norm: float | None = None
    """The gradient norm after the run's own clipping."""


@dataclass(frozen=True)
class Decision:
    """What becomes of a step."""

    action: Action = Action.TAKE
    cause: Cause | None = None
    reason: str = ""
    loss_spike: Spike | None = None
    norm_spike: Spike | None = None
    usual_norm: float = math.inf
    overflow: bool = False
    """An fp16 overflow, which is the scaler's business."""
    is_over_budget: bool = False
    """It halts only because too many steps have been skipped."""
    would: Action | None = None
    """In a dry run, the action that was not taken."""
    lesser_faults: tuple[tuple[Cause, Action], ...] = ()
    """Lesser faults of the same step, and what became of them."""

    @property
    def is_taken(self) -> bool:
        return not (self.action.abandons_step or self.overflow)

    @property
    def is_sound(self) -> bool:
        """Whether the step's loss and gradient are finite, and can join the curves."""
        return self.cause in (None, Cause.SPIKE) and not self.overflow


@dataclass
class Budgets(Stored):
    """Counts of the steps and rows that were taken and lost."""

    steps: int = 0
    """Steps judged. Unlike Composer's clock it is never reset."""
    steps_taken: int = 0
    skipped_total: int = 0
    dropped_rows_total: int = 0
    consecutive_skips: int = 0
    budget_skips: list[int] = field(default_factory=list)
    nonfinite_streak: int = 0
    recent_rows: int = 0
    recent_drops: int = 0
    has_reported_drops: bool = False

    def exceeded_limit(self, options: GuardOptions, window: int) -> str | None:
        """Which budget one more skip would exceed."""
        if (in_a_row := self.consecutive_skips + 1) > options.max_consecutive_skips:
            return f"{in_a_row} bad steps in a row exceed max_consecutive_skips ({options.max_consecutive_skips})"
        allowed = max(options.max_consecutive_skips, math.floor(options.max_skip_fraction * window + 1e-9))
        if (skips := len(self._within(window)) + 1) > allowed:
            return f"{skips} bad steps in {window} exceed max_skip_fraction ({options.max_skip_fraction})"
        return None

    def first_counted_skip(self, options: GuardOptions) -> int:
        """The first of the skips that have spent a budget."""
        in_a_row = self.consecutive_skips > options.max_consecutive_skips
        return self.budget_skips[-self.consecutive_skips if in_a_row else 0 :][0]

    def _within(self, window: int) -> list[int]:
        return [step for step in self.budget_skips if step > self.steps - window]

    def count(self, evidence: Evidence, decision: Decision, window: int) -> None:
        cause = decision.cause
        if decision.action.abandons_step:
            self.skipped_total += 1
            if cause is not Cause.SPIKE:
                self.budget_skips = [*self._within(window), self.steps]
                self.consecutive_skips += 1
        elif not decision.overflow:
            self.steps_taken += 1
            self.consecutive_skips = 0
            self.dropped_rows_total += evidence.dropped_rows
        if cause in (None, Cause.SPIKE):
            self.nonfinite_streak = 0
        elif cause and cause.traits.is_nonfinite:
            self.nonfinite_streak += 1
        self.recent_rows += evidence.rows
        self.recent_drops += evidence.dropped_rows
        self.steps += 1

    def lasting_drop_share(self) -> float | None:
        """The share of rows that were dropped, when it has just become alarming."""
        if self.steps % _RECENT_STEPS:
            return None
        share, was_reported = self.recent_drops / max(self.recent_rows, 1), self.has_reported_drops
        self.recent_rows = self.recent_drops = 0
        self.has_reported_drops = share > _ALARMING_SHARE / (2 if was_reported else 1)
        return share if self.has_reported_drops and not was_reported else None

    def clear(self) -> None:
        self.consecutive_skips, self.budget_skips, self.nonfinite_streak = 0, [], 0


class StepPolicy:
    """Takes, skips, clips or halts. `decide` remembers nothing, as a step may be run again, and `commit` runs once."""

    def __init__(self, options: GuardOptions) -> None:
        self.options = options
        self.budgets = Budgets()
        acts_on_spikes = options.spikes.action in ("clip", "skip") or options.rollback.max_rollbacks > 0
        self.curves = Curves(options.spikes, learns_sources=acts_on_spikes)
        self.run_length: float = math.inf
        self.droppable: set[Cause] = set()
        """The causes for which a bad row is left out of its step."""
        if options.rows.action == "drop":
            self.droppable = {Cause.BAD_ROW, Cause.BAD_TOKEN} if options.tokens.action == "skip" else {Cause.BAD_ROW}

    @property
    def skip_window(self) -> int:
        return int(min(self.options.skip_window, self.run_length))

    def decide(self, evidence: Evidence, can_undo: bool = True) -> Decision:
        cause = self.worst_fault(evidence)
        overflow = self._overflows(evidence) and cause in (None, Cause.SCALE_COLLAPSE)
        decision = self._for_fault(cause, evidence) if cause else Decision() if overflow else self._for_spikes(evidence)
        if self.options.dry_run:
            decision = self._only_warn(decision, evidence)
        if decision.action is Action.SKIP and not can_undo:
            reason = "what the optimizer did after its first closure cannot be taken back"
            decision = Decision(Action.HALT, decision.cause, reason)
        if overflow or evidence.faults or evidence.dropped_rows:
            return replace(decision, overflow=overflow, lesser_faults=self._lesser_faults(evidence, decision))
        return decision

    def commit(self, evidence: Evidence, decision: Decision) -> None:
        self.budgets.count(evidence, decision, self.skip_window)
        if decision.is_sound:
            self.curves.observe(evidence.loss, evidence.grad_norm)

    def worst_fault(self, evidence: Evidence) -> Cause | None:
        """The fault that decides the step's fate."""
        if not evidence.faults and not evidence.dropped_rows:
            return None
        options, faults = self.options, set(evidence.faults)
        # A dry run goes on with stand-ins for bad ids, so any other fault of the step is the worse one.
        if options.tokens.action == "replace" or (options.dry_run and len(faults) > 1):
            faults.discard(Cause.BAD_TOKEN)
        if options.replay == "retry":
            faults.discard(Cause.TRANSIENT)
        if self._overflows(evidence):
            faults.discard(Cause.NONFINITE_GRAD)
        if self._collapses(evidence):
            faults.add(Cause.SCALE_COLLAPSE)
        if self.loses_too_many_rows(evidence):
            faults |= evidence.dropped_for
        return next((cause for cause in _BY_SEVERITY if cause in faults), None)

    def is_nonfinite(self, evidence: Evidence) -> bool:
        """Return whether the loss or the gradient is not finite, other than by an fp16 overflow."""
        return bool(evidence.faults & NONFINITE) and not self._overflows(evidence)

    def loses_too_many_rows(self, evidence: Evidence, more: int = 0) -> bool:
        lost = evidence.dropped_rows + more
        return lost > self.options.rows.max_share * evidence.rows or lost >= evidence.rows > 0

    def overrules(self, later: Decision, first: Decision) -> bool:
        """Whether a later closure of the same step, as SAM and LBFGS run them, changes its fate."""
        is_fault = later.cause not in (None, Cause.SPIKE)
        return is_fault and not (self.options.dry_run and first.cause not in (None, Cause.SPIKE))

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

    def _for_fault(self, cause: Cause, evidence: Evidence) -> Decision:
        options = self.options
        if cause in (Cause.INVALID_LOSS, Cause.SCALE_COLLAPSE, Cause.NONFINITE_STATE):
            return Decision(Action.HALT, cause)
        if cause is Cause.BAD_TOKEN and options.tokens.action == "raise":
            return Decision(Action.HALT, cause, "tokens.action is raise")
        if cause.traits.is_nonfinite and options.action == "raise":
            return Decision(Action.HALT, cause, "action is raise")
        if exceeded_limit := self.budgets.exceeded_limit(options, self.skip_window):
            return Decision(Action.HALT, cause, exceeded_limit, is_over_budget=True)
        if self.droppable and self.loses_too_many_rows(evidence, evidence.found_rows):
            bad = evidence.dropped_rows + evidence.found_rows
            return Decision(Action.SKIP, cause, f"{bad} of {evidence.rows} rows are bad, which exceeds rows.max_share")
        return Decision(Action.SKIP, cause)

    def _for_spikes(self, evidence: Evidence) -> Decision:
        curves, chosen = self.curves, self.options.spikes.action
        loss_spike, norm_spike = curves.loss.judge(evidence.loss), curves.norm.judge(evidence.grad_norm)
        if not (loss_spike or norm_spike):
            return Decision()
        spiking = Decision(Action.WARN, Cause.SPIKE, "", loss_spike, norm_spike, curves.norm.expected)
        is_known_source = loss_spike is not None and curves.is_known_source(loss_spike)
        if chosen == "ignore" or (is_known_source and not norm_spike):
            return replace(spiking, action=Action.TAKE, cause=None)
        if chosen == "warn":
            return spiking
        if chosen == "skip" and not is_known_source:
            return replace(spiking, action=Action.SKIP)
        norm = evidence.grad_norm if evidence.clipped_norm is None else evidence.clipped_norm
        is_large = norm > _CLIPPED_FROM * spiking.usual_norm or (norm_spike and norm > 0.99 * evidence.grad_norm)
        return replace(spiking, action=Action.CLIP if is_large else Action.WARN)

    def _only_warn(self, decision: Decision, evidence: Evidence) -> Decision:
        # Without a loss there is nothing to train on, even in a dry run.
        if decision.action in (Action.TAKE, Action.WARN) or decision.cause is Cause.INVALID_LOSS:
            return decision
        drops = decision.cause in self.droppable and evidence.found_rows and not decision.reason
        return replace(decision, action=Action.WARN, would=Action.DROP if drops else decision.action)

    def _lesser_faults(self, evidence: Evidence, decision: Decision) -> tuple[tuple[Cause, Action], ...]:
        is_lost = decision.action.abandons_step
        lesser_faults = dict.fromkeys(sorted(evidence.dropped_for), Action.SKIP if is_lost else Action.DROP)
        if Cause.BAD_TOKEN in evidence.faults:
            lesser_faults[Cause.BAD_TOKEN] = Action.REPLACE if self.options.tokens.action == "replace" else Action.WARN
        if Cause.TRANSIENT in evidence.faults:
            lesser_faults[Cause.TRANSIENT] = Action.SKIP if is_lost else Action.RETRY
        return tuple((cause, action) for cause, action in lesser_faults.items() if cause is not decision.cause)
