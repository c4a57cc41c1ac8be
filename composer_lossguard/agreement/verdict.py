"""The single all-reduce of a step."""

import math
import zlib
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from composer_lossguard.agreement.ranks import Ranks


@dataclass(frozen=True)
class Observation:
    """What one rank saw. Tensors stay on their device until the ranks agree."""

    bad_losses: float | Tensor
    bad_tokens: float | Tensor
    supervised: float | Tensor
    messages: int
    loss: Tensor
    gradient_square: Tensor
    loss_keys: Iterable[str]


@dataclass(frozen=True)
class Verdict:
    """What all ranks saw. It is the same on each, apart from `own_gradient_square`."""

    bad_losses: int
    bad_tokens: int
    empty: bool
    has_messages: bool
    loss: float
    grad_norm: float
    keys_agree: bool
    own_gradient_square: float

    @property
    def needs_details(self) -> bool:
        found_something = self.bad_losses or self.bad_tokens or self.has_messages
        return bool(found_something) or not self.keys_agree or not math.isfinite(self.grad_norm)


def all_equal(total: float, total_of_squares: float, count: int) -> bool:
    """Whether `count` whole numbers with these sums are all the same: their variance is exactly zero."""
    return int(total) ** 2 == count * int(total_of_squares)


def agree(ranks: Ranks, seen: Observation) -> Verdict:
    # Halves of 16 bits keep the sums of squares exact in float64 for two million ranks.
    high, low = divmod(zlib.crc32("\0".join(sorted(seen.loss_keys)).encode(errors="replace")), 1 << 16)
    flags = [seen.bad_losses, seen.bad_tokens, seen.supervised, seen.messages]
    bad_losses, bad_tokens, supervised, messages, loss, square, *key_sums, own_square = ranks.sum(
        [*flags, seen.loss, seen.gradient_square, high, high**2, low, low**2], also_read=[seen.gradient_square]
    )
    return Verdict(
        bad_losses=int(bad_losses),
        bad_tokens=int(bad_tokens),
        empty=supervised == 0,
        has_messages=messages > 0,
        loss=loss / ranks.count,
        grad_norm=math.sqrt(square),
        keys_agree=ranks.count == 1 or all(all_equal(key_sums[at], key_sums[at + 1], ranks.count) for at in (0, 2)),
        own_gradient_square=own_square,
    )
