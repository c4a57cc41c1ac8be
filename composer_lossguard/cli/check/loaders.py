"""Checks the training loader and the evaluation loaders: each one's samples, and then its settings."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from composer_lossguard.cli.check.config import check_loader
from composer_lossguard.cli.check.findings import ConfigFinding, Result
from composer_lossguard.cli.check.inspection import Inspector
from composer_lossguard.cli.check.settings import READABLE_LOADERS, Training
from composer_lossguard.cli.check.totals import Totals
from composer_lossguard.cli.check.training_yaml import Section, UnresolvedValue
from composer_lossguard.cli.check.workers import PortionResult, inspect_portions
from composer_lossguard.data.quarantine import describe_dataset
from composer_lossguard.errors import InputError
from composer_lossguard.libraries.foundry_data import open_dataset
from composer_lossguard.utils.text import one_line

# Past this many bad samples, the dataset is wrong as a whole, and listing more would only use memory.
MAX_LISTED = 100_000


def read_loader(
    training: Training, section: Any, key: str, limit: int | None, fingerprints: Sequence[str] = ()
) -> tuple[Result, int]:
    """Check the loader that `section` describes, and return the result with the size of its dataset.

    `key` is the loader's place in the YAML. At most `limit` samples are read, and those that have one of the
    `fingerprints` are listed.
    """
    loader = training.loader_settings(section, key)
    sought = frozenset(fingerprint.lower().removeprefix("fp:") for fingerprint in fingerprints)
    try:
        size, portions = open_dataset(loader.dataset, loader.is_finetuning, limit)
        inspector = Inspector(loader, sought)
    except InputError:
        raise
    except Exception as error:  # llm-foundry rejects settings with errors of many kinds.
        raise InputError(f"{key}.dataset is not valid: {one_line(error, 300)}") from None

    result = Result(describe_dataset(size))
    started_at = time.monotonic()
    totals = _collect(inspect_portions(inspector, portions), result)
    result.seconds = time.monotonic() - started_at
    result.tokens = totals.tokens
    result.truncation = {"tokens": totals.share_of_tokens_cut, "responses": totals.share_of_responses_cut}
    result.config += check_loader(training, loader, totals)

    result.checked.append(f"{key} ({result.samples} of {result.dataset})")
    if result.samples < size:
        result.not_checked.append(f"{size - result.samples} samples of {key}, beyond --limit")
    if result.counts["no_label"] and "hf_name" in loader.dataset:
        result.notes.append("llm-foundry leaves a Hugging Face dataset's examples with no label out by itself.")
    return result, size


def _collect(portions: Iterable[PortionResult], result: Result) -> Totals:
    """Add each portion's samples and findings to the result, and return the totals over all of them."""
    totals = Totals()
    # Every portion of an unreadable shard reports it, under the shard's first sample. Only one report is kept.
    unreadable_shards = set()
    for portion in portions:
        result.samples += portion.samples
        totals.add(portion.totals)
        for finding in portion.findings:
            if finding["kind"] == "found":
                result.found.append(finding)
                continue
            if finding["sample"] in unreadable_shards:
                continue
            if finding["kind"] == "unreadable_shard":
                unreadable_shards.add(finding["sample"])
            result.counts[finding["kind"]] += 1
            if len(result.bad) < MAX_LISTED:
                result.bad.append(finding)
    return totals


def check_evaluations(training: Training, limit: int | None, result: Result) -> None:
    """Check each evaluation loader, and add a summary of it to the training loader's result."""
    for key, section in _evaluation_loaders(training.config):
        if isinstance(section, dict) and section.get("name") not in READABLE_LOADERS:
            result.not_checked.append(f"{key}, which is neither `text` nor `finetuning`")
            continue
        try:
            evaluation, size = read_loader(training, section, key, limit)
        except UnresolvedValue:
            result.not_checked.append(key)
            continue
        except InputError as error:
            result.config.append(ConfigFinding("eval_dataset", key, str(error)))
            continue

        if size == 0:
            result.config.append(ConfigFinding("eval_dataset", key, "it has no samples"))
        elif evaluation.bad:
            result.config.append(ConfigFinding("eval_dataset", key, _describe_bad_samples(evaluation)))
        result.config += evaluation.config
        result.checked += evaluation.checked
        result.not_checked += evaluation.not_checked


def _evaluation_loaders(config: Section) -> Iterator[tuple[str, Any]]:
    """Yield the key and the section of each evaluation loader. Either of the two keys may hold one, or a list."""
    for name in ("eval_loader", "eval_loaders"):
        value = config.get(name)
        if isinstance(value, list):
            for index, section in enumerate(value):
                yield f"{name}.{index}", section
        elif value:
            yield name, value


def _describe_bad_samples(result: Result) -> str:
    first = result.bad[0]
    count = result.counts.total()
    return f"{count} of its {result.dataset} are bad. The first is sample {first['sample']}: {first['problem']}"
