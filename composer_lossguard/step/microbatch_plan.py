"""Microbatches without the bad rows. Every rank keeps its count of them, and so its collectives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from composer_lossguard.utils.batches import row_count, take_rows


@dataclass(frozen=True)
class MicrobatchPlan:
    """The microbatches of one attempt, and the rows of the batch that each holds."""

    microbatches: Sequence[Any]
    kept: Sequence[int] | None = None
    """The rows of the rank's batch that they hold, in order, if not all."""
    copies: Sequence[int] | None = None
    """How often each holds its rows, if not once. Filler has 0, and weighs nothing."""

    def copies_in(self, index: int) -> int:
        return self.copies[index] if self.copies else 1

    def rows_of(self, index: int) -> list[int]:
        sizes = [self.copies_in(at) and row_count(x) // self.copies_in(at) for at, x in enumerate(self.microbatches)]
        start, end = [*pairwise(accumulate(sizes, initial=0))][index]
        return [*(range(start, end) if self.kept is None else self.kept[start:end])] * self.copies_in(index)


def _planned(parts: list[Any], kept: Sequence[int], count: int, filler: Any, needs_pairs: bool) -> MicrobatchPlan:
    """BatchNorm refuses a single row, so with `needs_pairs` that goes in twice, at half the weight."""
    copies = [2 if needs_pairs and row_count(part) == 1 else 1 for part in parts]
    parts = [take_rows(part, [0, 0]) if times == 2 else part for part, times in zip(parts, copies, strict=True)]
    fillers = [take_rows(filler, [0] * (1 + needs_pairs)) for _ in range(count - len(parts))]
    return MicrobatchPlan(parts + fillers, kept, copies + [0] * len(fillers))


def without_rows(
    batch: Any, dropped: set[int], split: Callable[[Any], Sequence[Any]], count: int, filler: Any, needs_pairs: bool
) -> MicrobatchPlan:
    """Split as a batch that never had those rows would be. `filler` is for a rank that has no row left."""
    kept = [row for row in range(row_count(batch)) if row not in dropped]
    rest = take_rows(batch, kept) if kept else filler
    return _planned([*split(rest)] if kept else [], kept, count, rest, needs_pairs)


def row_by_row(batch: Any, rows: Sequence[int], count: int, needs_pairs: bool) -> MicrobatchPlan:
    return _planned([take_rows(batch, [row]) for row in rows], rows, count, batch, needs_pairs)
