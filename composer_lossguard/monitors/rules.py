"""The rules for faults that make no NaN and no spike."""

import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from statistics import fmean, median, stdev

from composer_lossguard.options.sections import HealthOptions
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.step.trend import Trend
from composer_lossguard.utils.stored import Stored

_FIRST_KEPT, _LATEST_KEPT, _SAMPLED = 64, 128, 256
# This many batches that were served before, within so many steps, are no coincidence.
_REPEATS, _WITHIN = 8, 32
_LONGEST_WINDOW = 200
_STEPS_AFTER_RESUME = 5


@dataclass(frozen=True)
class Progress:
    """Of one rank's share of one weight, since the fit began."""

    is_optimized: bool
    has_rate: bool
    had_gradient: bool
    is_half: bool
    steps_without: int = 0
    """Steps in a row, up to now, in which it had no gradient at all."""
    pushed: int = 0
    """Sampled values whose gradient is now large enough to matter."""
    moved: int = 0
    """Those of them that are not where they began."""


@dataclass
class HealthLog(Stored):
    said: list[str] = field(default_factory=list)
    optimized: int | None = None
    """How many parameters had optimizer state at the last save."""
    leak_tested_at: float = math.inf
    """The loss at the last experiment."""


@dataclass
class Served(Stored):
    """Checksums of this epoch's batches: the first, the latest, and an ever thinner sample of those between."""

    epoch: int = -1
    batches: dict[int, int] = field(default_factory=dict)
    stride: int = 1
    repeats: list[list[int]] = field(default_factory=list)

    def observe(self, epoch: int, batch_in_epoch: int, batch: int, checksum: int) -> list[list[int]]:
        """Pairs of a batch and the earlier one that it equals, once there are enough of them."""
        if epoch != self.epoch or batch_in_epoch == 0:
            self.load_state_dict({"epoch": epoch})
        if checksum in self.batches:
            recent = [pair for pair in self.repeats if pair[0] > batch - _WITHIN * self.stride]
            self.repeats = [*recent, [batch, self.batches[checksum]]][-_REPEATS:]
            return self.repeats if len(self.repeats) == _REPEATS else []
        self.batches[checksum] = batch
        if len(self.batches) > _FIRST_KEPT + 2 * _LATEST_KEPT + _SAMPLED:
            items = list(self.batches.items())
            between = items[_FIRST_KEPT:-_LATEST_KEPT]
            while len(between := [item for item in between if item[0] % self.stride == 0]) > _SAMPLED:
                self.stride *= 2
            self.batches = dict(items[:_FIRST_KEPT] + between + items[-_LATEST_KEPT:])
        return []


