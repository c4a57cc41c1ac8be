"""Builds microbatches from some of a batch's rows, and makes Composer weigh them as if they were the whole batch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from composer_lossguard.libraries.composer import wrap_microbatch
from composer_lossguard.libraries.torch import has_batch_norm
from composer_lossguard.step.feature import Feature, Run
from composer_lossguard.step.records import Attempt, Microbatch, Step
from composer_lossguard.step.state_copy import Buffers, DeviceStorage, StateCopy
from composer_lossguard.utils.batches import row_count
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.rows import take_rows


class PartialBatches(Feature):
    """Builds and weighs the microbatches of a batch that has lost rows.

    Under DDP and FSDP all ranks must run equally many, so a rank with too few runs filler, whose weight is 0.
    Composer's clock still counts the dropped rows, so that a resume finds its place in the data.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._needs_two_rows = has_batch_norm(run.train_state.model)

    def without_rows(self, batch: Any, dropped: set[int], count: int, spare_row: Any) -> list[Microbatch]:
        """Return at least `count` microbatches, split as a batch that never had the dropped rows would be.

        A rank that has no row left makes its filler from `spare_row`.
        """
        kept_rows = [row for row in range(row_count(batch)) if row not in dropped]
        if not kept_rows:
            return self._fill_up([], count, spare_row)

        rest = take_rows(batch, kept_rows)
        microbatches = []
        start = 0
        for part in self._run.feed.split(rest):
            end = start + row_count(part)
            microbatches.append(self._microbatch(part, kept_rows[start:end]))
            start = end
        return self._fill_up(microbatches, count, rest)

    def row_by_row(self, batch: Any, rows: Sequence[int], count: int) -> list[Microbatch]:
        """Return one microbatch for each of the rows, followed by filler until there are `count`."""
        microbatches = [self._microbatch(take_rows(batch, [row]), [row]) for row in rows]
        return self._fill_up(microbatches, count, batch)

    def _microbatch(self, data: Any, rows: list[int]) -> Microbatch:
        """Return a microbatch of the data. BatchNorm refuses a single row, so it gets that twice, at half weight."""
        if self._needs_two_rows and len(rows) == 1:
            return Microbatch(take_rows(data, [0, 0]), rows * 2, copies=2)
        return Microbatch(data, rows)

    def _fill_up(self, microbatches: list[Microbatch], count: int, source: Any) -> list[Microbatch]:
        """Append filler made of the source's first row, until there are `count` microbatches."""
        rows = [0, 0] if self._needs_two_rows else [0]
        while len(microbatches) < count:
            microbatches.append(Microbatch(take_rows(source, rows), source_rows=[], copies=0))
        return microbatches

    def before_attempt(self, step: Step, attempt: Attempt) -> None:
        copies = [microbatch.copies for microbatch in attempt.microbatches]
        if all(count == 1 for count in copies):
            return
        # Composer first adds up the samples or tokens of all microbatches, and then divides each loss by that total.
        while_adding_up = attempt.patches.enter_context(Patches())
        self._run.feed.adjust_counts(while_adding_up, [microbatch.data for microbatch in attempt.microbatches], copies)

        def run_weighted(train_microbatch: Callable[..., Any], is_scaled: bool, total: float, is_final: bool) -> Any:
            while_adding_up.close()
            own_copies = copies[attempt.microbatch_index]
            if own_copies == 0:  # Dividing by an infinite total gives filler its weight of 0.
                return train_microbatch(is_scaled, math.inf, is_final)
            return train_microbatch(is_scaled, total * own_copies, is_final)

        wrap_microbatch(attempt.patches, self._run.trainer, run_weighted)

    def before_microbatch(self, step: Step, attempt: Attempt, patches: Patches) -> None:
        if attempt.microbatch.copies > 0:
            return
        # Filler must teach BatchNorm and the metrics nothing.
        train_state = self._run.train_state
        buffers = StateCopy(train_state, DeviceStorage())
        buffers.capture([Buffers(train_state)])
        patches.callback(buffers.restore)
        patches.set(self._run.state, "train_metrics", None)
