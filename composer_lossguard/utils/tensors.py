"""Small tensor helpers that the checks and the recovery share."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

try:
    from torch.distributed.tensor import DTensor
except ImportError:  # before torch 2.5, where only `loss_sanitizer` runs
    from torch.distributed._tensor import DTensor


def tensors_in(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Every tensor in nested mappings, lists and tuples, with its dotted path."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(item, f"{path}.{key}" if path else str(key))


def local_part(tensor: Tensor) -> Tensor:
    """What this rank holds of a tensor, in the tensor's own layout and outside autograd."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_values(tensor: Tensor) -> Tensor:
    """The dense values that this rank holds, outside autograd. Dense tensors are not copied."""
    if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested:
        return tensor.detach()
    if is_lazy(tensor):
        return torch.empty(0)
    tensor = local_part(tensor)
    if tensor.is_sparse:
        tensor = tensor.coalesce()
    return tensor.values() if tensor.is_nested or tensor.layout != torch.strided else tensor


def is_plain(value: Any) -> TypeGuard[Tensor]:
    """A dense tensor of no subclass."""
    return type(value) is Tensor and value.layout == torch.strided and not value.is_nested


def numpy_if_on_cpu(tensor: Tensor) -> Any:
    """On a batch's few values numpy is several times quicker than torch, and reading its result is no sync."""
    return tensor.numpy() if tensor.is_cpu else tensor


def bounds(tensors: Sequence[Tensor]) -> list[tuple[float, float]]:
    """Least and greatest value of each tensor; both NaN if it holds one. One host sync per device and dtype."""
    groups = defaultdict(list)
    for index, tensor in enumerate(map(local_values, tensors)):
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor)
        if tensor.is_floating_point() and tensor.numel() and not tensor.is_meta:
            if tensor.element_size() == 1:  # float8 has no reductions
                tensor = tensor.float()
            groups[tensor.device, tensor.dtype].append((index, torch.stack(tensor.aminmax())))
    found = [(0.0, 0.0)] * len(tensors)
    for group in groups.values():
        for (index, _), (low, high) in zip(group, torch.stack([pair for _, pair in group]).tolist(), strict=True):
            found[index] = (low, high)
    return found


def nonfinite_kind(low: float, high: float) -> str | None:
    """`nan`, `inf` or `-inf` for a tensor with these bounds, or None if it is finite."""
    if low != low or high != high:
        return "nan"
    return "inf" if high == torch.inf else "-inf" if low == -torch.inf else None


def nonfinite(named: Sequence[tuple[str, Tensor]]) -> list[tuple[str, str]]:
    """Name and kind of each tensor that is not finite."""
    kinds = (nonfinite_kind(*pair) for pair in bounds([tensor for _, tensor in named]))
    return [(name, kind) for (name, _), kind in zip(named, kinds, strict=True) if kind]


def sample(values: Tensor, count: int) -> Tensor:
    """A float32 copy of at most `count` values, evenly spread and the same ones each time."""
    flat = values.reshape(-1) if values.is_contiguous() else values[(0,) * (values.ndim - 1)]
    # An odd stride does not fall into step with the width of a matrix.
    return flat[:: -(-len(flat) // count) | 1].real.to(torch.float32, copy=True)


def scale_gradients(parameters: Iterable[Tensor], factor: float) -> None:
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.mul_(factor)


def is_expanded(tensor: Tensor) -> bool:
    """Such a view cannot be written to."""
    return is_plain(tensor) and any(
        not step and size > 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True)
    )
