"""What to try, likeliest first. Halts, alerts and the report all quote it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from composer_lossguard.reporting.causes import LOWER_LR, Cause, Tip
from composer_lossguard.reporting.incidents import Detail

_NUMERIC = (Cause.NONFINITE_LOSS, Cause.NONFINITE_GRAD, Cause.NONFINITE_STATE, Cause.SCALE_COLLAPSE)
_LEAST_FLOAT16 = 6e-8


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
        return (
            cls(**{key: value for key, value in stored.items() if key in known}) if isinstance(stored, dict) else cls()
        )

    def option(self, path: str) -> Any:
        value: Any = self.options
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return value


def _explanation(cause: Cause, facts: Facts, details: Sequence[Detail]) -> str | None:
    """Where the facts leave no doubt, general advice would only mislead."""
    if cause in (Cause.DIVERGENCE, Cause.INSTABILITY) and facts.is_lr_cleared:
        return (
            "A lower learning rate did not slow the damage, so the rate is not the cause. Look at what else writes "
            "to the weights: the optimizer's own state or master weights, weight decay, and callbacks."
        )
    if cause is Cause.BAD_TOKEN and details and all("length" in detail for detail in details):
        return (
            f"A row has {details[0]['length']} tokens, and the model takes {details[0].get('limit')}. Set the "
            "dataset's max_seq_len to that, or raise the model's."
        )
    if cause not in _NUMERIC:
        return None
    if facts.bad_buffers:
        return (
            f"The buffer {facts.bad_buffers[0]!r} is not finite. No checkpoint holds it, so it was probably never "
            "filled: compute it again after the model leaves the meta device, or set model.init_device: cpu."
        )
    if cause is Cause.NONFINITE_STATE and facts.good_steps == 0:
        if facts.loaded:
            return f"The checkpoint {facts.loaded} is damaged. Set load_path to an earlier one, and autoresume: false."
        return (
            "No step has been taken, so the tensor was never initialised, or its initialiser gave NaN. Check that "
            "every module is initialised after the meta device, or set model.init_device: cpu."
        )
    if facts.has_float16_weights and facts.eps is not None and facts.eps < _LEAST_FLOAT16 and facts.good_steps:
        return (
            f"The weights are float16, in which the optimizer's eps of {facts.eps:g} is 0, so it divides 0 by 0. Keep "
            "the weights in float32 and set precision: amp_bf16, or set optimizer.eps: 1.0e-4."
        )
    return None


def _short(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _about_the_updates(facts: Facts, details: Sequence[Detail]) -> Iterator[str]:
    """The learning rate is blamed only with evidence: a jump in it, a growing sign, or a cut that helped."""
    signs = [detail for detail in details if "remedy" in detail]
    for sign in signs[:1]:
        where = f" in {sign['layer']!r}" if sign.get("layer") else ""
        yield f"The early sign {sign.get('sign')}{where} reached {_short(sign.get('value'))}. {sign['remedy']}"
    if facts.lowered_rate:
        yield f"The guard has lowered the learning rate. For a new run, set optimizer.lr: {facts.lowered_rate:.2g}."
    elif any("learning rate" in str(x["remedy"]) for x in signs) or any(x.get("lr_evidence") for x in details):
        yield from (
            [] if signs else ["The learning rate had jumped, or an early sign was growing, before the loss rose."]
        )
        yield from filter(None, [_worded(LOWER_LR, facts, details)])
    elif any(detail.get("outside_update") for detail in details):
        yield "Something wrote to the weights between two steps. Look at the callbacks, and at the hardware."
    elif not signs:
        yield "Nothing points at the learning rate. Look at what changed there in the data, the model or the optimizer."


def _leads(cause: Cause, facts: Facts, details: Sequence[Detail]) -> Iterator[str]:
    if cause in (Cause.DIVERGENCE, Cause.INSTABILITY):
        yield from _about_the_updates(facts, details)
    if cause not in (*_NUMERIC, Cause.DIVERGENCE):
        return
    origin = next((detail for detail in details if "module" in detail), {})
    if any(detail.get("blame") == "data" for detail in details) or origin.get("nonfinite_input"):
        yield "The weights get through other data, so the fault is in these batches or in what prepares them."
    elif origin:
        yield f"It begins in the module {origin['module']!r}. Check its numerics, or run it in float32."
    if facts.good_steps == 0:
        yield "No step has ever been good, so the updates are not to blame. Check the initial weights and the inputs."
    if facts.precision == "amp_fp16" and cause is not Cause.SCALE_COLLAPSE:
        yield "float16 overflows above 65504. If the GPUs allow it, set precision: amp_bf16."
    if facts.tried and facts.option("rollback.lr_factor") == 1:
        yield "Each rollback went on at the same learning rate. To lower it, set rollback.lr_factor: 0.25."


def _worded(tip: Tip, facts: Facts, details: Sequence[Detail]) -> str | None:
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
    return [*_leads(cause, facts, details), *filter(None, (_worded(tip, facts, details) for tip in cause.traits.tips))]
