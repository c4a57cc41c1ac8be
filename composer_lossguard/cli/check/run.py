"""Deals the dataset out to every core, and tells what they found."""

import multiprocessing
import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from composer_lossguard.cli.check.inspection import Finding, Inspector
from composer_lossguard.cli.check.settings import read_settings
from composer_lossguard.cli.terminal import say, show_table
from composer_lossguard.data.quarantine import Entry, describe_dataset, write_quarantine
from composer_lossguard.errors import InputError
from composer_lossguard.hosts.foundry_data import Portion, UnreadableShard, open_dataset

# Past this, the dataset is wrong as a whole, and listing more would only use memory.
_MAX_LISTED = 100_000
_ROWS_SHOWN = 20
_SECONDS_BETWEEN_LINES = 10

# Forked workers inherit these, so that neither has to be pickled.
_job: tuple[Inspector, Sequence[Portion]]


@dataclass
class Result:
    dataset: str
    samples: int = 0
    tokens: int = 0
    seconds: float = 0.0
    counts: Counter[str] = field(default_factory=Counter)
    bad: list[Finding] = field(default_factory=list)
    found: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _work(index: int) -> tuple[list[Finding], int]:
    inspector, portion = _job[0], _job[1][index]
    inspector.tokens_read = 0
    try:
        findings = sorted(inspector.inspect(portion.read()), key=lambda finding: finding["sample"])
    except UnreadableShard as error:
        findings = [{"sample": portion.shard_start, "kind": "unreadable_shard", "problem": str(error)}]
    return [{**finding, **portion.place} for finding in findings], inspector.tokens_read


def check(path: Path, overrides: Sequence[str], limit: int | None, sought: Sequence[str]) -> Result:
    global _job
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    settings = read_settings(path, overrides)
    size, portions = open_dataset(settings.dataset, settings.is_finetuning, limit)
    _job = Inspector(settings, frozenset(x.lower().removeprefix("fp:") for x in sought)), portions
    result = Result(describe_dataset(size), notes=[*filter(None, [settings.tokenizer_problem])])
    began, unreadable = time.monotonic(), set()
    for portion, (findings, tokens) in zip(portions, _with_progress(portions), strict=True):
        result.samples += portion.count
        result.tokens += tokens
        for finding in findings:
            if finding["kind"] == "found":
                result.found.append(finding)
            elif finding["kind"] != "unreadable_shard" or finding["sample"] not in unreadable:
                unreadable |= {finding["sample"]} if finding["kind"] == "unreadable_shard" else set()
                result.counts[finding["kind"]] += 1
                result.bad += [finding] * (len(result.bad) < _MAX_LISTED)
    result.seconds = time.monotonic() - began
    if result.counts.total() > _MAX_LISTED:
        result.notes.append(f"Only the first {_MAX_LISTED} are listed.")
    if result.counts["no_label"] and "hf_name" in settings.dataset:
        result.notes.append("llm-foundry leaves a Hugging Face dataset's examples with no label out by itself.")
    result.notes += [
        f"No sample that was read has the fingerprint {x}."
        for x in sought
        if not any(y["fingerprint"] in x.lower() for y in result.found)
    ]
    return result


def _with_progress(portions: Sequence[Portion]) -> Iterator[tuple[list[Finding], int]]:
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
    return write_quarantine(
        path, result.dataset, (Entry(x["sample"], x.get("fingerprint"), x.get("problem", "")) for x in usable)
    )


def as_json(result: Result) -> dict[str, Any]:
    return {**vars(result), "counts": dict(result.counts)}


def show(result: Result) -> None:
    kinds = ", ".join(f"{count} {kind}" for kind, count in result.counts.most_common())
    read = f"Read {result.samples} of {result.dataset} and {result.tokens} tokens in {result.seconds:.1f} s."
    say(f"{read} " + (f"Found {kinds}." if kinds else "Nothing is wrong."), "bold")
    if rows := result.found + result.bad[:_ROWS_SHOWN]:
        cells = (
            (x["sample"], x.get("shard_file", ""), x.get("problem") or f"has the fingerprint {x['fingerprint']}")
            for x in rows
        )
        show_table(("Sample", "Shard", "Problem"), cells)
    if len(result.bad) > _ROWS_SHOWN:
        say(f"These are the first {_ROWS_SHOWN}. --json lists all.")
    for note in result.notes:
        say(note, "yellow")
