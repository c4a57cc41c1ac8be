"""Which column is the loss, which is the step, and what a cell means."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from composer_lossguard.errors import InputError
from composer_lossguard.utils.text import listed

# In order of preference, as `_plain` spells them.
_LOSS_NAMES = (
    "loss train total",
    "train loss",
    "loss",
    "training loss",
    "loss train",
    "lm loss",
    "total loss",
    "trl",
    "train loss step",
    "loss step",
    "training loss step",
)
_STEP_NAMES = (
    *("time batch", "trainer global step", "train global step", "global step", "globalstep", "step", "steps"),
    *("current steps", "iteration", "iter", "batch", "update", "it", "s"),
)
_NORM_NAMES = (
    *("lossguard grad norm", "grad norm", "train grad norm", "gradient norm", "l2 norm grad global"),
    *("optim total grad norm", "total grad norm", "gnorm", "norm"),
)
_RATE_NAMES = ("lr", "learning rate", "train learning rate", "train lr", "optim lr")
_EPOCH_NAMES = ("epoch", "time epoch", "train epoch")
_NOT_TRAINING_LOSS = re.compile(r"\b(eval\w*|val|valid\w*|test|scale|lossguard)\b|\b(min|max)$")
_MISSING = {"", "-", "--", "na", "n/a", "#n/a", "null", "none", "undefined", "\u2013", "\u2014"}
_NOT_A_NUMBER = {"#num!", "#div/0!", "nan(ind)", "-nan(ind)"}
_GROUPED = re.compile(r"\d{1,3}(?:([.,])\d{3})(?:\1\d{3})*")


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
        return _first_of(_LOSS_NAMES, names) or losses or _first_of(["value", "train"], names)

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


def is_norm(name: str) -> bool:
    return _plain(name) in _NORM_NAMES or _plain(name).endswith(("grad norm", "gradient norm"))


def companions(loss: str, names: list[str]) -> tuple[str | None, ...]:
    """The gradient norm, the rate and the epoch of the same run. W&B puts a run's name in front of each."""
    run = loss.rpartition(" - ")[0]
    own = [name for name in names if name != loss and name.rpartition(" - ")[0] in (run, "")]
    of_composer = next((name for name in own if re.fullmatch(r"lr \w+ group0", _plain(name))), None)
    return named(own, *_NORM_NAMES), named(own, *_RATE_NAMES) or of_composer, named(own, *_EPOCH_NAMES)


def known_ending(name: str) -> str:
    """In running text a name may have other words before it, as in `INFO step`."""
    words, known = name.split(" "), (*_LOSS_NAMES, *_STEP_NAMES, *_NORM_NAMES[:-1], *_RATE_NAMES, *_EPOCH_NAMES)
    endings = (" ".join(words[start:]) for start in range(len(words)))
    is_prefix = all(word.isupper() or word.lower() in ("info", "train", "training", "root") for word in words[:-1])
    return next((ending for ending in endings if _plain(ending) in known), name) if is_prefix else name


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


def optional_value(cell: object) -> float | None:
    """Of a column that only helps, where text is no error."""
    try:
        return None if cell is None else parse_value(str(cell))
    except ValueError:
        return None
