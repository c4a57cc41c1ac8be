"""After a bad verdict: replays the step, and leaves out the rows that are to blame."""

from dataclasses import replace

from composer_lossguard.core import messages
from composer_lossguard.core.guarded_step import StepExtension
from composer_lossguard.core.passes import Passes
from composer_lossguard.core.policy import NONFINITE, StepPolicy
from composer_lossguard.core.rank_report import RankReport, Violations, collect
from composer_lossguard.core.records import Attempt, Findings, Step, row_by_row
from composer_lossguard.libraries.ranks import Ranks
from composer_lossguard.replay.replayer import Replayer, save_bad_microbatch
from composer_lossguard.reporting.causes import Action, Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.reporting.reporter import IncidentReporter
from composer_lossguard.rows.independence import RowIndependence
from composer_lossguard.rows.unwanted import leave_out_known_rows
from composer_lossguard.utils.batches import copy_to_host, deep_copy, has_rows, row_count, take_rows
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.randomness import RandomState


class StepRetry(StepExtension):
    """Whatever it tries, a failure leaves the findings as they were, and the step is skipped."""

    def __init__(
        self,
        ranks: Ranks,
        policy: StepPolicy,
        passes: Passes,
        replayer: Replayer,
        independence: RowIndependence,
        reporter: IncidentReporter,
        is_compiled: bool,
    ) -> None:
        self._ranks, self._policy, self._passes, self._replayer = ranks, policy, passes, replayer
        self._independence, self._reporter, self._is_compiled = independence, reporter, is_compiled
        self._options = policy.options
        self._droppable = set() if policy.options.dry_run else policy.droppable

    @property
    def _replays(self) -> bool:
        # A dry run takes the step as it is, so it must keep its gradients.
        is_on = self._options.replay != "never" and not self._options.dry_run
        return is_on and self._policy.budgets.nonfinite_streak == 0

    def before_step(self, step: Step, until_it_ends: Patches) -> None:
        if self._replays or self._droppable:
            step.batch, step.randomness = deep_copy(step.batch), RandomState()  # a model may write to its input
        # Otherwise they go in a second attempt, which is eager, compiles nothing, and may fail without harm.
        if self._droppable and self._independence.is_certain and not self._is_compiled:
            leave_out_known_rows(step, self._droppable)

    def retry(self, step: Step, findings: Findings) -> Findings:
        fault = self._policy.worst_fault
        if fault(findings.evidence) in self._droppable:
            findings = self._without_bad_rows(step, findings) or findings
        if fault(findings.evidence) in NONFINITE and self._replays:
            findings = self._replay(step, findings)
        if fault(findings.evidence) in NONFINITE and self._droppable and self._options.action != "raise":
            findings = self._without_nonfinite_rows(step, findings)
        will_halt = self._policy.decide(findings.evidence).action is Action.HALT
        if will_halt and fault(findings.evidence) in (*NONFINITE, Cause.SCALE_COLLAPSE) and not self._replays:
            findings = self._with_origin(step, findings)
        return findings

    def _replay(self, step: Step, findings: Findings) -> Findings:
        """The same step from the same start: where does the fault begin, or has it passed?"""
        retries = self._options.replay == "retry"
        if retries and not self._is_compiled:
            again = self._replayer.run_instead(step, traces=True)
        else:
            aside = self._replayer.run_aside("replay the step", step, self._passes.plan(step))
            again = aside[1] if aside else None
            if retries and again and not _nonfinite(again):
                again = self._replayer.run_compiled(step)
        if again is None:
            return findings
        first, incident = _nonfinite(findings), _nonfinite(again)
        assert first is not None
        if incident is None or (step.is_scaled and incident.cause is Cause.NONFINITE_GRAD):
            incident = messages.of_transient(first, self._reporter.counts.transients_by_host)
            again = again.with_fault(incident)
        microbatches, limits = self._passes.plan(step).microbatches, self._options.saved_batches
        save_bad_microbatch(incident, step.number, microbatches, limits, self._ranks, self._reporter)
        return again

    def _with_origin(self, step: Step, findings: Findings) -> Findings:
        """Name the module. The step is lost whatever this shows."""
        aside = self._replayer.run_aside("find where the fault begins", step, self._passes.plan(step))
        if aside is None or not aside[1].evidence.faults >= findings.evidence.faults:
            return findings
        return replace(aside[1], evidence=findings.evidence)

    def _without_nonfinite_rows(self, step: Step, findings: Findings) -> Findings:
        """Run each row of the bad microbatches on its own, and then the step without those that fail."""
        plan = step.attempt.plan
        is_located = step.attempt.tracer or Cause.NONFINITE_LOSS in findings.evidence.faults
        microbatches = _bad_microbatches(step, step.attempt) if is_located else range(len(plan.microbatches))
        rows = sorted({row for index in microbatches for row in plan.rows_of(index)})
        counts = self._ranks.gather(len(rows) if has_rows(step.batch) else -1)
        if min(counts) < 0 or not max(counts) or self._independence.answer is False:
            return findings
        one_by_one = row_by_row(step.batch, rows, max(counts), self._passes.needs_pairs)
        if not (aside := self._replayer.run_aside("look for the bad row", step, one_by_one, is_search=True)):
            return findings
        search, details = aside[0], []
        assert search.tracer is not None
        bad_losses = search.losses.bad_microbatches()
        for index in sorted(at for at in _bad_microbatches(step, search) if at < len(rows)):
            origin = search.tracer.origin_in(index, index in bad_losses)
            problem = f"it makes the {'loss' if index in bad_losses else 'gradient'} non-finite"
            place = {key: x for key, x in origin.items() if key not in ("rows", "microbatch")}
            details.append({"row": rows[index], "problem": problem, **place})
        step.suspects[Cause.BAD_ROW] = Violations(len(details), [lambda: details])
        findings = findings.with_evidence(found_rows=int(self._ranks.total(len(details))))
        again = self._without_bad_rows(step, findings)
        if again is None and self._independence.answer and (incident := _nonfinite(findings)):
            report = RankReport(self._ranks.rank, self._ranks.hostname, rows=list(details))
            _, named = collect(self._ranks.gather(report), lambda report: report.rows)
            return findings.with_fault(replace(incident, details=[*incident.details[:4], *named]))
        if again and self._policy.worst_fault(again.evidence) in NONFINITE:
            # The fault has outlived the rows, so they are not blamed.
            return self._with_origin(
                step, again.with_evidence(dropped_for=again.evidence.dropped_for - {Cause.BAD_ROW})
            )
        return again or findings

    def _without_bad_rows(self, step: Step, findings: Findings) -> Findings | None:
        evidence, ranks = findings.evidence, self._ranks
        if not evidence.found_rows or self._policy.loses_too_many_rows(evidence, evidence.found_rows):
            return None
        suspects = [*step.suspects.items(), (Cause.BAD_TOKEN, step.attempt.lookups)] if has_rows(step.batch) else []
        suspects = [(cause, violations) for cause, violations in suspects if cause in self._droppable]
        bad = step.dropped.union(*(violations.rows() for _, violations in suspects))
        kept = [row for row in range(row_count(step.batch)) if row not in bad]
        can_lend = ranks.gather((has_rows(step.batch), bool(kept)))
        is_by_row = all(is_by_row for is_by_row, _ in can_lend)
        if not (is_by_row and self._independence.holds(step.batch, kept, row_count(step.attempt.plan.microbatches[0]))):
            return None
        for cause, violations in suspects:
            if step.leave_out(cause, violations) and violations is step.suspects[cause]:
                step.suspects[cause] = Violations()
        if (True, False) in can_lend and (True, True) in can_lend:  # a weight of 0 does not make a NaN harmless
            lender = can_lend.index((True, True))
            row = copy_to_host(take_rows(step.batch, kept[:1])) if lender == ranks.rank else None
            step.filler = ranks.broadcast(row, lender)
        return self._replayer.run_instead(step, traces=False)


def _nonfinite(findings: Findings) -> Incident | None:
    causes = (Cause.NONFINITE_LOSS, Cause.NONFINITE_GRAD)
    return next((findings.incidents[cause] for cause in causes if cause in findings.evidence.faults), None)


def _bad_microbatches(step: Step, attempt: Attempt) -> set[int]:
    """On this rank. Under fp16 a gradient that is not finite says nothing about its row."""
    backward = attempt.tracer.bad_backward_passes if attempt.tracer and not step.is_scaled else set()
    return attempt.losses.bad_microbatches() | backward
