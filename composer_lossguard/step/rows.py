"""Checks a batch before any pass, and leaves out the rows that are known to be bad."""

from collections.abc import Container
from typing import Any

from composer_lossguard.data.fingerprints import real_tokens, row_fingerprints
from composer_lossguard.data.repetition import longest_repeat
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Detail
from composer_lossguard.step.attempt import Step
from composer_lossguard.step.violations import Violations
from composer_lossguard.utils.batches import has_rows, row_count, token_ids


def unwanted_rows(batch: Any, quarantined: Container[str], repetition: bool, padding: int | None) -> Violations:
    """Rows that must not be trained on, though the model could."""
    if not (quarantined or repetition):
        return Violations()
    details: list[Detail] = []
    for row in range(row_count(batch) if token_ids(batch) is not None else 0):
        if quarantined and (listed := [x for x in row_fingerprints(batch, row, padding) if x in quarantined]):
            details.append({"row": row, "problem": "it is in quarantine", "fingerprint": listed[0]})
        elif repetition and (repeat := longest_repeat(real_tokens(batch, row), padding)):
            details.append({"row": row, "problem": f"it {repeat}", "position": repeat.position})
    return Violations(len(details), [lambda: details])


def leave_out_known_rows(step: Step, causes: Container[Cause]) -> None:
    for cause, violations in step.suspects.items():
        is_known = isinstance(violations.count, int) and violations.count > 0  # on a GPU it has not been read yet
        if cause in causes and is_known and has_rows(step.batch) and step.leave_out(cause, violations):
            step.suspects[cause] = Violations()
