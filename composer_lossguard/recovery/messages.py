"""Words the state machine's outcome as an incident: what happened, what it cost, and what to do."""

from dataclasses import replace

from composer_lossguard.monitors.signs import Alarm
from composer_lossguard.recovery.states import Blame, Outcome, Symptom
from composer_lossguard.reporting.causes import Action, Cause
from composer_lossguard.reporting.incidents import Detail, Incident
from composer_lossguard.utils.text import counted

_KEPT_DETAILS = 12


def _what_happened(outcome: Outcome, batch: int, steps: int, alarm: Alarm) -> Incident:
    suspicion, symptom = outcome.suspicion, outcome.suspicion.symptom
    loss = f"from {suspicion.expected:.4g} to {suspicion.level:.4g}"
    details: list[Detail] = [{"signal": "loss", "value": suspicion.level, "expected": suspicion.expected}]
    if symptom is Symptom.RUNAWAY_SIGN:
        return Incident(Cause.INSTABILITY, f"{alarm}, and the loss stopped falling", details=[alarm.detail()])
    if symptom is Symptom.ODD_DATA_ENDED:
        first, last = batch - (steps - 1 - suspicion.began), batch - 1
        text = f"batches {first} to {last} hold noise, which taught the model nothing and raised its loss on other data"
        return Incident(Cause.SPIKE, text, details=[{**details[0], "first_batch": first, "last_batch": last}])
    if symptom is Symptom.WEIGHTS_EDITED:
        text = "something other than the optimizer changed the weights, and made them worse"
        return Incident(Cause.DIVERGENCE, text, details=[{**details[0], "outside_update": True}])
    if symptom is Symptom.LAST_STEP:
        return Incident(Cause.DIVERGENCE, "the final weights are worse than earlier ones", details=details)
    verb = "jumped" if symptom is Symptom.LOSS_SPIKE else "rose"
    why = "because the weights got worse" if outcome.blame is Blame.WEIGHTS else "and the data may be the cause"
    details[0].update({"lr_evidence": True} if outcome.has_lr_evidence else {})
    return Incident(Cause.DIVERGENCE, f"the loss {verb} {loss}, {why}", details=details)


def _what_was_done(outcome: Outcome, new_lr: float, lr_scale: float, tokens: float, is_dry: bool) -> list[str]:
    if outcome.restored is None:
        return [outcome.reason]
    steps = counted(outcome.steps_undone, "step") + f" and about {tokens:,.0f} tokens" * (tokens > 0)
    done = [f"{'It would go' if is_dry else 'The run went'} back to {outcome.restored}, which undoes {steps}"]
    if outcome.lowered_lr_from is not None:
        to = "would be lowered" if is_dry else f"is now at most {lr_scale * new_lr:.3g}"
        done.append(f"The learning rate was too high at {lr_scale * outcome.lowered_lr_from:.3g}, and {to}")
    if outcome.took_cuts_back:
        done.append("A lower learning rate did not help, so it is not the cause, and the cut was taken back")
    return done


def _test_result(outcome: Outcome) -> list[Detail]:
    compared, point = outcome.comparison, outcome.restored
    tested = compared or outcome.suspicion.symptom is Symptom.TOO_MANY_SKIPS
    blame = Blame.DATA if outcome.suspicion.symptom is Symptom.ODD_DATA_ENDED else outcome.blame  # it did the harm
    details: list[Detail] = [{"blame": blame.value, **(compared.figures() if compared else {})}] if tested else []
    if point and outcome.action is Action.ROLLBACK:
        details.append({"restored_batch": point.batch, "steps_undone": outcome.steps_undone})
        details[-1].update({} if outcome.lowered_lr_from is None else {"lowered_lr_from": outcome.lowered_lr_from})
    return details


def with_outcome(
    incidents: list[Incident],
    outcome: Outcome,
    batch: int,
    steps: int,
    alarm: Alarm,
    new_lr: float,
    lr_scale: float,
    tokens_undone: float,
    is_dry: bool,
) -> list[Incident]:
    """The outcome completes the incident that raised the suspicion, which is the last, or else adds one."""
    symptom, details = outcome.suspicion.symptom, _test_result(outcome)
    if outcome.action is Action.TAKE:
        note = "The weights are as good as before, so the data changed" if outcome.blame is Blame.DATA else ""
        return [
            replace(x, details=[*x.details[:_KEPT_DETAILS], *details]).decided(batch, x.action, note)
            if x.cause is Cause.SPIKE and symptom is Symptom.LOSS_SPIKE
            else x
            for x in incidents
        ]
    if symptom not in (Symptom.NONFINITE_STATE, Symptom.TOO_MANY_SKIPS):
        incidents = [*incidents, _what_happened(outcome, batch, steps, alarm)]
    done = _what_was_done(outcome, new_lr, lr_scale, tokens_undone, is_dry)
    if outcome.action is Action.SKIP:
        done = ["The data is at fault and the weights are unharmed, so the skipping goes on"]
    *others, own = incidents
    own = replace(
        own,
        details=[*own.details[:_KEPT_DETAILS], *details],
        reason="" if outcome.action is Action.SKIP else own.reason,
    )
    would = outcome.action if is_dry and outcome.action is not Action.WARN else None
    return [*others, replace(own.decided(batch, Action.WARN if is_dry else outcome.action, *done), would=would)]
