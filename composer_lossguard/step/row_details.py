"""Adds the sample and the text to the details of a bad row."""

import time
from collections.abc import Sequence

from composer_lossguard.data.fingerprints import real_tokens
from composer_lossguard.data.samples import Samples
from composer_lossguard.reporting.incidents import MAX_DETAILS, Detail
from composer_lossguard.reporting.reporter import IncidentReporter
from composer_lossguard.step.attempt import Step
from composer_lossguard.step.tokens.details import decoded
from composer_lossguard.step.tokens.vocabulary import Vocabulary
from composer_lossguard.utils.batches import token_ids

_TOKENS_SHOWN = 48
# The other ranks wait meanwhile. `lossguard check --find` names a sample that takes longer, from its fingerprint.
_SECONDS_TO_LOOK = 2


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
