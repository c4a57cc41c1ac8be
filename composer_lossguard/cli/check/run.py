"""`lossguard check`: reads each dataset on every core, checks the rest of the YAML, and tells what was found."""

import multiprocessing
import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from composer_lossguard.cli.check.config import ConfigFinding, in_data, in_model, in_optimizer, in_schedule, truncation
from composer_lossguard.cli.check.inspection import Finding, Inspector
from composer_lossguard.cli.check.launch import in_launch
from composer_lossguard.cli.check.settings import Training
from composer_lossguard.cli.check.training_yaml import UnresolvedValue, read_training_yaml
from composer_lossguard.cli.terminal import say, show_table
from composer_lossguard.data.quarantine import QuarantineEntry, describe_dataset, write_quarantine
from composer_lossguard.errors import InputError
from composer_lossguard.libraries.foundry_data import Portion, UnreadableShard, open_dataset
from composer_lossguard.utils.text import one_line

# Past this, the dataset is wrong as a whole, and listing more would only use memory.
_MAX_LISTED = 100_000
_ROWS_SHOWN = 20
_SECONDS_BETWEEN_LINES = 10

# Forked workers inherit these, so that neither has to be pickled.
_job: tuple[Inspector, Sequence[Portion]]


_NEVER_CHECKED = [
    "the model's weights and code",
    "memory, precision and parallelism",
    "whether the learning rate suits the model",
    "other callbacks, loggers and checkpoint paths",
]


@dataclass
class Result:
    """The samples are the training loader's. Those of an evaluation are summed up in `config`."""

    dataset: str
    samples: int = 0
    tokens: int = 0
    seconds: float = 0.0
    counts: Counter[str] = field(default_factory=Counter)
    bad: list[Finding] = field(default_factory=list)
    found: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    truncation: dict[str, float] = field(default_factory=dict)
    config: list[ConfigFinding] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)

    @property
    def has_errors(self) -> bool:
        return bool(self.bad) or any(finding.severity == "error" for finding in self.config)


def _work(index: int) -> tuple[list[Finding], Counter[str]]:
    inspector, portion = _job[0], _job[1][index]
    inspector.counts = Counter()
    try:
        findings = sorted(inspector.inspect(portion.read()), key=lambda finding: finding["sample"])
    except UnreadableShard as error:
        findings = [{"sample": portion.shard_start, "kind": "unreadable_shard", "problem": str(error)}]
    return [{**finding, **portion.place} for finding in findings], inspector.counts


def _read_loader(
    training: Training, loader: Any, key: str, limit: int | None, sought: Sequence[str] = ()
) -> tuple[Result, int]:
    """What its samples and its settings hold, and the size of its dataset."""
    global _job
    settings = training.settings(loader, key)
    try:
        size, portions = open_dataset(settings.dataset, settings.is_finetuning, limit)
        _job = Inspector(settings, frozenset(x.lower().removeprefix("fp:") for x in sought)), portions
    except InputError:
        raise
    except Exception as error:  # llm-foundry rejects settings with errors of many kinds
        raise InputError(f"{key}.dataset is not valid: {one_line(error, 300)}") from None
    result, began, unreadable, totals = Result(describe_dataset(size)), time.monotonic(), set(), Counter[str]()
    for portion, (findings, counts) in zip(portions, _with_progress(portions), strict=True):
        result.samples += portion.count
        totals["longest"] = max(totals["longest"], counts.pop("longest", 0))
        totals.update(counts)
        for finding in findings:
            if finding["kind"] == "found":
                result.found.append(finding)
            elif finding["sample"] not in unreadable:
                if finding["kind"] == "unreadable_shard":  # each of its portions says so, by the shard's first sample
                    unreadable.add(finding["sample"])
                result.counts[finding["kind"]] += 1
                if len(result.bad) < _MAX_LISTED:
                    result.bad.append(finding)
    result.tokens, result.seconds, result.truncation = totals["tokens"], time.monotonic() - began, truncation(totals)
    result.config += in_data(training, settings, key, totals)
    result.checked.append(f"{key} ({result.samples} of {result.dataset})")
    if result.samples < size:
        result.not_checked.append(f"{size - result.samples} samples of {key}, beyond --limit")
    if result.counts["no_label"] and "hf_name" in settings.dataset:
        result.notes.append("llm-foundry leaves a Hugging Face dataset's examples with no label out by itself.")
    return result, size


def _check_evaluations(training: Training, limit: int | None, result: Result) -> None:
    for name in ("eval_loader", "eval_loaders"):
        loaders = training.config.get(name) or []
        keyed = {f"{name}.{at}": x for at, x in enumerate(loaders)} if isinstance(loaders, list) else {name: loaders}
        for key, loader in keyed.items():
            if isinstance(loader, dict) and loader.get("name") not in ("text", "finetuning"):
                result.not_checked.append(f"{key}, which is neither `text` nor `finetuning`")
                continue
            try:
                own, size = _read_loader(training, loader, key, limit)
            except UnresolvedValue:
                result.not_checked.append(key)
                continue
            except InputError as error:
                result.config.append(ConfigFinding("eval_dataset", key, str(error)))
                continue
            if own.bad or not size:
                first = "".join(f". The first is sample {x['sample']}: {x['problem']}" for x in own.bad[:1])
                problem = f"{own.counts.total()} of its {own.dataset} are bad{first}" if size else "it has no samples"
                result.config.append(ConfigFinding("eval_dataset", key, problem))
            result.config += own.config
            result.checked += own.checked
            result.not_checked += own.not_checked


