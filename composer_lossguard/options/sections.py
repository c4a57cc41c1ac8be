"""Every option, with its default and a line of help. docs/reference.md is checked against this file."""

import math
import os
import string
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from composer_lossguard.options import DEFAULT_THRESHOLD, DEFAULT_WINDOW, MIN_WINDOW
from composer_lossguard.options.values import Section, batches, choice, flag, integer, names, number, text, whole, word

# A key that the user writes overrides its preset.
PRESETS: dict[str, dict[str, Any]] = {
    "minimal": {
        "tokens": {"action": "ignore"},
        "eval": {"action": "ignore"},
        "spikes": {"action": "ignore"},
        "divergence": {"action": "ignore"},
        "stability": {"action": "ignore"},
        "health": {"action": "ignore"},
    },
    "default": {},
    "unattended": {
        "replay": "retry",
        "spikes": {"action": "clip"},
        "rollback": {"max_rollbacks": 8, "interval": 50, "lr_factor": 0.25, "max_steps_undone": 2000},
        "rows": {"action": "drop"},
    },
}
_FOLDER_FIELDS = {"run_name", "rank", "local_rank", "world_size", "local_world_size", "node_rank"}


def _parse_folder(value: Any) -> str:
    accepts = "a local path, which may hold {run_name}; the log is copied to wherever the checkpoints go"
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "://" in str(value):
        raise ValueError(accepts)
    try:
        names = {name for _, name, _, _ in string.Formatter().parse(str(value)) if name is not None}
    except ValueError:
        raise ValueError(accepts) from None
    if not names <= _FOLDER_FIELDS:
        raise ValueError(accepts)
    return str(value)


Folder = Annotated[str, BeforeValidator(_parse_folder)]
Flag = Annotated[bool, flag]
Share = Annotated[float, number("a share from 0 to 1", ge=0, le=1)]
Positive = Annotated[float, number("a number above 0", gt=0)]
VariableName = Annotated[str | None, text("the NAME of an environment variable that holds the URL", r"[A-Za-z_]\w*")]
Count = Annotated[int, whole(0, words={"off": 0})]
Batches = Annotated[int, batches(1)]
WarnOrRaise = Annotated[str, choice("warn", "raise", "ignore", off="ignore")]


class ActionSection(Section):
    """A section that a single word can stand for: `spikes: skip`, `eval: off`."""

    @classmethod
    def shorthand(cls, value: Any) -> Any:
        if word(value) == "on":
            return {}
        return {"action": value}


class LossOptions(Section):
    """The `loss` section, and the options of `loss_sanitizer`."""

    weights: dict[str, Annotated[float, number("a finite number", {"off": 0}, allow_inf_nan=False)]] = Field(default={})
    """Rebuild `total` from exactly these terms and weights."""
    zero_terms: Annotated[str, choice("drop", "keep")] = "drop"
    """Whether a term of weight 0 is logged."""
    strict: Flag = False
    """Raise instead of repairing."""
    router_zloss: Annotated[
        float | Literal["model"],
        number("a weight from 0 up, or model", {"off": 0, "on": "model", "model": "model"}, ge=0, lt=math.inf),
    ] = 0.0
    """The weight of the router z-loss. `model` takes `moe_zloss_weight`."""

    @field_validator("weights", mode="before")
    @classmethod
    def _is_mapping(cls, weights: Any) -> Any:
        if not isinstance(weights, Mapping):
            raise ValueError("a mapping from term names to weights")
        return {str(name): weight for name, weight in weights.items()}

    @field_validator("weights")
    @classmethod
    def _trains_something(cls, weights: dict[str, float]) -> dict[str, float]:
        if weights and not any(weights.values()):
            raise ValueError("weights of which at least one is non-zero")
        return weights


class TokenOptions(ActionSection):
    """The `tokens` section."""

    action: Annotated[str, choice("skip", "replace", "raise", "ignore", off="ignore")] = "skip"
    """What to do with a batch that has a bad id."""
    vocab_size: Annotated[int | None, whole(1, ", or null", {"null": None})] = None
    """The limit for ids and labels, if not the embedding's size."""
    unk_token_id: Annotated[int | None, whole(0, ", or null", {"null": None})] = None
    """Replaces a bad id, in place of the tokenizer's unknown or end token."""
    ignore_index: Annotated[int, integer] = -100
    """The label that the loss ignores."""


class EvalOptions(ActionSection):
    """The `eval` section."""

    action: WarnOrRaise = "warn"
    """What to do about a non-finite evaluation."""


