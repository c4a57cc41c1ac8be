"""The single all-reduce of a step, which turns what each rank saw into findings that all ranks share."""

import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from composer_lossguard.core import messages
from composer_lossguard.core.gradients import GradientCheck, Inspection
from composer_lossguard.core.policy import Evidence
from composer_lossguard.core.rank_report import RankReport
from composer_lossguard.core.records import Attempt, Findings, Step
from composer_lossguard.libraries.composer import TOTAL_KEY
from composer_lossguard.libraries.ranks import Ranks, all_equal
from composer_lossguard.libraries.train_state import TrainState
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.console import Notices
from composer_lossguard.reporting.incidents import Detail, Incident
from composer_lossguard.utils.batches import has_rows, row_count

Number = TypeVar("Number")


@dataclass(frozen=True)
class Counts(Generic[Number]):
    """One rank's, whose tensors stay on their device, or the sums over all ranks."""

    bad_tokens: Number
    bad_rows: Number
    dropped_rows: Number
    rows: Number
    supervised: Number
    messages: Number
    content: Number
    """A checksum of the rows."""
    loss: Number
    """The logged total, which is not finite if that of any microbatch is not."""
    gradient_square: Number
    scheduled_lr: Number


@dataclass(frozen=True)
class Verdict:
    """What all ranks saw. It is the same on each, apart from `own_gradient_square`."""

    sums: Counts[float]
    keys_agree: bool
    own_gradient_square: float

    @property
    def needs_reports(self) -> bool:
        sums = self.sums
        found_something = sums.bad_tokens or sums.bad_rows or sums.dropped_rows or sums.messages
        return bool(found_something) or not self.keys_agree or not math.isfinite(sums.loss + sums.gradient_square)


def agree(ranks: Ranks, counts: Counts[float | Tensor], loss_keys: Iterable[str]) -> Verdict:
    # Halves of 16 bits keep the sums of squares exact in float64 for two million ranks.
    high, low = divmod(zlib.crc32("\0".join(sorted(loss_keys)).encode(errors="replace")), 1 << 16)
    keys = {"high": high, "high squared": high**2, "low": low, "low squared": low**2}
    sums = ranks.sum({**vars(counts), **keys}, own_square=counts.gradient_square)
    are_equal = all(all_equal(sums[half], sums[f"{half} squared"], ranks.count) for half in ("high", "low"))
    return Verdict(
        Counts(**{name: sums[name] for name in vars(counts)}), are_equal or ranks.count == 1, sums["own_square"]
    )


