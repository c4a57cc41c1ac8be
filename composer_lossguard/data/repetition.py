"""Finds long repeats of a few tokens, which OLMo 2 found to cause loss spikes."""

from dataclasses import dataclass

import numpy as np

# A repeat is a pattern of at most MAX_PERIOD tokens that occurs at least MIN_TIMES in a row.
MAX_PERIOD = 13
MIN_TIMES = 32


@dataclass(frozen=True)
class Repeat:
    """A short pattern of tokens that a row repeats many times."""

    position: int
    period: int
    times: int

    def __str__(self) -> str:
        pattern = f"{self.period} tokens" if self.period > 1 else "one token"
        return f"repeats {pattern} {self.times} times from position {self.position}"


def find_repeat(tokens: np.ndarray, padding: int | None) -> Repeat | None:
    """Return the first repeat of the shortest period, at its full length. A run of padding does not count."""
    longest_period = min(MAX_PERIOD, len(tokens) // MIN_TIMES)
    for period in range(1, longest_period + 1):
        repeat = _first_repeat(tokens, period, padding)
        if repeat is not None:
            return repeat
    return None


def _first_repeat(tokens: np.ndarray, period: int, padding: int | None) -> Repeat | None:
    # Byte i is 1 if token i equals token i + period. A repeat is then a run of ones, which bytes.find locates quickly.
    matches = (tokens[period:] == tokens[:-period]).tobytes()
    shortest_run = b"\1" * (period * (MIN_TIMES - 1))

    start = matches.find(shortest_run)
    while start >= 0:
        end = matches.find(b"\0", start)
        if end < 0:
            end = len(matches)
        pattern = tokens[start : start + period]
        if (pattern != padding).any():
            return Repeat(start, period, times=(end - start) // period + 1)
        start = matches.find(shortest_run, end)
    return None