class SpikeOptions(ActionSection):
    """The `spikes` section."""

    action: Annotated[str, choice("warn", "skip", "clip", "ignore", off="ignore")] = "warn"
    """What to do about a spike. `clip` scales the gradient to its usual norm."""
    window: Annotated[int, batches(MIN_WINDOW)] = DEFAULT_WINDOW
    """How many steps the trend is fitted to. By default, detection begins after 32."""
    threshold: Positive = DEFAULT_THRESHOLD
    """A spike's height above the trend, in standard deviations."""


class DivergenceOptions(ActionSection):
    """The `divergence` section."""

    action: WarnOrRaise = "warn"
    """What to do if rollbacks are off. `ignore` also prevents rollbacks for divergence and instability."""


class StabilityOptions(ActionSection):
    """The `stability` section."""

    action: Annotated[str, choice("warn", "ignore", off="ignore")] = "warn"
    """Whether the stability metrics are measured."""
    interval: Batches = 50
    """The most batches between measurements."""


class RowOptions(ActionSection):
    """The `rows` section."""

    action: Annotated[str, choice("skip", "drop", off="skip")] = "skip"
    """Whether a bad row costs the step, or only itself."""
    max_share: Share = 0.25
    """A step with a larger share of bad rows is skipped."""
    repetition: Flag = False
    """Count a row as bad if it repeats 1 to 13 tokens 32 times."""
    quarantine: Annotated[str | None, text("the path of a local file", r"(?!.*://).+")] = None
    """A local file of samples that count as bad rows."""


class HealthOptions(ActionSection):
    """The `health` section."""

    action: WarnOrRaise = "warn"
    """What to do about a silent mistake."""
    interval: Batches = 100
    """Batches between checks."""
    ignore: Annotated[list[str], names] = Field(default=[])
    """Causes, loss terms and patterns of parameter names to ignore."""


class AlertOptions(Section):
    """The `alerts` section."""

    url_env: VariableName = None
    """The environment variable that holds the URL for alerts."""

    @classmethod
    def shorthand(cls, value: Any) -> Any:
        if word(value) == "off":
            return {}
        return value


class RollbackOptions(Section):
    """The `rollback` section."""

    max_rollbacks: Annotated[int | float, whole(0, ", or inf", {"off": 0, "inf": math.inf})] = 0
    """How often the run may roll back."""
    interval: Batches = 100
    """Batches between snapshots."""
    divergence_ratio: Annotated[float, number("a number above 1", {"off": math.inf}, gt=1)] = 1.5
    """A loss at this multiple of its best has diverged."""
    lr_factor: Annotated[float, number("a number above 0, up to 1", {"off": 1.0}, gt=0, le=1)] = 1.0
    """Multiplies a learning rate that was too high. At 1, instability causes no rollback."""
    snapshots: Count = 2
    """How many are kept in host memory."""
    max_steps_undone: Annotated[int | None, batches(1, dict.fromkeys(["off", "null", "inf"]))] = None
    """No rollback goes further back."""
    keep_cut: Flag = True
    """Whether a resume keeps a learning rate that the guard has lowered."""

    @classmethod
    def shorthand(cls, value: Any) -> Any:
        if word(value) == "off":
            return {"max_rollbacks": 0}
        return value


class SavedBatchOptions(Section):
    """The `saved_batches` section."""

    max_count: Count = 8
    """How many failing microbatches `replay` saves."""
    max_megabytes: Positive = 16
    """The size limit for each."""
    upload: Flag = False
    """Copy them with the log. They hold training data."""

    @classmethod
    def shorthand(cls, value: Any) -> Any:
        if word(value) == "off":
            return {"max_count": 0}
        if word(value) == "on":
            return {}
        return value