class Health:
    """For one fit. It is told only numbers that all ranks share."""

    def __init__(self, options: HealthOptions, log: HealthLog, trend: Trend) -> None:
        self._options, self._log, self._trend = options, log, trend
        self.window = min(_LONGEST_WINDOW, max(50, 2 * options.interval))
        """Steps after which something that has not happened yet is taken to be missing."""
        self.steps = 0
        self._left_off = trend.level, trend.noise
        self._totals: deque[float] = deque(maxlen=self.window)
        self._ranges: dict[str, tuple[float, float]] = {}
        self._rates: deque[float] = deque(maxlen=2)
        self.patience = 3 * self.window // 4
        """Steps without a gradient after which a weight has stopped training."""

    def heeds(self, cause: Cause, key: str = "") -> bool:
        return (
            self._options.action != "ignore"
            and not self.ignores(cause.value)
            and cause.value + key not in self._log.said
        )

    def ignores(self, name: str) -> bool:
        """A pattern matches a name, or any run of its dotted parts."""
        return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in self._options.ignore)

    def note_said(self, cause: Cause, key: str = "") -> None:
        if cause is not Cause.BROKEN_RESUME:  # each resume is a new one
            self._log.said.append(cause.value + key)

    def observe(self, terms: Mapping[str, float], rate: float) -> None:
        """A step that was taken."""
        self.steps += 1
        self._rates.append(rate)
        self._totals.append(terms.get("total", math.nan))
        for name, value in terms.items():
            low, high = self._ranges.get(name, (value, value))
            self._ranges[name] = min(low, value), max(high, value)

    @property
    def is_due(self) -> bool:
        return self.steps in (1, 10, self.window) or self.steps % self._options.interval == 0

    @property
    def is_warming_up(self) -> bool:
        return self._rates[0] < self._rates[-1]

    def fault_of(self, name: str, shares: Sequence[Progress], allows_unused: bool) -> str | None:
        """Why a weight does not train, going by every rank that holds some of it."""
        if not any(share.is_optimized for share in shares):
            # One with no gradient either, such as a teacher's, was left out on purpose.
            return "not in the optimizer" if any(share.had_gradient for share in shares) else None
        never_had = self.steps >= self.window and not any(share.had_gradient for share in shares)
        if never_had or all(share.steps_without >= self.patience for share in shares):
            is_excused = allows_unused or re.search("expert", name, re.IGNORECASE) or not shares[0].has_rate
            return None if is_excused else "no gradient"
        pushed, moved = sum(share.pushed for share in shares), sum(share.moved for share in shares)
        if self.is_warming_up or not pushed:
            return None
        if shares[0].is_half and shares[0].has_rate:
            return "an update that its type rounds away" if moved <= 0.1 * pushed else None
        return None if moved else "no update" if shares[0].has_rate else "no update, because the learning rate is 0"

    def flat_term(self, trained: Iterable[str], vocabulary: int | None) -> tuple[str, float, str] | None:
        """A term, its level, and what is wrong with it."""
        if self.steps < self.window:
            return None
        for name in trained:
            low, high = self._ranges.get(name, (0.0, 0.0))
            if abs(high) > 1e-6 and high - low <= 1e-6 * abs(high) and not self.ignores(name):
                return name, high, f"has not moved in {self.steps} steps"
        if not vocabulary or self.is_warming_up or self.ignores("total") or not all(map(math.isfinite, self._totals)):
            return None
        values, quarter, chance = list(self._totals), self.window // 4, math.log(vocabulary)
        earlier, level = fmean(values[-2 * quarter : -quarter]), fmean(values[-quarter:])
        doubt = max(3 * stdev(values[-quarter:]) / math.sqrt(quarter), 0.002 * chance)
        if chance - doubt < level < 1.03 * chance and earlier - level < doubt:
            return "total", level, f"sits at the log of the vocabulary of {vocabulary}, as a uniform guess would"
        return None

    def wants_leak_test(self) -> bool:
        """Twice early on, and then whenever the loss has fallen a good deal further."""
        level, start = self._trend.level, self._trend.start or 0
        is_early = self.window // 2 <= self.steps <= self.window
        return (
            self.steps >= self.window // 2
            and level < 0.97 * start
            and (is_early or 0.01 < level < 0.7 * self._log.leak_tested_at)
        )

    def note_leak_test(self) -> None:
        self._log.leak_tested_at = self._trend.level

    def loss_after_resume(self) -> tuple[float, float] | None:
        """Its level and the one where the run left off, if it is far higher."""
        level, noise = self._left_off
        if self.steps != _STEPS_AFTER_RESUME:
            return None
        now = median(self._totals)
        return (now, level) if now - level > max(0.25 * self._trend.yardstick(level), 4 * noise) else None


def sees_labels(own: float | None, other: float | None) -> bool:
    """Given its losses on random text, with that text as the labels and with other random labels."""
    return own is not None and other is not None and own < 0.9 * other


def sharing_ranks(checksums: Sequence[Sequence[int]], may_share: int) -> list[int]:
    """The largest group of ranks whose latest batches are all the same, if parallelism does not explain it."""
    groups = defaultdict(list)
    for rank, latest in enumerate(checksums):
        if len(set(latest)) >= 3:
            groups[tuple(latest)].append(rank)
    largest = max(groups.values(), key=len, default=[])
    return largest if len(largest) > may_share else []


def odd_ranks(by_rank: Mapping[int, int]) -> list[int]:
    """Those whose copy is not the majority's, or none if there is no majority."""
    value, count = Counter(by_rank.values()).most_common(1)[0]
    return [rank for rank, own in by_rank.items() if own != value] if 2 * count > len(by_rank) else []
