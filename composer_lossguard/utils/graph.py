"""Walking and extending the autograd graph."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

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
