"""Which column is the loss, which is the step, and what a cell means."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache

from composer_lossguard.base.text import listed
from composer_lossguard.errors import InputError

# In order of preference, as `_plain` spells them.
_LOSS_NAMES = ("loss train total", "train loss", "loss", "training loss", "loss train", "lm loss", "total loss")
_STEP_NAMES = (
    *("time batch", "trainer global step", "train global step", "global step", "globalstep", "step", "steps"),
    *("iteration", "iter", "batch", "update"),
)
_NOT_TRAINING_LOSS = re.compile(r"\b(eval\w*|val|valid\w*|test|scale|lossguard)\b|\b(min|max)$")
_MISSING = {"", "-", "--", "na", "n/a", "#n/a", "null", "none", "undefined", "\u2013", "\u2014"}
_NOT_A_NUMBER = {"#num!", "#div/0!", "nan(ind)", "-nan(ind)"}
_GROUPED = re.compile(r"\d{1,3}(?:([.,])\d{3})(?:\1\d{3})*")


@dataclass
class Curve:
    name: str
    values: dict[int, float] = field(default_factory=dict)
    repeats: int = 0
    unreadable: int = 0
    has_steps: bool = True
    conflicts: int = 0
    """Rows that give the step of the row before them another value."""
    _last_step: int | None = None

    def add(self, step: int | None, value: float) -> None:
        if step is None:
            step, self.has_steps = len(self.values), False
        self.repeats += step in self.values
        self.conflicts += step == self._last_step and value != self.values[step] and not math.isnan(value)
        self.values[step], self._last_step = value, step

    def require_one_series(self) -> None:
        """A resume repeats a stretch of steps. More than that means that the rows are not one curve."""
        if not self.values:
            raise InputError(f"has no numbers in {self.name!r}")
        if self.conflicts > max(4, len(self.values) / 2):
            raise InputError(f"has several values of {self.name!r} for most steps. Keep one metric, run and rank")
        if self.repeats > max(8, 2 * len(self.values)):
            raise InputError("repeats most steps many times. If they restart in each epoch, name another --step-column")

    @property
    def notes(self) -> list[str]:
        notes = {
            "No step column was found, so rows are numbered from 0.": not self.has_steps,
            f"{self.repeats} rows repeat a step, as after a resume. The last row of each step is used.": self.repeats,
            f"{self.unreadable} lines that hold no step and loss were left out.": self.unreadable,
        }
        return [note for note, applies in notes.items() if applies]


@lru_cache(maxsize=4096)
def _plain(name: str) -> str:
    """Lower case and single spaces, without a unit or the run's name that W&B puts in front."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"[(\[].*?[)\]]", "", name.rpartition(" - ")[2]).lower()))


def _first_of(preferred: Iterable[str], names: list[str]) -> list[str]:
    return next(filter(None, ([name for name in names if _plain(name) == plain] for plain in preferred)), [])


def _matching(asked: str, names: list[str]) -> list[str]:
    exact = [name for name in names if name.strip().casefold() == asked.strip().casefold()]
    return exact or [name for name in names if _plain(name) == _plain(asked) and " - " not in asked]


@dataclass(frozen=True)
class Wanted:
    """The columns that the user named, if any."""

    loss: str | None = None
    step: str | None = None

    def loss_candidates(self, names: list[str]) -> list[str]:
        if self.loss is not None:
            return _matching(self.loss, names)
        losses = [name for name in names if "loss" in _plain(name) and not _NOT_TRAINING_LOSS.search(_plain(name))]
        return _first_of(_LOSS_NAMES, names) or losses or _first_of(["value"], names)

    def choose_loss(self, names: list[str]) -> str:
        found = self.loss_candidates(names)
        if len(found) == 1:
            return found[0]
        if found:
            problem = "has several columns that could be the loss"
        else:
            problem = "has no loss column" if self.loss is None else f"has no column {self.loss!r}"
        candidates = listed([repr(name) for name in found or names], shown=40) or "(it has none with numbers)"
        raise InputError(f"{problem}. Choose one with --column: {candidates}")

    def step_candidates(self, names: list[str]) -> list[str]:
        return _first_of(_STEP_NAMES, names) if self.step is None else _matching(self.step, names)

    def choose_step(self, names: list[str]) -> str | None:
        found = self.step_candidates(names)
        if self.step is not None and not found:
            raise InputError(f"has no column {self.step!r}. It has {listed([repr(name) for name in names], shown=40)}")
        # W&B repeats the step for each run, beside its own.
        return min(found, key=len, default=None)


def named(names: list[str], *plain_names: str) -> str | None:
    return next(iter(_first_of(plain_names, names)), None)


def _tidy(cell: str) -> str:
    return re.sub(r"[\s'\"=\u200b]", "", cell.replace("\u2212", "-")).lower()


def parse_value(cell: str) -> float | None:
    """None for an empty cell. Raises ValueError for text."""
    try:
        return float(cell)
    except ValueError:
        text = _tidy(cell)
    if text in _MISSING:
        return None
    if text in _NOT_A_NUMBER:
        return math.nan
    if text.rfind(",") > text.rfind("."):
        return float(text.replace(".", "").replace(",", "."))
    return float(text.replace(",", "").replace("\u221e", "inf"))


def parse_step(cell: str, decimal_mark: str = ".") -> int:
    """Raises ValueError unless the cell is a whole number."""
    try:
        return int(cell)
    except ValueError:
        text = _tidy(cell).removesuffix("ba")
    # 1.000 is a thousand where decimals follow a comma, and 1,000 is where they follow a point.
    if (grouped := _GROUPED.fullmatch(text)) and (grouped[1] != decimal_mark or not text.endswith(grouped[1] + "000")):
        return int(text.replace(grouped[1], ""))
    value = parse_value(text)
    if value is None or not value.is_integer():
        raise ValueError(cell)
    return int(value)
