"""Long repeats of a few tokens, which OLMo 2 found to cause spikes."""

from dataclasses import dataclass

import numpy as np

MAX_PERIOD, MIN_TIMES = 13, 32


@dataclass(frozen=True)
class Repeat:
    """A short pattern of tokens that a row repeats many times."""

    position: int
    period: int
    times: int

    def __str__(self) -> str:
        unit = f"{self.period} tokens" if self.period > 1 else "one token"
        return f"repeats {unit} {self.times} times from position {self.position}"


def longest_repeat(tokens: np.ndarray, padding: int | None) -> Repeat | None:
    """The first of the shortest period. A run of the padding token is none."""
    for period in range(1, min(MAX_PERIOD, len(tokens) // MIN_TIMES) + 1):
        matches = (tokens[period:] == tokens[:-period]).tobytes()
        end = 0
        while (start := matches.find(b"\1" * (period * (MIN_TIMES - 1)), end)) >= 0:
            end = matches.find(b"\0", start) % (len(matches) + 1)
            if (tokens[start : start + period] != padding).any():
                return Repeat(start, period, (end - start) // period + 1)
    return None
