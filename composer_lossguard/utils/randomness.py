"""The random streams that a model may draw from."""

import random
from typing import Any

import numpy as np
import torch


class RandomState:
    """Where they are now. As a context, it puts them back there at its end."""

    def __init__(self) -> None:
        self._python, self._numpy, self._torch = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        if self._cuda is not None:
            torch.cuda.set_rng_state(self._cuda)

    def seed(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if self._cuda is not None:
            torch.cuda.manual_seed(seed)

    def __enter__(self) -> "RandomState":
        return self

    def __exit__(self, *_: Any) -> None:
        self.restore()
