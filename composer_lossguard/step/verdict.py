"""The single all-reduce of a step."""

import math
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

from composer_lossguard.hosts.ranks import Ranks, all_equal

Number = TypeVar("Number")


@dataclass(frozen=True)
class Counts(Generic[Number]):
    """One rank's, whose tensors stay on their device, or the sums over all ranks."""

    bad_tokens: Number
    bad_rows: Number
    dropped_rows: Number
    rows: Number
    supervised: Number
    edited_weights: Number
    messages: Number
    content: Number
    """A checksum of the rows."""
    loss: Number
    """The logged total, which is not finite if that of any microbatch is not."""
    gradient_square: Number


@dataclass(frozen=True)
class Verdict:
    """What all ranks saw. It is the same on each, apart from `own_gradient_square`."""

    sums: Counts[float]
    keys_agree: bool
    own_gradient_square: float

    @property
    def needs_reports(self) -> bool:
        sums = self.sums
        found_something = sums.bad_tokens or sums.bad_rows or sums.dropped_rows or sums.messages
        return bool(found_something) or not self.keys_agree or not math.isfinite(sums.loss + sums.gradient_square)


def agree(ranks: Ranks, counts: Counts[float | Tensor], loss_keys: Iterable[str]) -> Verdict:
    # Halves of 16 bits keep the sums of squares exact in float64 for two million ranks.
    high, low = divmod(zlib.crc32("\0".join(sorted(loss_keys)).encode(errors="replace")), 1 << 16)
    keys = {"high": high, "high squared": high**2, "low": low, "low squared": low**2}
    sums = ranks.sum({**vars(counts), **keys}, own_square=counts.gradient_square)
    are_equal = all(all_equal(sums[half], sums[f"{half} squared"], ranks.count) for half in ("high", "low"))
    return Verdict(
        Counts(**{name: sums[name] for name in vars(counts)}), are_equal or ranks.count == 1, sums["own_square"]
    )
