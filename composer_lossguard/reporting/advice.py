"""Chooses the advice for an incident. Each piece is one sentence, and the console and alerts quote only the first."""

from collections.abc import Sequence

from composer_lossguard.reporting.causes import TIPS_WITHOUT_TEXT, Cause, Tip
from composer_lossguard.reporting.facts import Facts
from composer_lossguard.reporting.incidents import Detail
from composer_lossguard.reporting.restart import as_phrase, is_damaged_load, to_lower_lr

_NONFINITE_CAUSES = (Cause.NONFINITE_LOSS, Cause.NONFINITE_GRAD, Cause.NONFINITE_STATE, Cause.SCALE_COLLAPSE)
_SMALLEST_FLOAT16 = 6e-8
_MAX_SENTENCES = 3


def advise(cause: Cause, facts: Facts, details: Sequence[Detail]) -> list[str]:
    """Return what the user should try, most promising first.

    If the evidence settles the reason, return only that. General tips would then mislead.
    """
    explanation = _certain_explanation(cause, facts, details)
    if explanation is not None:
        return [explanation]

    advice = []
    if cause.traits.is_unstable:
        advice += _advice_on_updates(facts, details)
    if cause in _NONFINITE_CAUSES or cause is Cause.DIVERGENCE:
        advice += _advice_on_numerics(cause, facts, details)
    for tip in _general_tips(cause, details):
        sentence = _format_tip(tip, facts, details)
        if sentence is not None:
            advice.append(sentence)
    return advice[:_MAX_SENTENCES]


def _general_tips(cause: Cause, details: Sequence[Detail]) -> list[Tip]:
    """Return the cause's tips, or others if the bad data is no text, so that no tokenizer or fingerprint applies."""
    has_no_tokens = cause is Cause.BAD_TOKEN and len(_details_with("is_token", details)) == len(details)
    is_named = _details_with("fingerprint", details) or _details_with("fingerprints", details)
    has_no_fingerprints = cause is Cause.BAD_ROW and not is_named
    if details and (has_no_tokens or has_no_fingerprints):
        return TIPS_WITHOUT_TEXT
    return cause.traits.tips


def _details_with(key: str, details: Sequence[Detail]) -> list[Detail]:
    return [detail for detail in details if key in detail]


def _certain_explanation(cause: Cause, facts: Facts, details: Sequence[Detail]) -> str | None:
    """Return the reason for the incident and its remedy, or None if the evidence leaves the reason open."""
    if cause.traits.is_unstable and facts.is_lr_cleared:
        return (
            "A lower learning rate did not slow the damage, so look at the optimizer's state, the weight decay and "
            "the callbacks."
        )

    is_only_about_length = bool(details) and all("length" in detail for detail in details)
    if cause is Cause.BAD_TOKEN and is_only_about_length:
        return (
            f"A row has {details[0]['length']} tokens, and the model takes {details[0].get('limit')}: set the "
            "dataset's max_seq_len to that, or raise the model's."
        )

    if cause is Cause.SPIKE:
        was_rolled_back = bool(_details_with("restored_batch", details))
        was_noise = bool(_details_with("last_batch", details))
        if was_rolled_back or was_noise:
            return "Look at the data of these batches, and at what prepares it."

    if cause in _NONFINITE_CAUSES:
        return _explain_nonfinite(facts, details)
    return None


def _explain_nonfinite(facts: Facts, details: Sequence[Detail]) -> str | None:
    """Return the mistake in the set-up that produces NaN or inf, if the facts show one."""
    if facts.bad_buffers and facts.good_steps:
        return (
            f"The buffer {facts.bad_buffers[0]!r} is not finite. It is not persistent, so no skip restores it: "
            "register it with persistent=True."
        )
    if facts.bad_buffers:
        return (
            f"The buffer {facts.bad_buffers[0]!r} is not finite, and the guard has seen no good step. If the model "
            "is built on the meta device, compute the buffer again after that, or set model.init_device: cpu."
        )

    was_bad_from_the_start = is_damaged_load(details)
    if was_bad_from_the_start and facts.loaded:
        return f"The value was there as soon as {facts.loaded} had been loaded, so start from an earlier checkpoint."
    if was_bad_from_the_start:
        return (
            "Check how the tensor is initialised. If the model is built on the meta device, initialise every module "
            "after that, or set model.init_device: cpu."
        )

    eps_underflows = facts.has_float16_weights and facts.eps is not None and facts.eps < _SMALLEST_FLOAT16
    if eps_underflows and facts.good_steps:
        return (
            f"The model trains weights of float16, in which the optimizer's eps of {facts.eps:g} is 0: keep "
            "them in float32 with precision: amp_bf16, or set optimizer.eps: 1.0e-4."
        )
    return None


