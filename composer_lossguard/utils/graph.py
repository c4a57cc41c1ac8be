"""Walking and extending the autograd graph."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


def nodes(tensors: Iterable[Tensor], is_known: Callable[[Any], bool] = lambda node: False) -> Iterator[Any]:
    """Each autograd node behind the tensors, once, without passing through the known ones."""
    pending = [tensor.grad_fn for tensor in tensors]
    visited = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in visited and not is_known(node):
            visited.add(node)
            yield node
            pending.extend(parent for parent, _ in node.next_functions)


def leaves(tensors: Iterable[Tensor]) -> set[Tensor]:
    """The tensors in which a backward pass from these would leave a gradient."""
    tensors = list(tensors)
    own = {tensor for tensor in tensors if tensor.is_leaf and tensor.requires_grad}
    return own | {node.variable for node in nodes(tensors) if hasattr(node, "variable")}


Edge = tuple[Any, int]
"""A tensor's place in the graph: the node that made it, and which of that node's outputs it is."""


class Use(NamedTuple):
    """One path from a result back to a tensor."""

    edge: Edge
    is_subtracted: bool


def edges_of(tensors: Iterable[Tensor]) -> set[Edge]:
    return {(tensor.grad_fn, tensor.output_nr) for tensor in tensors if tensor.grad_fn is not None}


def find_uses(results: Iterable[Tensor], ends: Container[Edge]) -> list[Use]:
    """Follow each path back from the results to the first of `ends` on it. Past two paths, the count is not exact."""
    uses = []
    visits: Counter[Any] = Counter()
    pending = [Use((result.grad_fn, result.output_nr), is_subtracted=False) for result in results]
    while pending:
        use = pending.pop()
        node, _ = use.edge
        if use.edge in ends:
            uses.append(use)
        elif node is not None and visits[node] < 2:
            visits[node] += 1
            subtracts = node.name().startswith(("SubBackward", "RsubBackward", "NegBackward"))
            pending.extend(Use(edge, use.is_subtracted or subtracts) for edge in node.next_functions)
    return uses


class _Attach(torch.autograd.Function):
    """Leaves a value alone, and gives other tensors a gradient of zero."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, *anchors: Tensor) -> Tensor:
        ctx.anchors = [anchor.detach() for anchor in anchors]
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *gradient: Tensor) -> tuple[Tensor, ...]:
        return *gradient, *map(torch.zeros_like, ctx.anchors)


def attach(value: Tensor, anchors: Sequence[Tensor]) -> Tensor:
    """`value`, with a backward pass that also sends exact zeros to the anchors, whatever they hold."""
    return _Attach.apply(value, *anchors) if anchors else value
