"""Finds the rows that make a step non-finite, by running them one at a time."""

from collections.abc import Iterable
from dataclasses import replace

from composer_lossguard.data.partial_batches import PartialBatches
from composer_lossguard.data.row_drop import RowDrop
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Detail
from composer_lossguard.step.bad_rows import Violations
from composer_lossguard.step.feature import Feature, Run
from composer_lossguard.step.rank_report import gather_details
from composer_lossguard.step.records import Attempt, Step
from composer_lossguard.step.replayer import Replayer, TracedAttempt
from composer_lossguard.step.verdict import NONFINITE, Verdict
from composer_lossguard.utils.rows import has_rows

# When the bad rows are added to an incident, this many of its own details are kept.
_DETAILS_KEPT = 4


class NonfiniteRowSearch(Feature):
    """Searches a non-finite step for its bad rows, and runs it again without them.

    If any part of the search fails, the fault stands, and the step is skipped. Under fp16, a bad gradient beside a
    finite loss is an overflow and no fault, so no row is sought for it.
    """

    def __init__(self, run: Run, replayer: Replayer, partial_batches: PartialBatches, row_drop: RowDrop) -> None:
        self._run = run
        self._replayer = replayer
        self._partial_batches = partial_batches
        self._row_drop = row_drop

    def retry(self, step: Step, verdict: Verdict) -> Verdict:
        run = self._run
        if run.policy.decide(verdict).cause not in NONFINITE:
            return verdict
        details = self._find_bad_rows(step, verdict)
        if details is None:
            return verdict
        step.bad_rows.unwanted = Violations.from_details(details)
        verdict = verdict.with_count("found_rows", run.ranks.total(len(details)))

        without_rows = self._row_drop.run_without_found_rows(step, verdict)
        if without_rows is None:
            return self._name_rows_in_fault(verdict, details)
        if run.policy.decide(without_rows).cause not in NONFINITE:
            return without_rows

        # The step is non-finite without those rows too, so they are not blamed.
        other_faults = tuple(fault for fault in without_rows.handled_faults if fault.cause is not Cause.BAD_ROW)
        return self._replayer.find_origin(step, replace(without_rows, handled_faults=other_faults))

    def _find_bad_rows(self, step: Step, verdict: Verdict) -> list[Detail] | None:
        """Return this rank's rows that fail on their own, or None on every rank if they cannot be searched for."""
        rows = self._rows_to_try(step, verdict)
        gathered = self._run.ranks.gather((has_rows(step.batch), len(rows)))
        can_take_rows = all(is_by_row for is_by_row, _ in gathered)
        most_rows = max(count for _, count in gathered)
        if not can_take_rows or most_rows == 0 or self._row_drop.independence.answer is False:
            return None

        microbatches = self._partial_batches.row_by_row(step.batch, rows, most_rows)
        replay = self._replayer.run_aside("look for the bad row", step, microbatches, is_search=True)
        if replay is None:
            return None

        details = []
        bad_losses = replay.attempt.losses.bad_microbatches()
        for index in sorted(_bad_microbatches(step, replay.attempt)):
            if index >= len(rows):
                continue  # It is filler.
            has_bad_loss = index in bad_losses
            origin = replay.attempt.tracer.origin_in(index, has_bad_loss)
            place = {key: value for key, value in origin.items() if key not in ("rows", "microbatch")}
            subject = "loss" if has_bad_loss else "gradient"
            details.append({"row": rows[index], "problem": f"it makes the {subject} non-finite", **place})
        return details

    def _rows_to_try(self, step: Step, verdict: Verdict) -> list[int]:
        """Return the rows of this rank's bad microbatches, or all its rows if those are not known."""
        attempt = step.attempt
        indices: Iterable[int] = range(len(attempt.microbatches))
        if isinstance(attempt, TracedAttempt) or Cause.NONFINITE_LOSS in verdict.faults:
            indices = _bad_microbatches(step, attempt)
        rows: set[int] = set()
        for index in indices:
            rows.update(attempt.microbatches[index].source_rows)
        return sorted(rows)

    def _name_rows_in_fault(self, verdict: Verdict, own_details: list[Detail]) -> Verdict:
        """Add rows that could not be dropped to the incident of the skip, if rows are known to be independent."""
        fault = verdict.nonfinite_fault
        if fault is None or not self._row_drop.independence.answer:
            return verdict
        _, row_details = gather_details(self._run.ranks, own_details)
        return verdict.with_fault(replace(fault, details=fault.details[:_DETAILS_KEPT] + row_details))


def _bad_microbatches(step: Step, attempt: Attempt) -> set[int]:
    """Return this rank's microbatches with a bad loss or gradient. Under fp16, a bad gradient blames no row."""
    indices = attempt.losses.bad_microbatches()
    if isinstance(attempt, TracedAttempt) and not step.is_scaled:
        indices |= attempt.tracer.bad_backward_passes
    return indices
