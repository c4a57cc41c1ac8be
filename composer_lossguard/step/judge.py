"""The single all-reduce of a step, which turns what each rank saw into a verdict that all ranks share."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from composer_lossguard.libraries.composer import TOTAL_KEY
from composer_lossguard.libraries.ranks import all_equal
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.step import messages
from composer_lossguard.step.feature import Run
from composer_lossguard.step.gradients import GradientCheck, Inspection
from composer_lossguard.step.missing_gradients import MissingGradients
from composer_lossguard.step.rank_report import RankReport
from composer_lossguard.step.records import Attempt, Step
from composer_lossguard.step.verdict import Verdict

_LOSS_KEYS = "loss_keys"
_UNUSED = "unused_weights"


@dataclass(frozen=True)
class GradientNorms:
    """The gradient norms of the latest verdict, which clipping reuses."""

    upper_bound: float = math.inf
    """The norm over all ranks, with every replica counted. It is the same on all, and clipping never sees more."""
    local: float = math.inf
    """The norm of this rank's own gradients."""
    local_tensor: Tensor | None = None
    """`local` as a tensor, if it is bit for bit what torch's `clip_grad_norm_` would compute."""


class Judge:
    """Measures an attempt on this rank, all-reduces the counts once, and gathers details only if they are bad."""

    def __init__(self, run: Run, missing: MissingGradients) -> None:
        self._run = run
        self.gradients = GradientCheck(run.train_state, run.ranks)
        self.norms = GradientNorms()
        self._missing = missing

    def judge(self, step: Step, attempt: Attempt, supervised: Sequence[bool | Tensor]) -> Verdict:
        """Return what all ranks found. Call it after the last backward pass and before clipping.

        `supervised` says for each microbatch whether it has a label to learn from.
        """
        run = self._run
        sums = self._all_reduce(step, attempt, supervised)
        verdict = Verdict(
            loss=sums["loss"] / run.ranks.count,
            grad_norm=math.sqrt(sums["gradient_square"]),
            lr=sums["lr"] / run.ranks.count,
            counts=sums,
        )

        is_finite = math.isfinite(verdict.loss + verdict.grad_norm)
        have_used_same_weights = self._do_ranks_agree(sums, _UNUSED)
        if self._missing.drop_unused(have_used_same_weights, is_finite):
            self.norms = replace(self.norms, local_tensor=None)  # A norm without their zeros may round differently.
        do_ranks_agree = have_used_same_weights and self._do_ranks_agree(sums, _LOSS_KEYS)
        if not is_finite or sums["messages"] or not do_ranks_agree:
            verdict = self._add_details(step, attempt, verdict)
        # A batch without labels is not empty if it gives a gradient, as it does in distillation.
        has_gradient = verdict.grad_norm > 0
        if not sums["supervised"] and not has_gradient:
            verdict = verdict.with_fault(Incident(Cause.EMPTY_BATCH, "no rank has a supervised token"))

        for feature in run.features:
            verdict = feature.add_faults(step, attempt, verdict)
        return verdict

    def _all_reduce(self, step: Step, attempt: Attempt, supervised: Sequence[bool | Tensor]) -> dict[str, float]:
        """Sum the core's and the features' counts over the ranks, with one collective and one host sync."""
        run = self._run
        measured = self.gradients.measure()
        counts: dict[str, float | Tensor] = {
            "loss": attempt.logged_losses[TOTAL_KEY].detach(),  # It is not finite if any microbatch's is not.
            "gradient_square": measured.square,
            "local_squares": measured.local_square,
            "supervised": _has_labels(attempt, supervised),
            # If any rank has an error or a notice to pass on, all ranks gather their reports.
            "messages": len(attempt.loss_errors) + len(run.notices.pending),
            "lr": run.train_state.highest_lr,
            # Composer would hang in reducing the loss terms if the ranks had different ones.
            **_fingerprint(_LOSS_KEYS, tuple(attempt.logged_losses)),
            **_fingerprint(_UNUSED, tuple(self._missing.unused_positions())),
        }
        for feature in run.features:
            counts.update(feature.local_counts(step))
        sums = run.ranks.sum(counts, own_square=measured.local_square)

        upper_bound = math.sqrt(sums["local_squares"])
        local_norm = math.sqrt(sums.pop("own_square"))
        self.norms = GradientNorms(upper_bound, local_norm, measured.clipping_norm)
        return sums

    def _do_ranks_agree(self, sums: Mapping[str, float], name: str) -> bool:
        """Return whether all ranks have passed the same keys to `_fingerprint` under this name."""
        count = self._run.ranks.count
        is_high_equal = all_equal(sums[f"{name}_high"], sums[f"{name}_high_squared"], count)
        is_low_equal = all_equal(sums[f"{name}_low"], sums[f"{name}_low_squared"], count)
        return count == 1 or (is_high_equal and is_low_equal)

    def _add_details(self, step: Step, attempt: Attempt, verdict: Verdict) -> Verdict:
        """Gather each rank's report, and return the verdict with the faults that they show."""
        run = self._run
        reports = run.ranks.gather(self._report(step, attempt, verdict))
        run.notices.say_once([report.notices for report in reports])

        if any(report.errors for report in reports):
            verdict = verdict.with_fault(messages.of_loss_errors(reports))
        elif not self._do_ranks_agree(verdict.counts, _LOSS_KEYS):
            verdict = verdict.with_fault(messages.of_loss_keys(reports))
        if any(report.losses for report in reports):
            verdict = verdict.with_fault(messages.of_loss(reports))
        if any(report.gradients for report in reports):
            verdict = verdict.with_fault(messages.of_gradients(reports))
        elif not math.isfinite(verdict.grad_norm):  # The gradients are finite, and only their squares overflowed.
            exact_square = sum(report.gradient_square for report in reports)
            verdict = replace(verdict, grad_norm=math.sqrt(exact_square))

        scaler = run.train_state.scaler
        if step.is_scaled and scaler is not None:
            verdict = replace(verdict, loss_scale=reports[0].loss_scale, backoff_factor=scaler.get_backoff_factor())
        return verdict

    def _report(self, step: Step, attempt: Attempt, verdict: Verdict) -> RankReport:
        """Return this rank's details of whatever the sums have shown to be wrong."""
        run = self._run
        losses = []
        if not math.isfinite(verdict.loss):
            losses = attempt.losses.details()
        inspection = Inspection([], is_replicated=False, square=0.0)
        if not math.isfinite(verdict.grad_norm):
            inspection = self.gradients.inspect()
        loss_keys = []
        if not self._do_ranks_agree(verdict.counts, _LOSS_KEYS):
            loss_keys = list(attempt.logged_losses)
        loss_scale = None
        if step.is_scaled and run.train_state.scaler is not None:
            loss_scale = run.train_state.scaler.get_scale()

        return RankReport(
            rank=run.ranks.rank,
            hostname=run.ranks.hostname,
            losses=losses,
            gradients=inspection.details,
            errors=attempt.loss_errors,
            is_bad_gradient_replicated=inspection.is_replicated,
            gradient_square=inspection.square,
            notices=dict(run.notices.pending),
            loss_keys=loss_keys,
            loss_scale=loss_scale,
        )

    def check_gradient_size(self, verdict: Verdict) -> Verdict:
        """Add a fault if a finite gradient, as clipping has left it, would overflow the optimizer's state."""
        may_overflow = verdict.grad_norm >= self.gradients.largest_safe
        if not may_overflow or Cause.NONFINITE_GRAD in verdict.faults:
            return verdict
        ranks = self._run.ranks
        reports = ranks.gather(RankReport(ranks.rank, ranks.hostname, gradients=self.gradients.too_large()))
        if not any(report.gradients for report in reports):
            return verdict
        # With a loss scale, the fault would count as an fp16 overflow and be left to the scaler, which cannot see it.
        verdict = replace(verdict, loss_scale=None)
        return verdict.with_fault(messages.of_gradients(reports))


@lru_cache(maxsize=8)
def _fingerprint(name: str, keys: tuple[str, ...]) -> Mapping[str, float]:
    """Return numbers whose sums over the ranks show whether all ranks have the same keys.

    Numbers are all equal if their variance is 0. Halves of 16 bits keep the sums of squares exact in float64 for
    two million ranks.
    """
    checksum = zlib.crc32("\0".join(sorted(keys)).encode(errors="replace"))
    high, low = divmod(checksum, 1 << 16)
    return {f"{name}_high": high, f"{name}_high_squared": high**2, f"{name}_low": low, f"{name}_low_squared": low**2}


def _has_labels(attempt: Attempt, supervised: Sequence[bool | Tensor]) -> bool | Tensor:
    """Return whether any of this rank's real microbatches has a label, without reading a tensor on the GPU."""
    if attempt.has_no_tokens:
        return False
    flags_on_device = []
    for microbatch, flag in zip(attempt.microbatches, supervised, strict=True):
        is_filler = microbatch.copies == 0
        if is_filler:
            continue
        if isinstance(flag, Tensor):
            flags_on_device.append(flag)
        elif flag:
            return True
    if not flags_on_device:
        return False
    return torch.stack(flags_on_device).any()
