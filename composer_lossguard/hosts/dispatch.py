"""Sees torch's operators as they run, in the backward pass and inside DDP and FSDP too."""

from collections.abc import Callable
from typing import Any

from torch import ScriptObject, Tensor
from torch.distributed import ProcessGroup, get_world_size
from torch.utils._python_dispatch import TorchDispatchMode

from composer_lossguard.utils.tensors import tensors_in

_COLLECTIVE_NAMESPACES = {"c10d", "_c10d_functional", "_c10d_functional_autograd"}
_EQUAL_SIZES = ("allreduce", "allgather", "reduce_scatter", "alltoall_base", "broadcast")
_NOT_COLLECTIVE = {"wait_tensor", "send", "recv_", "recv_any_source_"}


def _describe(name: str, args: Any) -> str:
    """The name, and the sizes where every rank must have the same. gloo aborts, and NCCL hangs, if they do not."""
    objects = (x for x in args if isinstance(x, ScriptObject))
    group = next((ProcessGroup.unbox(x) for x in objects if "ProcessGroup" in str(x._type())), None)
    has_split_sizes = any(isinstance(x, list) and x and isinstance(x[0], int) for x in args)
    is_of_all_ranks = group is not None and group.size() == get_world_size()
    if has_split_sizes or not (is_of_all_ranks and name.strip("_").startswith(_EQUAL_SIZES)):
        return name
    return f"{name} {next((tensor.numel() for _, tensor in tensors_in(args)), 0)}"


class OperatorHooks(TorchDispatchMode):
    """Calls `before_collective` for each collective, and `before_write` with each tensor that is to be written to."""

    def __init__(self, before_collective: Callable[[str], None], before_write: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._before_collective, self._before_write = before_collective, before_write

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # DTensor and other wrappers come back here with their plain parts
        kwargs = kwargs or {}
        if func.namespace in _COLLECTIVE_NAMESPACES and func._opname not in _NOT_COLLECTIVE:
            self._before_collective(_describe(func._opname, args))
        if func._schema.is_mutable:
            for index, parameter in enumerate(func._schema.arguments):
                if parameter.alias_info is not None and parameter.alias_info.is_write:
                    for _, tensor in tensors_in(args[index] if index < len(args) else kwargs.get(parameter.name)):
                        self._before_write(tensor)
        return func(*args, **kwargs)
