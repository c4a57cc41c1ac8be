"""This rank's view of a step: its batch, its attempts, and their microbatches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from composer_lossguard.loss.record import LossRecord
from composer_lossguard.reporting.incidents import Detail, Incident
from composer_lossguard.step.bad_rows import BadRows
from composer_lossguard.step.verdict import Decision, Verdict
from composer_lossguard.utils.batches import row_count
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.randomness import RandomState

_NO_VERDICT = Verdict()
_NO_DECISION = Decision()


@dataclass(frozen=True)
class Microbatch:
    """The data of one forward and backward pass, and where its rows came from."""

    data: Any
    source_rows: Sequence[int]
    """For each row of `data`, its index in this rank's batch. Empty for filler."""
    copies: int = 1
    """How many times `data` holds each of its distinct rows. It is 0 for filler, which only keeps ranks in step."""


def number_rows(parts: Sequence[Any]) -> list[Microbatch]:
    """Turn the parts of a whole batch into microbatches that know the index of each of their rows."""
    microbatches = []
    start = 0
    for part in parts:
        end = start + row_count(part)
        microbatches.append(Microbatch(part, range(start, end)))
        start = end
    return microbatches


@dataclass
class Attempt:
    """One run through all microbatches. A replay, SAM, LBFGS and running out of memory each make more of them."""

    microbatches: list[Microbatch]
    logged_losses: dict[str, Tensor]
    """The dict into which Composer sums the loss terms."""
    patches: Patches = field(default_factory=Patches)
    """Taken back after the last backward pass."""
    is_search: bool = False
    """Whether it only runs single rows to find the bad ones. The update never uses such an attempt's gradients."""
    is_backward_skipped: bool = False

    microbatch_index: int = 0
    """The index of the microbatch that is running, or is about to."""
    losses: LossRecord = field(default_factory=LossRecord)
    loss_errors: list[Detail] = field(default_factory=list)
    """Why a microbatch's loss could not be repaired."""
    has_no_tokens: bool = False
    """Whether Composer counted no supervised token on any rank."""

    @property
    def microbatch(self) -> Microbatch:
        """The microbatch that is running, or is about to."""
        return self.microbatches[self.microbatch_index]

    @property
    def is_at_last_microbatch(self) -> bool:
        return self.microbatch_index == len(self.microbatches) - 1


@dataclass
class StepStart:
    """What a step's first pass began from, if it has been kept for a replay."""

    is_kept: bool = False
    randomness: RandomState | None = None
    parts: list[Any] | None = None
    """A copy of the microbatches, if the user's own function has split the batch."""


@dataclass
class Step:
    """One batch on this rank, from the loader to the decision."""

    number: int
    """Composer's count of batches."""
    epoch: int
    original: Any
    """The batch as the loader gave it."""
    batch: Any
    """The batch that is trained on."""
    is_scaled: bool = False
    """Whether an fp16 loss scaler is at work."""
    patches: Patches = field(default_factory=Patches)
    """Taken back after the optimizer's update."""

    start: StepStart = field(default_factory=StepStart)
    bad_rows: BadRows = field(default_factory=BadRows)
    choose_microbatches: Callable[[list[Microbatch]], list[Microbatch]] = list
    """Returns the microbatches that an attempt runs, given those of the whole batch."""

    closure: Callable[[Sequence[Any], dict[str, Tensor]], Tensor] = field(init=False)
    """Composer's forward and backward passes over a list of microbatches."""
    attempt: Attempt = field(init=False)
    """The attempt whose gradients the update uses."""
    verdict: Verdict = _NO_VERDICT
    decision: Decision = _NO_DECISION

    incident: Incident | None = None
    """The decision's incident, as it will be reported."""
    lr_scale: float = 1.0
    """What a feature has multiplied the schedule's learning rate by."""
    is_suspect: bool = False
    """Whether a feature doubts the weights. If so, this step does not prove a checkpoint to be good."""
