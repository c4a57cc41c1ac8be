"""Inspects the portions of a dataset in one process for each core, and shows the progress."""

import multiprocessing
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass

from rich.console import Console
from rich.progress import Progress

from composer_lossguard.cli.check.findings import SampleFinding
from composer_lossguard.cli.check.inspection import Inspector
from composer_lossguard.cli.check.totals import Totals
from composer_lossguard.errors import InputError
from composer_lossguard.libraries.foundry_data import Portion, UnreadableShard

_SECONDS_BETWEEN_LINES = 10

# Forked workers inherit these, so that neither has to be pickled.
_inspector: Inspector
_portions: Sequence[Portion]


@dataclass(frozen=True)
class PortionResult:
    """What a worker found in one portion."""

    samples: int
    findings: list[SampleFinding]
    totals: Totals


def inspect_portions(inspector: Inspector, portions: Sequence[Portion]) -> Iterator[PortionResult]:
    """Yield the result of each portion, in their order."""
    global _inspector, _portions
    _inspector = inspector
    _portions = portions

    total_samples = sum(portion.count for portion in portions)
    with ProcessPoolExecutor(_usable_cores(), multiprocessing.get_context("fork")) as pool:
        # This forks, which must come before the progress bar starts its thread.
        results = pool.map(_inspect_portion, range(len(portions)))
        try:
            yield from _with_progress(results, total_samples)
        except BrokenProcessPool:
            raise InputError("a reading process died, perhaps for lack of memory") from None
        finally:
            pool.shutdown(cancel_futures=True)


def _inspect_portion(index: int) -> PortionResult:
    """Inspect one portion. This runs in a worker."""
    portion = _portions[index]
    totals = Totals()
    try:
        findings = list(_inspector.inspect(portion.read(), totals))
    except UnreadableShard as error:
        findings = [{"sample": portion.shard_start, "kind": "unreadable_shard", "problem": str(error)}]
    findings.sort(key=lambda finding: finding["sample"])
    for finding in findings:
        finding.update(portion.place)
    return PortionResult(portion.count, findings, totals)


def _with_progress(results: Iterable[PortionResult], total_samples: int) -> Iterator[PortionResult]:
    """Pass the results on, and show the progress: as a bar on a terminal, and otherwise as a line now and then."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Reading", total=total_samples)
        samples_read = 0
        printed_at = time.monotonic()
        for result in results:
            samples_read += result.samples
            bar.update(task, completed=samples_read)
            is_line_due = time.monotonic() > printed_at + _SECONDS_BETWEEN_LINES
            if is_line_due and not console.is_terminal:
                console.print(f"Read {samples_read} of {total_samples} samples")
                printed_at = time.monotonic()
            yield result


def _usable_cores() -> int | None:
    if hasattr(os, "sched_getaffinity"):  # macOS lacks it.
        return len(os.sched_getaffinity(0))
    return os.cpu_count()
