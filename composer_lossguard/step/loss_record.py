"""The losses of one attempt's microbatches."""

from typing import Any

import torch
from torch import Tensor

from composer_lossguard.step.loss_terms import TOTAL, Loss
from composer_lossguard.utils.tensors import nonfinite


class LossRecord:
    """Holds a few scalars per microbatch, and reads none of them unless the verdict is bad."""

    def __init__(self) -> None:
        self.totals: list[Tensor] = []
        self._terms: list[list[tuple[str, Tensor]]] = []

    def add(self, loss: Loss) -> None:
        parts = [term.detach().reshape(()).float() for term in loss.trained.values()]
        # Always a new tensor, because Composer goes on to scale its own in place.
        self.totals.append(sum(parts[1:], parts[0]) if len(parts) > 1 else parts[0].clone())
        self._terms.append([(name, term.detach()) for name, term in loss.terms.items() if name != TOTAL])

    def count_nonfinite(self) -> Tensor:
        return (~torch.stack(self.totals).isfinite()).sum()

    def bad_microbatches(self) -> set[int]:
        return {detail["microbatch"] for detail in self.details()}

    def details(self) -> list[dict[str, Any]]:
        """For each microbatch with a non-finite total, the terms that are to blame."""
        found = []
        for index, kind in nonfinite([(str(index), total) for index, total in enumerate(self.totals)]):
            culprits = nonfinite(self._terms[int(index)]) or [(TOTAL, kind)]
            found += [{"microbatch": int(index), "term": name, "value": value} for name, value in culprits]
        return found
