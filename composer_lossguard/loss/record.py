"""Remembers each microbatch's loss, to name the bad term after a bad verdict."""

import torch
from torch import Tensor

from composer_lossguard.loss.terms import TOTAL, Loss
from composer_lossguard.reporting.incidents import Detail
from composer_lossguard.utils.tensors import nonfinite


class LossRecord:
    """Holds a few scalars for each microbatch on their device, and reads none of them in a healthy step."""

    def __init__(self) -> None:
        self.totals: list[Tensor] = []
        self._terms: list[list[tuple[str, Tensor]]] = []

    def add(self, loss: Loss) -> None:
        """Record the loss of the next microbatch."""
        first, *others = loss.trained.values()
        # It is a copy, because Composer goes on to scale its own tensor in place.
        total = _as_scalar(first).to(torch.float32, copy=True)
        for term in others:
            total += _as_scalar(term)
        self.totals.append(total)
        self._terms.append([(name, term.detach()) for name, term in loss.terms.items() if name != TOTAL])

    def bad_microbatches(self) -> set[int]:
        """Return the indices of the microbatches whose total is not finite."""
        return {detail["microbatch"] for detail in self.details()}

    def details(self) -> list[Detail]:
        """Return the terms to blame in each microbatch whose total is not finite."""
        details = []
        named_totals = [(str(index), total) for index, total in enumerate(self.totals)]
        for name, total_value in nonfinite(named_totals):
            index = int(name)
            bad_terms = nonfinite(self._terms[index])
            if not bad_terms:  # Finite terms have added up to inf.
                bad_terms = [(TOTAL, total_value)]
            for term, value in bad_terms:
                details.append({"microbatch": index, "term": term, "value": value})
        return details


def _as_scalar(term: Tensor) -> Tensor:
    if term.ndim == 0:
        return term.detach()
    return term.detach().reshape(())
