"""Answers what the policy asks about a step before it decides. Some answers take running the step again."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from composer_lossguard.hosts.composer import TOTAL_KEY
from composer_lossguard.recovery.order import is_noise
from composer_lossguard.recovery.saved_batches import save_offender
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.step import messages as accounts
from composer_lossguard.step.attempt import Attempt, Findings, Step
from composer_lossguard.step.evidence import Inquiry
from composer_lossguard.step.microbatch_plan import row_by_row
from composer_lossguard.step.rank_report import RankReport
from composer_lossguard.step.violations import Violations
from composer_lossguard.utils.batches import copy_to_host, has_rows, row_count, take_rows

if TYPE_CHECKING:
    from composer_lossguard.step.fit import Fit

_NONFINITE = (Cause.NONFINITE_LOSS, Cause.NONFINITE_GRAD)


def _with_fault(findings: Findings, incident: Incident) -> Findings:
    evidence = replace(findings.evidence, faults=findings.evidence.faults | {incident.cause})
    return replace(findings, evidence=evidence, incidents={**findings.incidents, incident.cause: incident})


def _nonfinite(findings: Findings) -> Incident | None:
    return next((findings.incidents[cause] for cause in _NONFINITE if cause in findings.evidence.faults), None)


class Inquiries:
    def __init__(self, fit: "Fit") -> None:
        self._fit, self._ranks = fit, fit.ranks
        self.ordinary_batch: Any = None
        """The latest that the run has trained on as usual."""

    def answer(self, inquiry: Inquiry, step: Step, findings: Findings) -> Findings:
        return {
            Inquiry.CHECK_STATE: self._check_state,
            Inquiry.REPLAY: self._replay,
            Inquiry.TRACE: self._trace,
            Inquiry.FIND_ROWS: self._find_rows,
            Inquiry.LEAVE_OUT_ROWS: self._leave_out_rows,
            Inquiry.CHECK_MOMENTS: self._check_moments,
            Inquiry.CHECK_ORDER: self._check_order,
            Inquiry.CHECK_CLIPPING: self._check_clipping,
        }[inquiry](step, findings)

    def _check_state(self, step: Step, findings: Findings) -> Findings:
        damage = self._fit.oversight.find_damage(self._fit.undo.saved_buffers)
        return _with_fault(findings, damage) if damage else findings

    def _replay(self, step: Step, findings: Findings) -> Findings:
        """The same step from the same start: where does the fault begin, or has it passed?"""
        fit, first = self._fit, _nonfinite(findings)
        assert first is not None
        findings = fit.attempts.run_again(step, traces=True)
        incident = _nonfinite(findings)
        if incident is None or (step.is_scaled and incident.cause is Cause.NONFINITE_GRAD):
            incident = accounts.of_transient(first, fit.reporter.tally.transients_by_host)
            findings = _with_fault(findings, incident)
        save_offender(
            incident,
            step.number,
            lambda: fit.attempts.plan(step).microbatches,
            fit.policy.options.saved_batches,
            self._ranks,
            fit.reporter,
        )
        return findings

    def _trace(self, step: Step, findings: Findings) -> Findings:
        """Name the module. The step is lost whatever this shows."""
        attempts = self._fit.attempts
        _, traced = attempts.run_aside(step, attempts.plan(step), is_search=False)
        return (
            replace(traced, evidence=findings.evidence)
            if traced.evidence.faults >= findings.evidence.faults
            else findings
        )

    def _find_rows(self, step: Step, findings: Findings) -> Findings:
        """Run each row of the bad microbatches on its own."""
        attempts, plan = self._fit.attempts, step.attempt.plan
        is_located = step.attempt.tracer or Cause.NONFINITE_LOSS in findings.evidence.faults
        microbatches = _bad_microbatches(step, step.attempt) if is_located else range(len(plan.microbatches))
        rows = sorted({row for index in microbatches for row in plan.rows_of(index)})
        counts = self._ranks.gather(len(rows) if has_rows(step.batch) else -1)
        if min(counts) < 0 or not max(counts):
            return findings
        search, _ = attempts.run_aside(
            step, row_by_row(step.batch, rows, max(counts), attempts.needs_pairs), is_search=True
        )
        bad_losses, details = search.losses.bad_microbatches(), []
        for index in sorted(at for at in _bad_microbatches(step, search) if at < len(rows)):
            origin = search.tracer.origin_in(index, index in bad_losses) if search.tracer else {}
            problem = f"it makes the {'loss' if index in bad_losses else 'gradient'} non-finite"
            details.append(
                {
                    "row": rows[index],
                    "problem": problem,
                    **{k: x for k, x in origin.items() if k not in ("rows", "microbatch")},
                }
            )
        step.suspects[Cause.BAD_ROW] = Violations(len(details), [lambda: details])
        return replace(findings, evidence=replace(findings.evidence, found_rows=int(self._ranks.total(len(details)))))

    def _leave_out_rows(self, step: Step, findings: Findings) -> Findings:
        if has_rows(step.batch):
            step.leave_out(Cause.BAD_TOKEN, step.attempt.lookups)
            step.suspects = {
                cause: Violations() if step.leave_out(cause, x) else x for cause, x in step.suspects.items()
            }
        kept = [row for row in range(row_count(step.batch)) if row not in step.dropped]
        can_lend = self._ranks.gather(has_rows(step.batch) if kept else None)
        if None in can_lend and True in can_lend:  # a weight of 0 does not make a NaN harmless
            lender = can_lend.index(True)
            row = copy_to_host(take_rows(step.batch, kept[:1])) if lender == self._ranks.rank else None
            step.filler = self._ranks.broadcast(row, lender)
        again = self._fit.attempts.run_again(step, traces=False)
        if _nonfinite(findings) and self._fit.policy.decide(again.evidence).cause in _NONFINITE:
            # The fault has outlived the rows, so they are not blamed.
            evidence = replace(again.evidence, dropped_for=again.evidence.dropped_for - {Cause.BAD_ROW})
            return self._trace(step, replace(again, evidence=evidence))
        return again

    def _check_moments(self, step: Step, findings: Findings) -> Findings:
        ranks = self._ranks
        heard = ranks.gather(RankReport(ranks.rank, ranks.hostname, gradients=self._fit.gradients.too_large()))
        if not any(said.gradients for said in heard):
            return findings
        # Without the scale, so that under fp16 it is not taken for an overflow that the scaler would see.
        findings = replace(findings, evidence=replace(findings.evidence, loss_scale=None))
        return _with_fault(findings, accounts.of_gradients(heard))

    def _check_clipping(self, step: Step, findings: Findings) -> Findings:
        norm = self._ranks.total(self._fit.gradients.measure().square) ** 0.5
        return replace(findings, evidence=replace(findings.evidence, clipped_norm=norm))

    def _check_order(self, step: Step, findings: Findings) -> Findings:
        """The batch is noise if it is so on every rank whose own loss is up."""
        fit, spike = self._fit, self._fit.policy.curves.loss.judge(findings.evidence.loss)
        assert spike is not None
        is_up = float(step.attempt.logged_losses[TOTAL_KEY]) > (spike.expected + spike.value) / 2
        settings = fit.policy.options.tokens.ignore_index, fit.tokens.vocabulary.shifts_labels
        votes = self._ranks.gather(is_noise(step.batch, self.ordinary_batch, *settings) if is_up else None)
        return replace(findings, evidence=replace(findings.evidence, is_noise=True in votes and False not in votes))


def _bad_microbatches(step: Step, attempt: Attempt) -> set[int]:
    """On this rank. Under fp16 a gradient that is not finite says nothing about its row."""
    backward = attempt.tracer.bad_backward_passes if attempt.tracer and not step.is_scaled else set()
    return attempt.losses.bad_microbatches() | backward