@contextmanager
def _or_not_checked(subject: str, result: Result) -> Iterator[None]:
    try:
        yield
    except (InputError, ValueError, TypeError, AttributeError) as error:
        result.not_checked.append(f"{subject}: {one_line(error, 200)}")


def check(path: Path, overrides: Sequence[str], limit: int | None, sought: Sequence[str]) -> Result:
    os.environ.update(TOKENIZERS_PARALLELISM="false", TRANSFORMERS_NO_ADVISORY_WARNINGS="1")
    config = read_training_yaml(path, overrides)
    training = Training(config)
    result, size = _read_loader(training, config["train_loader"], "train_loader", limit, sought)
    parts = {
        "the guard's options": in_launch(training, size),
        "the model's vocabulary and length": in_model(training),
        "the weight decay": in_optimizer(config, size),
        "the schedule": in_schedule(config, size),
    }
    for subject, findings in parts.items():
        with _or_not_checked(subject, result):
            result.config.extend(findings)
            result.checked.append(subject)
    with _or_not_checked("the evaluations", result):
        _check_evaluations(training, limit, result)
    if training.tokenizer_problem:
        result.not_checked.append(f"the end token and padding: {training.tokenizer_problem}")
    result.not_checked += [f"{key}, which cannot be resolved here" for key in config.unresolved]
    result.not_checked += [key for key in ("icl_tasks", "eval_gauntlet") if key in config] + _NEVER_CHECKED
    if result.counts.total() > _MAX_LISTED:
        result.notes.append(f"Only the first {_MAX_LISTED} are listed.")
    result.notes += [
        f"No sample that was read has the fingerprint {x}."
        for x in sought
        if not any(y["fingerprint"] in x.lower() for y in result.found)
    ]
    return result


def _with_progress(portions: Sequence[Portion]) -> Iterator[tuple[list[Finding], Counter[str]]]:
    console, total = Console(stderr=True), sum(portion.count for portion in portions)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with ProcessPoolExecutor(cores, multiprocessing.get_context("fork")) as pool:
        results = pool.map(_work, range(len(portions)))  # this forks, which must come before the bar's thread starts
        try:
            with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
                task, done, said_at = bar.add_task("Reading", total=total), 0, time.monotonic()
                for portion, result in zip(portions, results, strict=True):
                    bar.update(task, completed=(done := done + portion.count))
                    if not console.is_terminal and time.monotonic() > said_at + _SECONDS_BETWEEN_LINES:
                        console.print(f"Read {done} of {total} samples")
                        said_at = time.monotonic()
                    yield result
        except BrokenProcessPool:
            raise InputError("a reading process died, perhaps for lack of memory") from None
        finally:
            pool.shutdown(cancel_futures=True)


def quarantine(result: Result, path: Path) -> int:
    """An unreadable shard, or an example that cannot be tokenized, stops the loader before the guard sees it."""
    usable = [x for x in result.bad + result.found if x["kind"] not in ("unreadable_shard", "malformed")]
    usable = [x for x in usable if x["kind"] != "integer_type" or "id" in x]
    entries = [QuarantineEntry(x["sample"], x.get("fingerprint"), x.get("problem", "")) for x in usable]
    return write_quarantine(path, result.dataset, entries)


def as_json(result: Result) -> dict[str, Any]:
    return {**vars(result), "counts": dict(result.counts), "config": [*map(asdict, result.config)]}


def show(result: Result) -> None:
    kinds = ", ".join(f"{count} {kind}" for kind, count in result.counts.most_common())
    read = f"Read {result.samples} of {result.dataset} and {result.tokens} tokens in {result.seconds:.1f} s."
    say(f"{read} " + (f"Found {kinds}." if kinds else "No training sample is bad."), "bold")
    if rows := result.found + result.bad[:_ROWS_SHOWN]:
        cells = (
            (x["sample"], x.get("shard_file", ""), x.get("problem") or f"has the fingerprint {x['fingerprint']}")
            for x in rows
        )
        show_table(("Sample", "Shard", "Problem"), cells)
    if len(result.bad) > _ROWS_SHOWN:
        say(f"These are the first {_ROWS_SHOWN}. --json lists all.")
    for finding in result.config:
        say(f"{finding.severity.title()} in {finding.key}: {finding.problem}. {finding.advice}".strip(), "bold")
    for note in result.notes:
        say(note, "yellow")
    say(f"Checked: {'; '.join(result.checked)}.")
    say(f"Not checked: {'; '.join(result.not_checked)}.")
