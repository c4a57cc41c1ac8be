"""A loss by step, in arrays, so that millions of rows take little memory."""

import math
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from statistics import median

import numpy as np

from composer_lossguard.checks.logs.columns import is_norm
from composer_lossguard.errors import InputError

# This marks a row that logs no gradient norm. NaN cannot, because a NaN norm is a fault.
NO_NORM = -math.inf

STEP_LIMIT = 1 << 60
_RECENT_ROWS = 8


class Curve:
    """The loss, the gradient norm and the learning rate of a log, by step.

    A reader calls `add` for each row, and then `finish`. Where a log's steps restart in each epoch, the curve shifts
    them so that they count through the whole run.

    Args:
        name: The name of the loss in the log.
        allows_rewrites: Whether a step may be written many times over, as a progress bar does.
        is_one_run: Whether the steps are known to count through all epochs, so that going back is always a resume.
    """

    def __init__(self, name: str, allows_rewrites: bool = False, is_one_run: bool = False) -> None:
        self.name = name
        self.steps = array("q")
        self.losses = array("d")
        self.norms = array("f")
        """NO_NORM where the log has none."""
        self.rates = array("f")
        """NaN where the log has none."""
        self.unreadable = 0
        """The number of lines that the reader had to leave out."""

        self._allows_rewrites = allows_rewrites
        self._is_one_run = is_one_run
        self._epoch_offsets = [0]
        """What is added to the log's steps in each epoch."""
        self._last_epoch: float | None = None
        self._has_steps = True
        self._is_ordered = True
        self._was_torn = False
        self._repeated_rows = 0
        self._conflicting_rows = 0
        """The number of rows that have the step of the row before, and another loss."""

    def add(
        self,
        step: int | None,
        loss: float,
        norm: float | None = None,
        rate: float | None = None,
        epoch: float | None = None,
    ) -> None:
        """Append a row of the log. A row without a step is numbered by its position."""
        if step is None:
            step = len(self.steps)
            self._has_steps = False
        if abs(step) >= STEP_LIMIT:
            raise InputError(f"has the step {step}, which is too large")
        if self.steps and step + self._epoch_offsets[-1] <= self.steps[-1]:
            self._note_earlier_step(step, loss, epoch)

        self._last_epoch = epoch
        self.steps.append(step + self._epoch_offsets[-1])
        self.losses.append(loss)
        self.norms.append(NO_NORM if norm is None else norm)
        self.rates.append(math.nan if rate is None else rate)

    def fill(self, steps: np.ndarray, losses: np.ndarray, norms: np.ndarray | None, rates: np.ndarray | None) -> None:
        """Take all the rows at once, in place of `add`. The steps must rise from each row to the next."""
        if norms is None:
            norms = np.full(len(steps), NO_NORM)
        if rates is None:
            rates = np.full(len(steps), math.nan)
        with np.errstate(over="ignore"):  # As in `add`, a norm that float32 cannot hold becomes inf.
            for column, values in zip(self._columns, (steps, losses, norms, rates), strict=True):
                column.frombytes(values.astype(column.typecode).tobytes())

    def _note_earlier_step(self, step: int, loss: float, epoch: float | None) -> None:
        """Handle a step that is not after the last one: begin a new epoch, or leave the repeat to `finish`."""
        is_same_step = step + self._epoch_offsets[-1] == self.steps[-1]
        if not is_same_step and self._begins_epoch(step, loss, epoch):
            self._epoch_offsets.append(self.steps[-1] + 1 - min(step, 0))
            return
        self._is_ordered = False
        if is_same_step and loss != self.losses[-1] and not math.isnan(loss):
            self._conflicting_rows += 1

    def _begins_epoch(self, step: int, loss: float, epoch: float | None) -> bool:
        """Return whether a row whose step goes back begins an epoch, and is neither a resume nor a rerun.

        A resume goes back to some step in the middle. A rerun goes back to the first step, and to its high loss too.
        """
        has_advanced = self.steps[-1] > self.steps[0]
        if self._is_one_run or not has_advanced:
            return False
        if epoch is not None and self._last_epoch is not None:
            return epoch > self._last_epoch

        first_loss = self.losses[0]
        recent_loss = median(self.losses[-_RECENT_ROWS:])
        has_fallen = recent_loss > 0 and first_loss > 1.25 * recent_loss
        is_rerun = has_fallen and loss > (first_loss + recent_loss) / 2
        return step <= self.steps[0] and not is_rerun

    def drop_if_torn(self, cell: str, cell_before: str) -> None:
        """Remove the last row if a crash seems to have cut its loss short, as from 2.5e-05 to 2.5.

        Call it if the file ends in `cell`, the text of that loss. A torn loss is shorter than the one before, and far
        from it.
        """
        if len(self.losses) < 2 or len(cell) >= len(cell_before):
            return
        ratio = self.losses[-1] / (self.losses[-2] or 1)
        is_near = 0.5 < ratio < 2
        if math.isfinite(self.losses[-1]) and not is_near:
            for column in self._columns:
                column.pop()
            self._was_torn = True

    def finish(self) -> None:
        """Sort the rows, and keep the last one of each step. Raise InputError if they are not one curve."""
        if not self.steps:
            raise InputError(f"has no numbers in {self.name!r}")
        if min(self.steps) == max(self.steps) and not self._is_one_run:
            self._read_rows_as_epochs()
        if not self._is_ordered:
            self._keep_last_row_of_each_step()
        # A resume repeats a stretch of steps once. Several metrics, runs or ranks repeat each step in the next row.
        has_many_conflicts = self._conflicting_rows > max(4, len(self.steps) / 2)
        if has_many_conflicts and not self._allows_rewrites:
            raise InputError(f"has several values of {self.name!r} for most steps. Keep one metric, run and rank")

    def _read_rows_as_epochs(self) -> None:
        """Make each row an epoch. A counter that starts again in each epoch shows the same step at the end of all."""
        last_step = max(0, self.steps[0])
        self._epoch_offsets = [epoch * (last_step + 1) for epoch in range(len(self.steps))]
        self.steps[:] = array("q", (self.steps[0] + offset for offset in self._epoch_offsets))
        self._is_ordered = True
        self._conflicting_rows = 0

    def _keep_last_row_of_each_step(self) -> None:
        """Replace each column by the last row of each step, in the order of the steps."""
        row_count = len(self.steps)
        # np.unique finds first occurrences, so it is given the rows in reverse.
        _, indices_from_end = np.unique(np.array(self.steps)[::-1], return_index=True)
        kept_rows = row_count - 1 - indices_from_end
        for column in self._columns:
            kept_values = np.array(column)[kept_rows]
            column[:] = array(column.typecode, kept_values.tobytes())
        self._repeated_rows = row_count - len(kept_rows)
        self._is_ordered = True

    @property
    def _columns(self) -> tuple[array, ...]:
        return self.steps, self.losses, self.norms, self.rates

    def rows(self) -> Iterator[tuple[int, float, float, float]]:
        """Yield the step, the loss, the gradient norm and the learning rate of each row."""
        return zip(self.steps, self.losses, self.norms, self.rates, strict=True)

    @property
    def values(self) -> dict[int, float]:
        """The loss by step."""
        return dict(zip(self.steps, self.losses, strict=True))

    @property
    def is_of_norms(self) -> bool:
        """Whether the user chose the gradient norm as the column to read, and not a loss."""
        return is_norm(self.name)

    @property
    def peak_rate(self) -> float | None:
        """The highest learning rate, or None if the log has none."""
        return max(filter(math.isfinite, self.rates), default=None)

    def place(self, step: int) -> dict[str, int]:
        """Convert a step of the curve to the log's own `step`, with its `epoch` if the log's steps restart."""
        if len(self._epoch_offsets) == 1:
            return {"step": step}
        epoch = max(0, bisect_right(self._epoch_offsets, step) - 1)
        return {"step": step - self._epoch_offsets[epoch], "epoch": epoch}

    def step_at(self, step: int, epoch: int) -> int:
        """Return the step of the curve for a step and an epoch of the log. This is the inverse of `place`."""
        return step + self._epoch_offsets[epoch]

    @property
    def notes(self) -> list[str]:
        """What the user should know about how the log was read."""
        notes = []
        if not self._has_steps:
            notes.append("No step column was found, so rows are numbered from 0.")
        if len(self._epoch_offsets) > 1:
            notes.append(f"The steps restart, and are read as {len(self._epoch_offsets)} epochs.")
        if self._repeated_rows:
            notes.append(
                f"{self._repeated_rows} rows repeat a step, as after a resume. The last row of each step is used."
            )
        if self.unreadable:
            notes.append(f"{self.unreadable} lines that hold no step and loss were left out.")
        if self._was_torn:
            notes.append("The last value looks cut short, and was left out.")
        return notes
