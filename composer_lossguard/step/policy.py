"""What to do with a step. Every input is agreed between the ranks, so every rank decides alike."""

import math
from dataclasses import replace

from composer_lossguard.options.sections import GuardOptions
from composer_lossguard.reporting.causes import Action, Cause
from composer_lossguard.step.budgets import Budgets
from composer_lossguard.step.curves import Curves
from composer_lossguard.step.evidence import Decision, Evidence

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


class StepPolicy:
    """Takes, skips, clips or halts. `decide` remembers nothing, as a step may be run again, and `commit` runs once."""

    def __init__(self, options: GuardOptions) -> None:
        self.options = options
        self.budgets, self.curves = Budgets(), Curves(options.spikes)
        self.run_length: float = math.inf
        self.droppable: set[Cause] = set()
        """The causes for which a bad row is left out of its step."""
        if options.rows.action == "drop":
            self.droppable = {Cause.BAD_ROW, *[Cause.BAD_TOKEN] * (options.tokens.action == "skip")}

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
