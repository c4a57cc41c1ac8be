"""`lossguard check`: runs every check of a training YAML and its data, and says what it could not check."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from composer_lossguard.cli.check.acceptance import check_keys, check_names
from composer_lossguard.cli.check.config import check_vocabulary
from composer_lossguard.cli.check.findings import Result, SampleFinding
from composer_lossguard.cli.check.launch import check_launch
from composer_lossguard.cli.check.loaders import MAX_LISTED, check_evaluations, read_loader
from composer_lossguard.cli.check.optimization import check_schedule, check_weight_decay
from composer_lossguard.cli.check.settings import READABLE_LOADERS, Training
from composer_lossguard.cli.check.training_yaml import Section, Unresolved
from composer_lossguard.data.quarantine import QuarantineEntry, write_quarantine
from composer_lossguard.errors import InputError
from composer_lossguard.utils.text import one_line

_NEVER_CHECKED = [
    "the model's weights and code",
    "memory, precision and parallelism",
    "whether the learning rate suits the model",
    "missing keys within a section, the options of other callbacks and loggers, and checkpoint paths",
]


def check(config: Section, limit: int | None, fingerprints: Sequence[str]) -> Result:
    """Check a training YAML and its data. Raise InputError if its training data cannot be read.

    At most `limit` samples of each dataset are read. Training samples that have one of the `fingerprints` are listed.
    """
    os.environ.update(TOKENIZERS_PARALLELISM="false", TRANSFORMERS_NO_ADVISORY_WARNINGS="1")
    training = Training(config)
    result, dataset_size = _read_training_data(training, limit, fingerprints)

    # These are generators, so each check runs, and may fail, only inside the loop.
    checks = {
        "the top-level keys and the references": check_keys(config),
        "the names of the model, the optimizer and the callbacks": check_names(config),
        "the guard's options": check_launch(training, dataset_size),
        "the model's vocabulary and length": check_vocabulary(training),
        "the weight decay": check_weight_decay(config, dataset_size),
        "the schedule": check_schedule(config, dataset_size),
    }
    for subject, findings in checks.items():
        with _not_checked_on_error(subject, result):
            result.config.extend(findings)
            result.checked.append(subject)
    with _not_checked_on_error("the evaluations", result):
        check_evaluations(training, limit, result)

    result.not_checked += _list_not_checked(training)
    result.notes += _notes_on_samples(result, fingerprints)
    return result


def _read_training_data(
    training: Training, limit: int | None, fingerprints: Sequence[str]
) -> tuple[Result, int | None]:
    """Check the training loader, and return its size too. A kind of loader that cannot be read has none."""
    loader = training.config["train_loader"]
    if loader.get("name") in READABLE_LOADERS:
        return read_loader(training, loader, "train_loader", limit, fingerprints)
    return Result("", not_checked=["train_loader, which is neither `text` nor `finetuning`"]), None


@contextmanager
def _not_checked_on_error(subject: str, result: Result) -> Iterator[None]:
    """List the subject as not checked if its part of the YAML cannot be understood, so that the other checks go on."""
    try:
        yield
    except (InputError, ValueError, TypeError, AttributeError) as error:
        result.not_checked.append(f"{subject}: {one_line(error, 200)}")


def _list_not_checked(training: Training) -> Iterator[str]:
    """Yield what cannot be checked on this machine, and then what is never checked."""
    if training.tokenizer_problem:
        yield f"the end token and padding: {training.tokenizer_problem}"
    for key, problem in training.config.unresolved.items():
        if problem.kind is Unresolved.OTHER:
            yield f"{key}, which cannot be resolved here"
    for key in ("icl_tasks", "eval_gauntlet"):
        if key in training.config:
            yield key
    yield from _NEVER_CHECKED


def _notes_on_samples(result: Result, fingerprints: Sequence[str]) -> Iterator[str]:
    """Say if the list of bad samples is cut short, and which of the sought fingerprints were not found."""
    if result.counts.total() > MAX_LISTED:
        yield f"Only the first {MAX_LISTED} are listed."
    for fingerprint in fingerprints:
        was_found = any(finding["fingerprint"] in fingerprint.lower() for finding in result.found)
        if not was_found:
            yield f"No sample that was read has the fingerprint {fingerprint}."


def quarantine(result: Result, path: Path) -> int:
    """Add the bad samples and the sought ones to a quarantine file, and return how many of them are new to it."""
    entries = []
    for finding in result.bad + result.found:
        if _can_be_quarantined(finding):
            entries.append(QuarantineEntry(finding["sample"], finding.get("fingerprint"), finding.get("problem", "")))
    return write_quarantine(path, result.dataset, entries)


def _can_be_quarantined(finding: SampleFinding) -> bool:
    """Return whether the sample reaches the guard. One that cannot be read or tokenized stops the loader first."""
    if finding["kind"] in ("unreadable_shard", "malformed"):
        return False
    if finding["kind"] == "integer_type":
        return "id" in finding  # The sample could be decoded, and holds a bad id.
    return True