class GuardOptions(Section):
    """The options of `loss_guard`."""

    preset: Annotated[str, choice(*PRESETS, off="default")] = "default"
    """A set of defaults, which the other options override."""
    action: Annotated[str, choice("skip", "raise", "warn", off="warn")] = "skip"
    """What to do with a non-finite step. `warn` is a dry run of the whole guard."""
    max_consecutive_skips: Annotated[int | float, whole(0, ", or inf", {"inf": math.inf})] = 10
    """How many steps in a row may be skipped."""
    max_skip_fraction: Share = 0.2
    """The share of `skip_window` that may be skipped."""
    skip_window: Batches = 500
    """The window for that share, at most the run's length."""
    min_loss_scale: Annotated[float, number("a number from 0 up", {"off": 0}, ge=0, lt=math.inf)] = 1.0
    """The run halts if the fp16 loss scale would fall below this."""
    skip_backward: Flag = False
    """Leave out the backward passes after a non-finite loss. It slows healthy steps."""
    replay: Annotated[str, choice("never", "diagnose", "retry", off="never", on="diagnose")] = "never"
    """Run a non-finite step again, to find where it began."""
    lr_scale: Annotated[float, number("a number above 0", {"off": 1.0}, gt=0, lt=math.inf)] = 1.0
    """Multiplies every learning rate, also after a resume."""
    folder: Folder = "{run_name}/lossguard"
    """The local folder for the log."""
    show_text: Flag = False
    """Quote a bad row's text in incidents, wherever those go."""
    loss: LossOptions = LossOptions()
    tokens: TokenOptions = TokenOptions()
    eval: EvalOptions = EvalOptions()
    spikes: SpikeOptions = SpikeOptions()
    divergence: DivergenceOptions = DivergenceOptions()
    stability: StabilityOptions = StabilityOptions()
    rollback: RollbackOptions = RollbackOptions()
    rows: RowOptions = RowOptions()
    health: HealthOptions = HealthOptions()
    alerts: AlertOptions = AlertOptions()
    saved_batches: SavedBatchOptions = SavedBatchOptions()

    @classmethod
    def preset_values(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        name = word(given.get("preset"))
        preset = PRESETS.get(name, {})
        if name == "minimal":  # A section that the user names gets its usual defaults, and so is switched on.
            return {section: values for section, values in preset.items() if section not in given}
        return preset

    @property
    def dry_run(self) -> bool:
        return self.action == "warn"


class MonitorOptions(Section):
    """The options of `moe_monitor`."""

    interval: Batches = 10
    """Batches between measurements."""
    per_layer: Flag = False
    """Log each layer's figures too."""
    collapse_threshold: Share = 0.25
    """A layer has collapsed if it in effect uses at most `top_k` experts plus this share of the rest."""
    patience: Annotated[int, whole(1)] = 3
    """How many measurements in a row must show that."""
    folder: Folder = "{run_name}/lossguard"
    """The folder for the log, in a run without `loss_guard`."""


class BalancerOptions(Section):
    """The options of `moe_balancer`."""

    rate: Annotated[float, number("a share above 0, up to 1", gt=0, le=1)] = 0.7
    """How far each expert moves towards its fair share in one step."""
    force: Flag = False
    """Balance a trained router too, even where that costs loss."""


IN_A_PASS = ("nan_loss", "inf_loss", "nan_grad", "spike")
IN_THE_STATE = ("bad_token", "nan_weight", "divergence", "replica_drift", "broken_resume")
LASTING = ("not_training", "flat_loss", "duplicate_data")
"""These affect every rank, from their batch to the end of the run."""


class Fault(Section):
    """One fault to inject."""

    kind: Annotated[str, choice(*IN_A_PASS, *IN_THE_STATE, *LASTING)]
    """What goes wrong."""
    batch: Annotated[int, batches(0)]
    """The batch, counted from 0."""
    rank: Annotated[int | Literal["all"], whole(0, ", or all", {"all": "all"})] = 0
    """The rank."""
    microbatch: Annotated[int, whole(0)] = 0
    """The microbatch."""
    repeat: Annotated[int, whole(1)] = 1
    """How many batches in a row."""
    module: str | None = None
    """The module, if not the first layer."""
    magnitude: Annotated[float, number("a number above 0", gt=0, lt=math.inf)] = 100
    """The factor of a `spike` or a `divergence`."""
    transient: Flag = False
    """Spare the replay, as a hardware glitch would."""


class InjectorOptions(Section):
    """The options of `fault_injector`."""

    faults: list[Fault] = Field(default=[])
    """The faults to inject."""

    @field_validator("faults", mode="before")
    @classmethod
    def _as_list(cls, faults: Any) -> Any:
        if isinstance(faults, Mapping):
            return [faults]
        if isinstance(faults, str) or not isinstance(faults, Sequence):
            raise ValueError("a list such as [{kind: nan_loss, batch: 5, rank: 1}]")
        return list(faults)


CALLBACK_OPTIONS: dict[str, type[Section]] = {
    "loss_guard": GuardOptions,
    "loss_sanitizer": LossOptions,
    "moe_monitor": MonitorOptions,
    "moe_balancer": BalancerOptions,
    "fault_injector": InjectorOptions,
}
