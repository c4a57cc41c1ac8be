"""What to try, likeliest first. Each piece is one sentence, and the console and alerts quote the first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from composer_lossguard.reporting.causes import LOWER_LR, Cause, Tip
from composer_lossguard.reporting.incidents import Detail

_NUMERIC = (Cause.NONFINITE_LOSS, Cause.NONFINITE_GRAD, Cause.NONFINITE_STATE, Cause.SCALE_COLLAPSE)
_LEAST_FLOAT16 = 6e-8
_MOST_SENTENCES = 3


@dataclass
class Facts:
    """What the guard knows of a run. It is in run.json, for the report."""

    options: dict[str, Any] = field(default_factory=dict)
    good_steps: int | None = None
    loaded: str | None = None
    """The checkpoint that the run began from."""
    precision: str | None = None
    has_float16_weights: bool = False
    eps: float | None = None
    bad_buffers: list[str] = field(default_factory=list)
    """Those that no checkpoint holds."""
    tried: list[str] = field(default_factory=list)
    lowered_rate: float | None = None
    """The peak that a rollback has capped the schedule at."""
    is_lr_cleared: bool = False
    """A lower learning rate was tried, and did not help."""

    @classmethod
    def from_json(cls, stored: Any) -> "Facts":
        known = {part.name for part in fields(cls)}
        pairs = stored.items() if isinstance(stored, dict) else ()
        return cls(**{key: value for key, value in pairs if key in known})

    def option(self, path: str) -> Any:
        value: Any = self.options
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return value


def _explanation(cause: Cause, facts: Facts, details: Sequence[Detail]) -> str | None:
    """Where the facts leave no doubt, general advice would only mislead."""
    if cause in (Cause.DIVERGENCE, Cause.INSTABILITY) and facts.is_lr_cleared:
        return (
            "The learning rate is not the cause, since a lower one did not slow the damage: look at the optimizer's "
            "state, the weight decay and the callbacks."
        )
    if cause is Cause.BAD_TOKEN and details and all("length" in detail for detail in details):
        return (
            f"A row has {details[0]['length']} tokens, and the model takes {details[0].get('limit')}: set the "
            "dataset's max_seq_len to that, or raise the model's."
        )
    if cause is Cause.SPIKE and any("restored_batch" in detail or "last_batch" in detail for detail in details):
        return "Look at the data of these batches, and at what prepares it."
    if cause not in _NUMERIC:
        return None
    if facts.bad_buffers:
        return (
            f"The buffer {facts.bad_buffers[0]!r} is not finite, and was probably never "
            "filled: compute it again after the model leaves the meta device, or set model.init_device: cpu."
        )
    if cause is Cause.NONFINITE_STATE and facts.good_steps == 0:
        if facts.loaded:
            return f"The checkpoint {facts.loaded} is damaged: set load_path to an earlier one, and autoresume: false."
        return (
            "The tensor was never initialised, or its initialiser gave NaN: initialise "
            "every module after the meta device, or set model.init_device: cpu."
        )
    if facts.has_float16_weights and facts.eps is not None and facts.eps < _LEAST_FLOAT16 and facts.good_steps:
        return (
            f"The weights are float16, in which the optimizer's eps of {facts.eps:g} is 0: keep "
            "them in float32 with precision: amp_bf16, or set optimizer.eps: 1.0e-4."
        )
    return None


def _about_the_updates(facts: Facts, details: Sequence[Detail]) -> Iterator[str]:
    """The learning rate is blamed only with evidence: a jump in it, a growing sign, or a cut that helped."""
    signs = [detail for detail in details if "remedy" in detail]
    if signs:
        sign = signs[0]
        where = f" in {sign['layer']!r}" if sign.get("layer") else ""
        value = f"{sign['value']:.3g}" if isinstance(sign.get("value"), float) else sign.get("value")
        remedy = str(sign["remedy"])
        yield f"The early sign {sign.get('sign')}{where} reached {value}: {remedy[:1].lower()}{remedy[1:]}"
    if facts.lowered_rate:
        yield f"The guard has lowered the learning rate, so for a new run set optimizer.lr: {facts.lowered_rate:.2g}."
    elif any("learning rate" in str(x["remedy"]) for x in signs) or any(x.get("lr_evidence") for x in details):
        if not signs:
            yield "Lower the learning rate: it had jumped, or an early sign was growing, before the loss rose."
        if facts.tried and facts.option("rollback.lr_factor") == 1:
            yield "To have a rollback lower the learning rate, set rollback.lr_factor: 0.25."
        if tip := _tip_text(LOWER_LR, facts, details):
            yield tip
    elif any(detail.get("outside_update") for detail in details):
        yield "Look at the callbacks and the hardware, since something wrote to the weights between two steps."
    elif not signs:
        yield "Nothing points at the learning rate, so look at what changed in the data, the model or the optimizer."


def _specific_advice(cause: Cause, facts: Facts, details: Sequence[Detail]) -> Iterator[str]:
    if cause in (Cause.DIVERGENCE, Cause.INSTABILITY):
        yield from _about_the_updates(facts, details)
    if cause not in (*_NUMERIC, Cause.DIVERGENCE):
        return
    origin = next((detail for detail in details if "module" in detail), {})
    if any(detail.get("blame") == "data" for detail in details) or origin.get("nonfinite_input"):
        yield "Look at these batches and at what prepares them, since the weights get through other data."
    elif origin:
        yield f"Check the numerics of the module {origin['module']!r}, or run it in float32."
    if facts.good_steps == 0:
        yield "No step has been good yet, so check the initial weights and the inputs."
    if facts.precision == "amp_fp16" and cause is not Cause.SCALE_COLLAPSE:
        yield "float16 overflows above 65504, so set precision: amp_bf16 if the GPUs allow it."


def _tip_text(tip: Tip, facts: Facts, details: Sequence[Detail]) -> str | None:
    if not tip.setting:
        return tip.text
    option, value = tip.setting.split(": ")
    current = facts.option(option)
    if option == "lr_scale":
        value = f"{float(value) * (current or 1):g}"
    is_moot = {
        "replay: diagnose": current == "retry" or any("module" in detail for detail in details),
        "spikes.action: clip": current == "skip",
        "preset: unattended": facts.option("rollback.max_rollbacks"),
    }.get(tip.setting)
    return None if is_moot or str(current) == value else f"{tip.text} {option}: {value}."


def advise(cause: Cause, facts: Facts, details: Sequence[Detail]) -> list[str]:
    if explanation := _explanation(cause, facts, details):
        return [explanation]
    tips = (_tip_text(tip, facts, details) for tip in cause.traits.tips)
    return [*_specific_advice(cause, facts, details), *filter(None, tips)][:_MOST_SENTENCES]
