"""Bad rows: those that are known before any pass, and the sample and the text of each."""

import time
from collections.abc import Container, Sequence
from typing import Any

from composer_lossguard.core.rank_report import Violations
from composer_lossguard.core.records import Step
from composer_lossguard.data.fingerprints import real_tokens, row_fingerprints
from composer_lossguard.data.repetition import longest_repeat
from composer_lossguard.data.samples import Samples
from composer_lossguard.data.vocabulary import Vocabulary
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import MAX_DETAILS, Detail
from composer_lossguard.reporting.reporter import IncidentReporter
from composer_lossguard.tokens.details import decoded
from composer_lossguard.utils.batches import has_rows, row_count, token_ids

_TOKENS_SHOWN = 48
# The other ranks wait meanwhile. `lossguard check --find` names a sample that takes longer, from its fingerprint.
_SECONDS_TO_LOOK = 2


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


def name_rows(
    samples: Samples, vocabulary: Vocabulary, reporter: IncidentReporter, step: Step, details: Sequence[Detail]
) -> list[Detail]:
    named = [dict(detail) for detail in details[:MAX_DETAILS]]
    deadline = time.monotonic() + _SECONDS_TO_LOOK
    for detail in named:
        if "row" in detail and token_ids(step.original) is not None:
            with reporter.only_warning("find a row's sample in the dataset"):
                tokens = real_tokens(step.original, detail["row"])[detail.get("position", 0) :][:_TOKENS_SHOWN]
                if "id" not in detail and (text := decoded(tokens.tolist(), vocabulary)):
                    detail["text"] = text
                detail.update(samples.name(step.original, detail, step.epoch, deadline))
    return named
