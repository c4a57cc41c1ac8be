"""A loss by step, in arrays, so that millions of rows take little memory."""

import math
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from statistics import median

import numpy as np

from composer_lossguard.errors import InputError

_ENDS = 8
# A NaN gradient norm is a fault, so a row that logs no norm holds this, which no norm can be.
NO_NORM = -math.inf


class Curve:
    """The loss, the gradient norm and the learning rate of a log, by step."""

    def __init__(self, name: str, allows_rewrites: bool = False, is_one_run: bool = False) -> None:
        """With `allows_rewrites` a step may be written many times over, as a progress bar does.

        With `is_one_run` the steps count through all epochs.
        """
        self._is_one_run = is_one_run
        self.name, self._allows_rewrites = name, allows_rewrites
        self.steps, self.losses = array("q"), array("d")
        self.norms, self.rates = array("f"), array("f")
        """Where the log has none, NO_NORM and NaN."""
        self.unreadable = self._repeats = self._conflicts = 0
        self._has_steps = self._is_ordered = True
        self._was_torn = False
        self._offsets = [0]
        self._epoch: float | None = None

    def add(
        self,
        step: int | None,
        loss: float,
        norm: float | None = None,
        rate: float | None = None,
        epoch: float | None = None,
    ) -> None:
        steps = self.steps
        if step is None:
            step, self._has_steps = len(steps), False
        if not -(1 << 60) < step < 1 << 60:
            raise InputError(f"has the step {step}, which is too large")
        if steps and step + self._offsets[-1] <= steps[-1]:
            if self._begins_epoch(step, loss, epoch):
                self._offsets.append(steps[-1] + 1 - min(step, 0))
            else:
                self._is_ordered = False
                is_same_step = step + self._offsets[-1] == steps[-1]
                self._conflicts += is_same_step and loss != self.losses[-1] and not math.isnan(loss)
        self._epoch = epoch
        steps.append(step + self._offsets[-1])
        self.losses.append(loss)
        self.norms.append(NO_NORM if norm is None else norm)
        self.rates.append(math.nan if rate is None else rate)

    def _begins_epoch(self, step: int, loss: float, epoch: float | None) -> bool:
        """A resume goes back to some step, and a rerun to the first step and its loss."""
        if self._is_one_run or step + self._offsets[-1] == self.steps[-1]:
            return False
        if epoch is not None and self._epoch is not None:
            return epoch > self._epoch and self.steps[-1] > self.steps[0]
        first, latest = self.losses[0], median(self.losses[-_ENDS:])
        is_rerun = first > 1.25 * latest > 0 and loss > (first + latest) / 2
        return step <= self.steps[0] < self.steps[-1] and not is_rerun

    def drop_if_torn(self, cell: str, cell_before: str) -> None:
        """The last value ends the file. One that a crash cut short, 2.5e-05 to 2.5 say, is shorter and far off."""
        if len(self.losses) < 2 or len(cell) >= len(cell_before):
            return
        if math.isfinite(self.losses[-1]) and not 0.5 < self.losses[-1] / (self.losses[-2] or 1) < 2:
            for column in (self.steps, self.losses, self.norms, self.rates):
                column.pop()
            self._was_torn = True

    def finish(self) -> None:
        """A resume repeats a stretch of steps. More than that means that the rows are not one curve."""
        if not self.steps:
            raise InputError(f"has no numbers in {self.name!r}")
        if not self._is_ordered:
            last_of_each = len(self.steps) - 1 - np.unique(np.asarray(self.steps)[::-1], return_index=True)[1]
            self._repeats = len(self.steps) - len(last_of_each)
            for column in (self.steps, self.losses, self.norms, self.rates):
                column[:] = array(column.typecode, np.array(column)[last_of_each].tobytes())
            self._is_ordered = True
        if self._conflicts > max(4, len(self.steps) / 2) and not self._allows_rewrites:
            raise InputError(f"has several values of {self.name!r} for most steps. Keep one metric, run and rank")

    def rows(self) -> Iterator[tuple[int, float, float, float]]:
        return zip(self.steps, self.losses, self.norms, self.rates, strict=True)

    @property
    def values(self) -> dict[int, float]:
        return dict(zip(self.steps, self.losses, strict=True))

    def place(self, step: int) -> dict[str, int]:
        """As the log names it. Where steps restart, `epoch` counts the restarts."""
        epoch = max(0, bisect_right(self._offsets, step) - 1)
        return {"step": step - self._offsets[epoch], **({"epoch": epoch} if self._offsets[1:] else {})}

    def step_at(self, step: int, epoch: int) -> int:
        return step + self._offsets[epoch]

    @property
    def notes(self) -> list[str]:
        repeats = 0 if self._allows_rewrites else self._repeats
        notes = {
            "No step column was found, so rows are numbered from 0.": not self._has_steps,
            f"The steps restart, and are read as {len(self._offsets)} epochs.": self._offsets[1:],
            f"{repeats} rows repeat a step, as after a resume. The last row of each step is used.": repeats,
            f"{self.unreadable} lines that hold no step and loss were left out.": self.unreadable,
            "The last value looks cut short, and was left out.": self._was_torn,
        }
        return [note for note, applies in notes.items() if applies]
