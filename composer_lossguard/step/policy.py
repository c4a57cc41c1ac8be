"""Decides whether a step is taken or skipped, or halts the run. Every input is the same on every rank."""

import math
from dataclasses import replace

from composer_lossguard.options.sections import GuardOptions
from composer_lossguard.reporting.causes import Action, Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.step.budgets import Budgets
from composer_lossguard.step.verdict import Decision, Verdict

_TAKE = Decision(Action.TAKE)


class StepPolicy:
    """Turns a verdict into a decision. Only `commit` changes the counters, since a step may be decided many times."""

    def __init__(self, options: GuardOptions, budgets: Budgets) -> None:
        self._options = options
        self.budgets = budgets
        self.run_length: float = math.inf
        """The number of batches in the whole run, or inf if it is unknown."""

    @property
    def _skip_window(self) -> int:
        return int(min(self._options.skip_window, self.run_length))

    def decide(self, verdict: Verdict) -> Decision:
        """Return what to do about the verdict's worst fault."""
        if not verdict.faults:
            return _TAKE
        fault = self._worst_fault(verdict)
        if fault is None:
            return Decision(Action.TAKE, is_overflow=verdict.is_overflow)
        if fault.cause is Cause.SCALE_COLLAPSE:
            return Decision(Action.HALT, fault, is_overflow=verdict.is_overflow)
        if fault.cause.traits.is_fatal:
            return Decision(Action.HALT, fault)
        if fault.cause.traits.is_nonfinite and self._options.action == "raise":
            return Decision(Action.HALT, fault, "action is raise")

        exceeded_limit = self.budgets.exceeded_limit(self._options, self._skip_window)
        if exceeded_limit is not None:
            return Decision(Action.HALT, fault, exceeded_limit, is_over_budget=True)
        return Decision(Action.SKIP, fault)

    def restrict(self, decision: Decision, can_undo: bool) -> Decision:
        """Replace an action that cannot be carried out: any action in a dry run, and a skip that cannot be undone."""
        if decision.action in (Action.TAKE, Action.WARN):
            return decision
        has_loss_to_train_on = decision.cause is not Cause.INVALID_LOSS
        if self._options.dry_run and has_loss_to_train_on:
            return replace(decision, action=Action.WARN, would=decision.action)
        if decision.action is Action.SKIP and not can_undo:
            reason = "what the optimizer did after its first closure cannot be taken back"
            return Decision(Action.HALT, decision.incident, reason)
        return decision

    def overrules(self, later: Decision, first: Decision) -> bool:
        """Return whether the decision of a later closure replaces the first. SAM and LBFGS run several in a step."""
        if self._options.dry_run and first.has_fault:
            return False  # A real run would have stopped at the first.
        return later.has_fault

    def commit(self, verdict: Verdict, decision: Decision) -> None:
        """Count the step. Call it once for each step."""
        self.budgets.count(verdict, decision, self._skip_window)

    def with_action(self, incident: Incident, batch: int, action: Action, reason: str = "") -> Incident:
        """Return the incident with this action. In a dry run, it only warns of what would be done."""
        incident = incident.decided(batch, action, reason)
        if self._options.dry_run and action is not Action.WARN:
            return replace(incident, action=Action.WARN, would=action)
        return incident

    def _worst_fault(self, verdict: Verdict) -> Incident | None:
        faults = dict(verdict.faults)
        if verdict.is_overflow:
            del faults[Cause.NONFINITE_GRAD]
        if verdict.nonfinite_fault is not None and self._has_scale_collapsed(verdict):
            faults[Cause.SCALE_COLLAPSE] = self._describe_collapse(verdict.nonfinite_fault, verdict)
        return max(faults.values(), key=lambda fault: fault.cause.traits.severity, default=None)

    def _has_scale_collapsed(self, verdict: Verdict) -> bool:
        """Return whether the fp16 loss scale is below its minimum after this non-finite step."""
        scale = verdict.loss_scale
        if scale is None:
            return False
        minimum = self._options.min_loss_scale
        is_dry_run = self._options.dry_run
        if is_dry_run and scale < minimum:
            return False  # A dry run goes on below the minimum, and warns only as it crosses.

        # A skip keeps the scale. A dry run skips nothing, so there any bad gradient lowers it.
        is_lowered = verdict.is_overflow or (is_dry_run and Cause.NONFINITE_GRAD in verdict.faults)
        if is_lowered:
            scale *= verdict.backoff_factor
        return scale < minimum

    def _describe_collapse(self, fault: Incident, verdict: Verdict) -> Incident:
        if fault.cause is Cause.NONFINITE_LOSS:
            blame = "the forward pass is at fault"
        else:
            blame = "the loss is finite, so the backward pass is at fault"
        text = (
            f"the fp16 loss scale is {verdict.loss_scale:g} and cannot stay above min_loss_scale "
            f"({self._options.min_loss_scale:g}); {blame}: {fault.text}"
        )
        return Incident(Cause.SCALE_COLLAPSE, text, fault.ranks, fault.details)
