"""The causes of incidents, the actions that the guard can take, and the general advice for each cause."""

from dataclasses import dataclass
from enum import Enum


class StoredEnum(str, Enum):
    """An enum whose values are written to files, and so must never change."""

    def __str__(self) -> str:
        return str(self.value)


class Action(StoredEnum):
    """What the guard did about an incident."""

    TAKE = "take"
    WARN = "warn"
    REPLACE = "replace"
    DROP = "drop"
    CLIP = "clip"
    RETRY = "retry"
    SKIP = "skip"
    ROLLBACK = "rollback"
    HALT = "halt"

    @property
    def abandons_step(self) -> bool:
        """Whether the optimizer step is left out."""
        return self in (Action.SKIP, Action.ROLLBACK, Action.HALT)


class Cause(StoredEnum):
    """The kind of an incident."""

    NONFINITE_LOSS = "nonfinite_loss"
    NONFINITE_GRAD = "nonfinite_grad"
    TRANSIENT = "transient"
    EMPTY_BATCH = "empty_batch"
    BAD_TOKEN = "bad_token"
    BAD_ROW = "bad_row"
    SPIKE = "spike"
    DIVERGENCE = "divergence"
    INSTABILITY = "instability"
    SCALE_COLLAPSE = "scale_collapse"
    NONFINITE_STATE = "nonfinite_state"
    NONFINITE_EVAL = "nonfinite_eval"
    ROUTER_COLLAPSE = "router_collapse"
    INVALID_LOSS = "invalid_loss"
    NOT_TRAINING = "not_training"
    FLAT_LOSS = "flat_loss"
    LABEL_LEAK = "label_leak"
    REPLICA_DRIFT = "replica_drift"
    DUPLICATE_DATA = "duplicate_data"
    BROKEN_RESUME = "broken_resume"
    BAD_LABELS = "bad_labels"
    BAD_MODEL = "bad_model"

    @property
    def traits(self) -> "Traits":
        return TRAITS[self]


@dataclass(frozen=True)
class Tip:
    """One sentence of general advice."""

    text: str
    setting: str = ""
    """The setting that ends the sentence, as `dotted.option: value`. A run that has it does not get the tip."""


@dataclass(frozen=True)
class Traits:
    """How a cause is treated, and its general advice."""

    tips: list[Tip]
    severity: int = 0
    """Of several faults in a step, that with the highest decides. A fault of any severity costs the step."""
    is_fatal: bool = False
    """Whether no later step could succeed after such a fault."""
    is_nonfinite: bool = False
    """Whether it is a NaN or inf in a step. The option `action` applies to those, and they can be replayed."""
    is_unstable: bool = False
    """Whether it shows training that is running away, so that a lower learning rate may help."""
    is_health: bool = False
    """Whether a monitor in checks/health/ reports it. The options under `health` apply to those."""
    alerts: bool = False
    """Whether an alert is sent even when the guard only warns."""


_FIND_MODULE = Tip("To find the module where it begins, set", "replay: diagnose")
_DROP_ROWS = Tip("To lose only the bad rows, set", "rows.action: drop")
_ROLL_BACK = Tip("To have the run roll back by itself, set", "preset: unattended")
TIPS_WITHOUT_TEXT = [Tip("Look at the data of these rows, and at what prepares it."), _DROP_ROWS]
# A health check gives each incident its own advice. This tip is for older records, which have none.
_HEALTH_TRAITS = Traits([Tip("If it is intended, list it under health.ignore.")], is_health=True, alerts=True)

TRAITS: dict[Cause, Traits] = {
    Cause.NONFINITE_LOSS: Traits(
        [_FIND_MODULE, Tip("Look at the data of these batches."), _DROP_ROWS], severity=3, is_nonfinite=True
    ),
    Cause.NONFINITE_GRAD: Traits(
        [_FIND_MODULE, Tip("Look for a sqrt, log, norm or division at 0, and for torch.where over a NaN branch.")],
        severity=2,
        is_nonfinite=True,
    ),
    Cause.TRANSIENT: Traits(
        [
            Tip("If the model gives the same result for the same input, run hardware diagnostics on the host."),
            Tip("To keep such steps, set", "replay: retry"),
        ],
        severity=1,
        is_nonfinite=True,
    ),
    Cause.EMPTY_BATCH: Traits([Tip("Run `lossguard check` to find the examples that have no label.")], severity=4),
    Cause.BAD_TOKEN: Traits(
        [
            Tip("Run `lossguard check`, and make sure that the data was made with this model's tokenizer."),
            _DROP_ROWS,
            Tip("To train on the rows with the unknown token in place of bad ids, set", "tokens.action: replace"),
            Tip("If the model maps these values itself, set", "tokens.action: ignore"),
        ],
        severity=7,
    ),
    Cause.BAD_ROW: Traits(
        [Tip("To list the bad samples, run `lossguard report RUN --quarantine bad.txt`."), _DROP_ROWS], severity=6
    ),
    Cause.SPIKE: Traits(
        [
            Tip("A spike that the loss comes back from needs no action."),
            Tip("To take such steps with a gradient of the usual size, set", "spikes.action: clip"),
        ]
    ),
    Cause.DIVERGENCE: Traits([_ROLL_BACK], is_unstable=True, alerts=True),
    Cause.INSTABILITY: Traits([_ROLL_BACK], is_unstable=True, alerts=True),
    Cause.SCALE_COLLAPSE: Traits(
        [Tip("To rule out the narrow range of float16, set precision: amp_bf16 if the GPUs allow it.")],
        severity=5,
        is_fatal=True,
    ),
    Cause.NONFINITE_STATE: Traits(
        [Tip("Look at the optimizer, and at whatever else writes to the weights or the buffers."), _ROLL_BACK],
        severity=8,
        is_fatal=True,
    ),
    Cause.NONFINITE_EVAL: Traits([Tip("Check this evaluator's data and its metric.")]),
    Cause.ROUTER_COLLAPSE: Traits(
        [Tip("To balance the experts without a loss term, add moe_balancer: {} to the callbacks.")], alerts=True
    ),
    Cause.INVALID_LOSS: Traits(
        [Tip("Make the model's loss() return the same terms on every rank, with a total that has a gradient.")],
        severity=9,
        is_fatal=True,
    ),
    Cause.NOT_TRAINING: _HEALTH_TRAITS,
    Cause.FLAT_LOSS: _HEALTH_TRAITS,
    Cause.LABEL_LEAK: _HEALTH_TRAITS,
    Cause.REPLICA_DRIFT: _HEALTH_TRAITS,
    Cause.DUPLICATE_DATA: _HEALTH_TRAITS,
    Cause.BROKEN_RESUME: _HEALTH_TRAITS,
    Cause.BAD_LABELS: _HEALTH_TRAITS,
    Cause.BAD_MODEL: _HEALTH_TRAITS,
}
