"""Words the state machine's outcome as an incident: what happened, what it cost, and what to do."""

from dataclasses import dataclass, replace

from composer_lossguard.monitors.signs import Alarm
from composer_lossguard.recovery.states import Blame, Outcome, Symptom
from composer_lossguard.reporting.causes import Action, Cause
from composer_lossguard.reporting.incidents import Detail, Incident
from composer_lossguard.utils.text import counted

_KEPT_DETAILS = 12


def _joined(incidents: list[Incident], new: Incident) -> list[Incident]:
    """It takes in the step's warnings about early signs, which would say that training goes on."""
    warnings = [x for x in incidents if x.cause is new.cause is Cause.INSTABILITY]
    signs = [detail for x in warnings for detail in x.details if detail not in new.details]
    return [*(x for x in incidents if x not in warnings), replace(new, details=[*new.details, *signs])]


@dataclass(frozen=True)
class OutcomeMessage:
    """An outcome, and what else its message tells."""

    outcome: Outcome
    batch: int
    steps_since: int
    """Since the suspicion began."""
    alarm: Alarm
    new_lr: float
    lr_scale: float
    tokens_a_step: float
    is_dry_run: bool

    def added_to(self, incidents: list[Incident]) -> list[Incident]:
        """It completes the incident that raised the suspicion, which is the last, or else adds one."""
        outcome, symptom = self.outcome, self.outcome.suspicion.symptom
        if outcome.action is Action.TAKE:
            is_of_spike = symptom is Symptom.LOSS_SPIKE
            return [self._tested_spike(x) if is_of_spike and x.cause is Cause.SPIKE else x for x in incidents]
        if symptom not in (Symptom.NONFINITE_STATE, Symptom.TOO_MANY_SKIPS):
            incidents = _joined(incidents, self._what_happened())
        *others, own = incidents
        own = replace(own, details=[*own.details[:_KEPT_DETAILS], *self._test_result()])
        if outcome.action is Action.SKIP:
            own = replace(own, reason="the data is at fault and the weights are unharmed")
        elif outcome.action is Action.ROLLBACK:
            own = replace(own, extent=self._extent(), advice=self._about_the_lr())
        own = own.decided(self.batch, outcome.action, outcome.reason)
        if self.is_dry_run and outcome.action is not Action.WARN:
            own = replace(own, action=Action.WARN, would=outcome.action)
        return [*others, own]

    def _tested_spike(self, spike: Incident) -> Incident:
        spike = replace(spike, details=[*spike.details[:_KEPT_DETAILS], *self._test_result()])
        if self.outcome.blame is not Blame.DATA:
            return spike
        return replace(spike, advice="The weights are as good as before, so the data changed: check that it should.")

    def _what_happened(self) -> Incident:
        outcome, suspicion = self.outcome, self.outcome.suspicion
        loss: Detail = {"signal": "loss", "value": suspicion.level, "expected": suspicion.expected}
        match suspicion.symptom:
            case Symptom.RUNAWAY_SIGN:
                text = f"{self.alarm}, and the loss stopped falling"
                return Incident(Cause.INSTABILITY, text, details=[self.alarm.detail()])
            case Symptom.ODD_DATA_ENDED:
                first, last = self.batch + 1 - self.steps_since, self.batch - 1
                text = f"batches {first} to {last} hold noise, which taught nothing and raised the loss on other data"
                return Incident(Cause.SPIKE, text, details=[{**loss, "first_batch": first, "last_batch": last}])
            case Symptom.WEIGHTS_EDITED:
                text = "something other than the optimizer changed the weights, and made them worse"
                return Incident(Cause.DIVERGENCE, text, details=[{**loss, "outside_update": True}])
            case Symptom.LAST_STEP:
                return Incident(Cause.DIVERGENCE, "the final weights are worse than earlier ones", details=[loss])
        verb = "jumped" if suspicion.symptom is Symptom.LOSS_SPIKE else "rose"
        why = "because the weights got worse" if outcome.blame is Blame.WEIGHTS else "and the data may be the cause"
        text = f"the loss {verb} from {suspicion.expected:.4g} to {suspicion.level:.4g}, {why}"
        return Incident(
            Cause.DIVERGENCE, text, details=[{**loss, "lr_evidence": True} if outcome.has_lr_evidence else loss]
        )

    def _extent(self) -> str:
        steps, tokens = self.outcome.steps_undone, self.outcome.steps_undone * self.tokens_a_step
        return (
            f"to {self.outcome.restored} ({counted(steps, 'step')}{f', about {tokens:,.0f} tokens' if tokens else ''})"
        )

    def _about_the_lr(self) -> str:
        if self.outcome.took_cuts_back:
            return "A lower learning rate did not help, so it is not the cause, and the cut was taken back."
        if self.outcome.lowered_lr_from is None:
            return ""
        to = "would be lowered" if self.is_dry_run else f"is now at most {self.lr_scale * self.new_lr:.3g}"
        return f"The learning rate was too high at {self.lr_scale * self.outcome.lowered_lr_from:.3g}, and {to}."

    def _test_result(self) -> list[Detail]:
        outcome, symptom, details = self.outcome, self.outcome.suspicion.symptom, list[Detail]()
        if outcome.comparison or symptom is Symptom.TOO_MANY_SKIPS:
            blame = Blame.DATA if symptom is Symptom.ODD_DATA_ENDED else outcome.blame  # the data did that harm
            details.append({"blame": blame.value, **(outcome.comparison.figures() if outcome.comparison else {})})
        if outcome.restored:
            details.append({"restored_batch": outcome.restored.batch, "steps_undone": outcome.steps_undone})
            if outcome.lowered_lr_from is not None:
                details[-1]["lowered_lr_from"] = outcome.lowered_lr_from
        return details
