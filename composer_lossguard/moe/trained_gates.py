"""Reads and shifts the gates that the optimizer trains and their selection biases, wherever FSDP has put them."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from composer_lossguard.libraries import fsdp
from composer_lossguard.libraries.ranks import Ranks
from composer_lossguard.libraries.torch import add_all
from composer_lossguard.utils.tensors import local_part

Groups = dict[int, dict[str, Any]]
"""The optimizer's group of each parameter, by the parameter's id."""


def groups_of(*optimizers: Optimizer) -> Groups:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return {id(parameter): group for group in groups for parameter in group["params"]}


def values_of(piece: fsdp.Piece) -> Tensor:
    """Return this rank's values of a weight, flattened."""
    return local_part(piece.parameter).flatten()[piece.offset : piece.offset + len(piece.local_range)]


class Stack:
    """Treats one tensor from each of several layers as a single one, of shape (layer, expert, width)."""

    def __init__(
        self, shape: Sequence[int], pieces: dict[int, fsdp.Piece], ranks: Ranks, transposed: Collection[int] = ()
    ) -> None:
        """`pieces` holds this rank's piece of one layer or more. The `transposed` are stored as (width, expert)."""
        self.pieces = pieces
        self._shape = shape
        self._ranks = ranks

        all_positions = torch.arange(math.prod(shape)).view(shape)
        positions = []
        replicas = torch.ones(shape[0], 1, 1)
        for layer, piece in pieces.items():
            whole = all_positions[layer].T if layer in transposed else all_positions[layer]
            positions.append(piece.part_of(whole.reshape(piece.shape)))
            replicas[layer] = ranks.count / piece.shards
        self._sizes = [len(part) for part in positions]
        self._positions = torch.cat(positions).to(ranks.device)
        self._replicas = replicas.to(ranks.device)

    def local_share(self) -> Tensor:
        """Return a stack whose sum over the ranks holds the whole tensors."""
        stack = self._replicas.new_zeros(self._shape)
        values = torch.cat([values_of(piece) for piece in self.pieces.values()])
        stack.view(-1)[self._positions] = values.to(stack)
        return stack.div_(self._replicas)

    def gather(self) -> list[Tensor]:
        """Return the whole tensors, on the CPU."""
        stack = self._ranks.sum_in_place(self.local_share()).cpu()
        return [stack[layer] for layer in self.pieces]

    def add_(self, changes: Tensor) -> None:
        """Add this rank's part of a whole stack to its values."""
        values = [values_of(piece) for piece in self.pieces.values()]
        own_changes = changes.flatten()[self._positions].to(values[0].device)
        add_all(values, own_changes.split(self._sizes))

    def learning_rates(self, groups: Groups) -> list[float]:
        """Return each layer's rate in this step. A gate that got no gradient, such as a teacher's, has a rate of 0."""
        rates = [0.0] * self._shape[0]
        for layer, piece in self.pieces.items():
            if piece.parameter.grad is not None and id(piece.parameter) in groups:
                rates[layer] = float(groups[id(piece.parameter)].get("lr") or 0)
        return rates
