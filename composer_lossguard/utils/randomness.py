"""Saves and restores the random generators that a model may draw from."""

import random
from typing import Any

import numpy as np
import torch


class RandomState:
    """A copy of the state of Python's, numpy's and torch's generators. As a context manager, it restores it on exit."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state()
        self._torch = torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None

    def restore(self) -> None:
        """Put every generator back to the saved state."""
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        if self._cuda is not None:
            torch.cuda.set_rng_state(self._cuda)

    def seed(self, seed: int) -> None:
        """Seed every generator that was saved. `torch.manual_seed` would seed other GPUs' too."""
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if self._cuda is not None:
            torch.cuda.manual_seed(seed)

    def __enter__(self) -> "RandomState":
        return self

    def __exit__(self, *_: Any) -> None:
        self.restore()
