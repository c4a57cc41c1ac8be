"""The state of one step and of one attempt at it, and the microbatches that an attempt runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor

from composer_lossguard.core.loss_terms import TOTAL, Loss
from composer_lossguard.core.policy import Decision, Evidence
from composer_lossguard.core.rank_report import RankReport, Violations
from composer_lossguard.extra_passes.trace import Tracer
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Detail, Incident
from composer_lossguard.utils.batches import row_count, take_rows
from composer_lossguard.utils.randomness import RandomState
from composer_lossguard.utils.tensors import nonfinite


@dataclass(frozen=True)
class MicrobatchPlan:
    """The microbatches of one attempt, and the rows of the batch that each holds."""

    microbatches: Sequence[Any]
    kept: Sequence[int] | None = None
    """The rows of the rank's batch that they hold, in order, if not all."""
    copies: Sequence[int] | None = None
    """How often each holds its rows, if not once. Filler has 0, and weighs nothing."""

    def copies_in(self, index: int) -> int:
        return self.copies[index] if self.copies else 1

    def rows_of(self, index: int) -> list[int]:
        sizes = [self.copies_in(at) and row_count(x) // self.copies_in(at) for at, x in enumerate(self.microbatches)]
        start, end = [*pairwise(accumulate(sizes, initial=0))][index]
        return [*(range(start, end) if self.kept is None else self.kept[start:end])] * self.copies_in(index)


def _planned(parts: list[Any], kept: Sequence[int], count: int, filler: Any, needs_pairs: bool) -> MicrobatchPlan:
    """BatchNorm refuses a single row, so with `needs_pairs` that goes in twice, at half the weight."""
    copies = [2 if needs_pairs and row_count(part) == 1 else 1 for part in parts]
    parts = [take_rows(part, [0, 0]) if times == 2 else part for part, times in zip(parts, copies, strict=True)]
    fillers = [take_rows(filler, [0, 0] if needs_pairs else [0]) for _ in range(count - len(parts))]
    return MicrobatchPlan(parts + fillers, kept, copies + [0] * len(fillers))


def without_rows(
    batch: Any, dropped: set[int], split: Callable[[Any], Sequence[Any]], count: int, filler: Any, needs_pairs: bool
) -> MicrobatchPlan:
    """Split as a batch that never had those rows would be. `filler` is for a rank that has no row left."""
    kept = [row for row in range(row_count(batch)) if row not in dropped]
    rest = take_rows(batch, kept) if kept else filler
    return _planned([*split(rest)] if kept else [], kept, count, rest, needs_pairs)


def row_by_row(batch: Any, rows: Sequence[int], count: int, needs_pairs: bool) -> MicrobatchPlan:
    return _planned([take_rows(batch, [row]) for row in rows], rows, count, batch, needs_pairs)


class LossRecord:
    """Holds a few scalars per microbatch, and reads none of them unless the verdict is bad."""

    def __init__(self) -> None:
        self.totals: list[Tensor] = []
        self._terms: list[list[tuple[str, Tensor]]] = []

    def add(self, loss: Loss) -> None:
        parts = [term.detach().reshape(()).float() for term in loss.trained.values()]
        # Always a new tensor, because Composer goes on to scale its own in place.
        self.totals.append(sum(parts[1:], parts[0]) if len(parts) > 1 else parts[0].clone())
        self._terms.append([(name, term.detach()) for name, term in loss.terms.items() if name != TOTAL])

    def bad_microbatches(self) -> set[int]:
        return {detail["microbatch"] for detail in self.details()}

    def details(self) -> list[dict[str, Any]]:
        """For each microbatch with a non-finite total, the terms that are to blame."""
        found = []
        for index, kind in nonfinite([(str(index), total) for index, total in enumerate(self.totals)]):
            culprits = nonfinite(self._terms[int(index)]) or [(TOTAL, kind)]
            found += [{"microbatch": int(index), "term": name, "value": value} for name, value in culprits]
        return found


@dataclass(frozen=True)
class Findings:
    """The agreed result of an attempt."""

    evidence: Evidence
    reports: Sequence[RankReport] = ()
    incidents: dict[Cause, Incident] = field(default_factory=dict)
    """For each fault that was seen."""
    content: int = 0
    """A checksum of all ranks' rows."""

    def with_fault(self, incident: Incident) -> "Findings":
        evidence = replace(self.evidence, faults=self.evidence.faults | {incident.cause})
        return replace(self, evidence=evidence, incidents={**self.incidents, incident.cause: incident})

    def with_evidence(self, **changes: Any) -> "Findings":
        return replace(self, evidence=replace(self.evidence, **changes))


@dataclass
class Attempt:
    """One run through all microbatches. A replay, SAM, LBFGS and running out of memory each make more."""

    plan: MicrobatchPlan
    logged_losses: dict[str, Tensor]
    tracer: Tracer | None = None
    is_search: bool = False
    """It only serves to find bad rows."""
    is_backward_skipped: bool = False
    """Under `skip_backward`, once some rank has had a loss that is not finite."""
    losses: LossRecord = field(default_factory=LossRecord)
    lookups: Violations = field(default_factory=Violations)
    errors: list[Detail] = field(default_factory=list)
    has_no_tokens: bool = False
    """Composer counted no supervised token on any rank."""
    clipping_norm: Tensor | None = None
    local_norm: float = 0.0


@dataclass
class Step:
    """One batch on this rank, from the loader to the decision."""

    number: int
    """Composer's count of batches."""
    epoch: int
    original: Any
    """The batch as the loader gave it."""
    batch: Any
    """With stand-ins for bad ids. It is a copy if the step may be run again, because a model may write to its input."""
    suspects: dict[Cause, Violations] = field(
        default_factory=lambda: {Cause.BAD_TOKEN: Violations(), Cause.BAD_ROW: Violations()}
    )
    """What is wrong with the rows that are still in."""
    content: int = 0
    left_out: dict[Cause, list[Detail]] = field(default_factory=dict)
    dropped: set[int] = field(default_factory=set)
    filler: Any = None
    """A sound row, for a rank that has none left."""
    randomness: RandomState | None = None
    is_scaled: bool = False
    """Whether an fp16 loss scaler is at work."""
    scheduled_lr: float = 0.0
    microbatches: Sequence[Any] | None = None
    """As Composer split the batch."""
    closure: Callable[[Sequence[Any], dict[str, Tensor]], Tensor] = field(init=False)
    attempt: Attempt = field(init=False)
    """The latest whose result counts."""
    findings: Findings = field(init=False)
    decision: Decision = field(default_factory=Decision)

    def leave_out(self, cause: Cause, violations: Violations) -> bool:
        if rows := violations.rows():
            self.dropped |= rows
            self.left_out.setdefault(cause, []).extend(violations.details())
        return bool(rows)