class Judge:
    """Measures an attempt on this rank, all-reduces the counts once, and gathers details only if they are bad."""

    def __init__(
        self,
        train_state: TrainState,
        ranks: Ranks,
        gradients: GradientCheck,
        notices: Notices,
        name_rows: Callable[[Step, Sequence[Detail]], list[Detail]],
    ) -> None:
        self._scaler, self._ranks = train_state.scaler, ranks
        self._gradients, self._notices, self._name_rows = gradients, notices, name_rows

    def judge(self, step: Step, attempt: Attempt, supervised: list[bool | Tensor]) -> Findings:
        """Runs after the last backward pass and before clipping."""
        measured = self._gradients.measure()
        counts: Counts[Any] = Counts(
            bad_tokens=step.suspects[Cause.BAD_TOKEN].count + attempt.lookups.count,
            bad_rows=step.suspects[Cause.BAD_ROW].count,
            dropped_rows=len(step.dropped),
            rows=row_count(step.batch),
            supervised=0 if attempt.has_no_tokens else _any(supervised),
            messages=len(attempt.errors) + len(self._notices.pending),
            content=step.content,
            loss=attempt.logged_losses[TOTAL_KEY].detach(),
            gradient_square=measured.square,
            scheduled_lr=step.scheduled_lr,
        )
        verdict = agree(self._ranks, counts, attempt.logged_losses)
        attempt.clipping_norm = measured.clipping_norm
        attempt.local_norm = math.sqrt(verdict.own_gradient_square * self._ranks.count)
        reports = self._ranks.gather(self._report(step, attempt, verdict)) if verdict.needs_reports else []
        self._notices.say_once([report.notices for report in reports])
        return self._conclude(verdict, reports)

    def _report(self, step: Step, attempt: Attempt, verdict: Verdict) -> RankReport:
        losses = [] if math.isfinite(verdict.sums.loss) else attempt.losses.details()
        gradients = Inspection([]) if math.isfinite(verdict.sums.gradient_square) else self._gradients.inspect()
        bad_tokens, bad_rows = [step.suspects[Cause.BAD_TOKEN], attempt.lookups], step.suspects[Cause.BAD_ROW]
        tokens = [*step.left_out.get(Cause.BAD_TOKEN, []), *(detail for x in bad_tokens for detail in x.details())]
        found_rows = {row for x in (*bad_tokens, bad_rows) for row in x.rows()}
        origin = attempt.tracer.origin(losses[0]["microbatch"] if losses else None) if attempt.tracer else {}
        if origin.get("rows") and (rows := attempt.plan.rows_of(origin["microbatch"])[origin["rows"][0] :]):
            origin = {**self._name_rows(step, [{"row": rows[0]}])[0], **origin}
        return RankReport(
            rank=self._ranks.rank,
            hostname=self._ranks.hostname,
            losses=losses,
            gradients=gradients.details,
            bad_gradient_in_replica=gradients.in_replica,
            gradient_square=gradients.square,
            tokens=self._name_rows(step, tokens),
            token_count=max(len(tokens), sum(int(violations.count) for violations in bad_tokens)),
            rows=self._name_rows(step, [*step.left_out.get(Cause.BAD_ROW, []), *bad_rows.details()]),
            dropped_for=frozenset(step.left_out),
            found_rows=len(found_rows - step.dropped) if has_rows(step.batch) else 0,
            errors=attempt.errors,
            notices=dict(self._notices.pending),
            loss_keys=[] if verdict.keys_agree else list(attempt.logged_losses),
            loss_scale=self._scaler.get_scale() if step.is_scaled and self._scaler else None,
            origin=origin,
        )

    def _conclude(self, verdict: Verdict, reports: list[RankReport]) -> Findings:
        sums, bad_gradients = verdict.sums, any(report.gradients for report in reports)
        square = sums.gradient_square
        if not math.isfinite(square) and not bad_gradients:
            square = sum(report.gradient_square for report in reports)
        is_found = {
            Cause.INVALID_LOSS: not verdict.keys_agree or any(report.errors for report in reports),
            Cause.BAD_TOKEN: sums.bad_tokens,
            Cause.BAD_ROW: sums.bad_rows,
            Cause.EMPTY_BATCH: not sums.supervised and not square > 0,  # a teacher, say, needs no labels
            Cause.NONFINITE_LOSS: any(report.losses for report in reports),
            Cause.NONFINITE_GRAD: bad_gradients,
        }
        scale = reports[0].loss_scale if reports else None
        evidence = Evidence(
            faults=frozenset(cause for cause, is_there in is_found.items() if is_there),
            loss=sums.loss / self._ranks.count,
            grad_norm=math.sqrt(square),
            scheduled_lr=sums.scheduled_lr / self._ranks.count,
            loss_scale=scale,
            backoff=self._scaler.get_backoff_factor() if self._scaler and scale is not None else 1.0,
            rows=int(sums.rows),
            dropped_rows=int(sums.dropped_rows),
            dropped_for=frozenset(cause for report in reports for cause in report.dropped_for),
            found_rows=sum(report.found_rows for report in reports),
            strains_optimizer=self._gradients.largest_safe <= math.sqrt(square) and not bad_gradients,
        )
        incidents = {cause: _MESSAGES[cause](reports) for cause in evidence.faults | evidence.dropped_for}
        return Findings(evidence, reports, incidents, int(sums.content))


_MESSAGES: dict[Cause, Callable[[Sequence[RankReport]], Incident]] = {
    Cause.INVALID_LOSS: messages.of_invalid_loss,
    Cause.BAD_TOKEN: messages.of_tokens,
    Cause.BAD_ROW: messages.of_rows,
    Cause.EMPTY_BATCH: lambda reports: Incident(Cause.EMPTY_BATCH, "no rank has a supervised token"),
    Cause.NONFINITE_LOSS: messages.of_loss,
    Cause.NONFINITE_GRAD: messages.of_gradients,
}


def _any(flags: list[bool | Tensor]) -> Any:
    on_device = [flag for flag in flags if isinstance(flag, Tensor)]
    if any(flag is True for flag in flags):
        return 1
    return torch.stack(on_device).any() if on_device else 0
