"""Uses the private names of torch's dispatcher, to watch the operators of a pass or to hide them."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import ScriptObject, Tensor
from torch.distributed import ProcessGroup, get_world_size
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from composer_lossguard.utils.tensors import tensors_in

_COLLECTIVE_NAMESPACES = {"c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "symm_mem"}
# The collectives to which every rank must pass a tensor of the same size.
_EQUAL_SIZE_COLLECTIVES = ("allreduce", "allgather", "reduce_scatter", "alltoall_base", "broadcast")
_NOT_COLLECTIVE = {"wait_tensor", "send", "recv_", "recv_any_source_"}


def outside_dispatch_modes() -> AbstractContextManager[Any]:
    """Return a context that hides the guard's own operators in a forward pass from dispatch modes.

    Selective checkpointing would otherwise save their results, and hand them to the recomputation.
    """
    if not torch._C._len_torch_dispatch_stack():
        return nullcontext()
    return _disable_current_modes()


def has_finite_sum(tensor: Tensor) -> bool:
    """Return whether the sum of a plain tensor is finite, as its values then are. No dispatch mode sees the sum."""
    with torch._C._DisableTorchDispatch():
        return math.isfinite(tensor.detach().sum().item())


def flash_attention_inputs(operator: str, args: Sequence[Any]) -> tuple[Tensor, Tensor, float] | None:
    """Return the queries, the keys and the scale of their logits, if this is flash-attn's forward operator.

    The queries and keys are shaped as (row, position, head, width). flash-attn has such operators from version 2.7 on.
    """
    if operator.startswith("_flash_attn_forward") and len(args) >= 5:
        queries, keys, _, _, scale = args[:5]
        return queries, keys, scale
    if operator.startswith("_flash_attn_varlen_forward") and len(args) >= 9:
        # All rows are concatenated here. Take as many positions as the longest has.
        queries, keys, _, _, _, longest_query, longest_key, _, scale = args[:9]
        return queries[None, :longest_query], keys[None, :longest_key], scale
    return None


def _describe_collective(name: str, args: Sequence[Any]) -> str:
    """Return a collective's name, followed by its size if every rank must pass the same.

    gloo aborts, and NCCL hangs, if such sizes differ.
    """
    group = _process_group_in(args)
    spans_all_ranks = group is not None and group.size() == get_world_size()
    has_split_sizes = any(_is_list_of_sizes(argument) for argument in args)
    needs_equal_sizes = name.strip("_").startswith(_EQUAL_SIZE_COLLECTIVES) and not has_split_sizes
    if not (spans_all_ranks and needs_equal_sizes):
        return name
    sizes = (tensor.numel() for _, tensor in tensors_in(args))
    first_size = next(sizes, 0)
    return f"{name} {first_size}"


def _process_group_in(args: Sequence[Any]) -> ProcessGroup | None:
    """Return the process group among an operator's arguments, if there is one."""
    for argument in args:
        if isinstance(argument, ScriptObject) and "ProcessGroup" in str(argument._type()):
            return ProcessGroup.unbox(argument)
    return None


def _is_list_of_sizes(argument: Any) -> bool:
    return isinstance(argument, list) and len(argument) > 0 and isinstance(argument[0], int)


@cache
def _is_collective(operator: Any) -> bool:
    return operator.namespace in _COLLECTIVE_NAMESPACES and operator._opname not in _NOT_COLLECTIVE


@cache
def _written_arguments(operator: Any) -> list[tuple[int, str]]:
    """Return the position and the name of each argument that an operator writes to, according to its schema."""
    written = []
    for index, parameter in enumerate(operator._schema.arguments):
        if parameter.alias_info is not None and parameter.alias_info.is_write:
            written.append((index, parameter.name))
    return written


class OperatorHooks(TorchDispatchMode):
    """Calls `before_collective` for each collective, and `before_write` with each tensor that is to be written to."""

    def __init__(self, before_collective: Callable[[str], None], before_write: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._before_collective = before_collective
        self._before_write = before_write

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Switch the hooks on, and run compiled functions eagerly meanwhile.

        Dynamo gives up for good on a function that it meets under a dispatch mode. It would also spend minutes on
        compiling for other shapes, or for a pass without gradients.
        """
        _let_higher_order_operators_pass()
        with torch.compiler.set_stance("force_eager"), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # DTensor and other wrappers then dispatch again, with their plain tensors.
        kwargs = kwargs or {}
        if _is_collective(func):
            self._before_collective(_describe_collective(func._opname, args))
        for index, name in _written_arguments(func):
            argument = args[index] if index < len(args) else kwargs.get(name)
            for _, tensor in tensors_in(argument):
                self._before_write(tensor)
        return func(*args, **kwargs)


def _let_higher_order_operators_pass() -> None:
    """Have flex attention and its kin run as usual under `OperatorHooks`. They refuse a mode that has no rule."""
    for operator in torch._ops._higher_order_ops.values():
        if OperatorHooks not in operator.python_key_table:
            operator.py_impl(OperatorHooks)(partial(_run_without_mode, operator))


def _run_without_mode(operator: Any, mode: TorchDispatchMode, /, *args: Any, **kwargs: Any) -> Any:
    return operator(*args, **kwargs)