def _advice_on_updates(facts: Facts, details: Sequence[Detail]) -> list[str]:
    """Advise on a divergence or an instability.

    Blame the learning rate only if a stability metric was growing, or a rollback's cut of it is still in force.
    """
    alarms = _details_with("remedy", details)
    alarm_blames_lr = any("learning rate" in str(alarm["remedy"]) for alarm in alarms)
    has_lr_evidence = any(detail.get("lr_evidence") for detail in details)

    advice = []
    if alarms:
        advice.append(_describe_alarm(alarms[0]))

    if facts.lowered_rate:
        setting = f"optimizer.lr: {facts.lowered_rate:.2g}"
        advice.append(f"The guard has lowered the learning rate, so for a new run set no more than {setting}.")
    elif alarm_blames_lr or has_lr_evidence:
        if not alarms:
            advice.append("Lower the learning rate: a stability metric was growing too.")
        if facts.tried and facts.option("rollback.lr_factor") == 1:
            advice.append("To have a rollback lower the learning rate, set rollback.lr_factor: 0.25.")
        advice.append(f"To lower the learning rate of a run that autoresumes, set {as_phrase(to_lower_lr(facts))}.")
    elif not alarms:
        advice.append("Nothing points at the learning rate, so first look at the data, the model and the optimizer.")
    return advice


def _describe_alarm(alarm: Detail) -> str:
    """Name the stability metric that grew, its layer and its remedy, in one sentence."""
    subject = f"The stability metric {alarm.get('sign')}"
    if alarm.get("layer"):
        subject += f" in {alarm['layer']!r}"
    value = alarm.get("value")
    if isinstance(value, float):
        value = f"{value:.3g}"
    remedy = str(alarm["remedy"])
    return f"{subject} reached {value}: {remedy[:1].lower()}{remedy[1:]}"


def _advice_on_numerics(cause: Cause, facts: Facts, details: Sequence[Detail]) -> list[str]:
    """Advise on the data or the module that a replay or a probe has blamed, on the start, and on float16."""
    origins = _details_with("module", details)
    probe_blames_data = any(detail.get("blame") == "data" for detail in details)
    module_got_bad_input = bool(origins) and origins[0].get("nonfinite_input")

    advice = []
    if module_got_bad_input:
        module = origins[0]["module"]
        advice.append(
            f"The input of {module!r} was not finite: look at these batches, and at what computes that input."
        )
    elif probe_blames_data:
        advice.append("Look at these batches and at what prepares them, since the weights get through other data.")
    elif origins:
        advice.append(check_numerics(f"the module {origins[0]['module']!r}", facts))
    if facts.good_steps == 0:
        advice.append("The guard has seen no good step, so check the inputs and the weights that it began from.")
    # The general tip of scale_collapse says the same.
    if facts.precision == "amp_fp16" and cause is not Cause.SCALE_COLLAPSE:
        advice.append("float16 overflows above 65504, so set precision: amp_bf16 if the GPUs allow it.")
    return advice


def check_numerics(subject: str, facts: Facts) -> str:
    """Return the advice to check a module's numerics, with float32 as a remedy if the run has a lower precision."""
    is_low_precision = facts.has_float16_weights or facts.precision not in ("fp32", None)
    if is_low_precision:
        return f"Check the numerics of {subject}, or run it in float32."
    return f"Check the numerics of {subject}."


def _format_tip(tip: Tip, facts: Facts, details: Sequence[Detail]) -> str | None:
    """Return the tip as a sentence, or None if the run has no use for the setting that it suggests."""
    if not tip.setting:
        return tip.text
    option, suggested = tip.setting.split(": ")
    if str(facts.option(option)) == suggested or _is_superseded(tip.setting, facts, details):
        return None
    return f"{tip.text} {tip.setting}."


def _is_superseded(setting: str, facts: Facts, details: Sequence[Detail]) -> bool:
    """Return whether the run already gets what this setting would give, in another way."""
    if setting == "replay: diagnose":
        is_module_known = bool(_details_with("module", details))
        return is_module_known or facts.option("replay") == "retry"
    if setting == "spikes.action: clip":
        return facts.option("spikes.action") == "skip"
    if setting == "preset: unattended":
        return bool(facts.option("rollback.max_rollbacks"))
    return False
