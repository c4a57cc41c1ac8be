"""torch's private names, outside FSDP."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import ScriptObject, Tensor, nn
from torch.amp.grad_scaler import GradScaler, OptState
from torch.distributed import ProcessGroup, get_world_size
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from composer_lossguard.utils.patching import Patches, absent
from composer_lossguard.utils.tensors import local_values, tensors_in

_WRAPPER_NAMES = {"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"}
_MODULE_MACHINERY = {name for name in vars(nn.Module()) if "hook" in name} | {"_compiled_call_impl"}
_COLLECTIVE_NAMESPACES = {"c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "symm_mem"}
_EQUAL_SIZES = ("allreduce", "allgather", "reduce_scatter", "alltoall_base", "broadcast")
_NOT_COLLECTIVE = {"wait_tensor", "send", "recv_", "recv_any_source_"}


def missing_names() -> list[str]:
    return absent(
        (torch, "_foreach_norm"),
        (torch, "_foreach_copy_"),
        (torch, "_foreach_mul_"),
        (torch._C, "_current_graph_task_id"),
        (torch.nn.utils, "get_total_norm"),
        (torch.overrides, "_get_current_function_mode"),
        (torch.distributed.Reducer, "_reset_state"),
    )


def clean_name(name: str) -> str:
    """A module or parameter name without the parts that wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """With no host sync."""
    if targets:
        torch._foreach_copy_(list(targets), list(sources), non_blocking=True)


def scale_all(tensors: list[Tensor], factor: Tensor) -> None:
    """Multiply tensors of one device and type in place, in a few fused kernels."""
    if tensors:
        torch._foreach_mul_(tensors, factor.to(tensors[0].device, tensors[0].dtype))


def is_compiled(model: nn.Module) -> bool:
    """Tell whether the model or one of its modules is compiled. A compiled function that it calls does not count."""
    for module in model.modules():
        # `torch.compiler.disable` leaves the same mark as `torch.compile`, and a second one.
        is_marked = hasattr(module.forward, "_torchdynamo_orig_callable")
        is_disabled = getattr(module.forward, "_torchdynamo_disable", False)
        if (is_marked and not is_disabled) or module._compiled_call_impl is not None:
            return True
    return False


def report_overflow(scaler: GradScaler, optimizer: Optimizer, device: torch.device) -> None:
    """Make this rank's scaler skip and back off, whether or not its own gradients overflowed."""
    record = scaler._per_optimizer_states[id(optimizer)]
    record["stage"] = OptState.UNSCALED
    record["found_inf_per_device"] = {device: torch.ones((), device=device)}


def forget_forward(model: nn.Module) -> None:
    """Stop DDP from waiting for a backward pass that was left out."""
    if isinstance(model, DistributedDataParallel):
        model.reducer._reset_state()
        model._has_rebuilt_buckets = False


def cancel_bucket_regrouping(model: nn.Module) -> None:
    """DDP regroups its buckets after its first backward pass, which changes the order of every later sum."""
    if isinstance(model, DistributedDataParallel) and not model._has_rebuilt_buckets:
        forget_forward(model)


def broadcasts_buffers_next(model: nn.Module) -> bool:
    """DDP copies rank 0's buffers at a forward pass only if the pass before it was synchronised."""
    return isinstance(model, DistributedDataParallel) and model.require_forward_param_sync


def set_broadcasts_buffers_next(model: nn.Module, value: bool) -> None:
    if isinstance(model, DistributedDataParallel):
        model.require_forward_param_sync = value


def norms(tensors: list[Tensor]) -> Tensor:
    """As norm clipping computes them, but in float32 for half precision, which would overflow or round."""
    widen = torch.float32 if tensors[0].dtype.itemsize < 4 else None
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=widen))


def saved_buffer_names(module: nn.Module) -> list[str]:
    """The module's own buffers that a checkpoint holds."""
    return [name for name in module._buffers if name not in module._non_persistent_buffers_set]


def saved_buffers(owners: Mapping[nn.Module, str]) -> dict[str, Tensor]:
    """By their full names, given each module's name."""
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for module, prefix in owners.items()
        for name in saved_buffer_names(module)
        if (buffer := module._buffers[name]) is not None and not is_lazy(buffer)
    }


def children_of(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Return the module's live table of children."""
    return module._modules


def parameters_of(module: nn.Module) -> Mapping[str, Tensor | None]:
    """Return the module's live table of its own parameters."""
    return module._parameters


def buffers_of(module: nn.Module) -> Mapping[str, Tensor | None]:
    """Return the module's live table of its own buffers."""
    return module._buffers


def is_module_machinery(attribute: str) -> bool:
    """Whether this is one of a module's tables of hooks, or its compiled code."""
    return attribute in _MODULE_MACHINERY


def input_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def is_in_backward() -> bool:
    """Where a forward pass can only be activation checkpointing's recomputation."""
    return torch._C._current_graph_task_id() != -1


def outside_dispatch_modes() -> AbstractContextManager[Any]:
    """For the guard's own work in a forward pass. Selective checkpointing would hand its results to the recompute."""
    return _disable_current_modes()


def unsynchronised_parameters(model: nn.Module) -> set[str]:
    """Those that the model tells DDP to leave to each rank."""
    return set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def flash_attention_inputs(operator: str, args: Sequence[Any]) -> tuple[Tensor, Tensor] | None:
    """Queries and keys as (row, position, head, width), if this is a forward operator of flash-attn 2.7 or later."""
    if operator.startswith("_flash_attn_forward"):
        return args[0], args[1]
    if operator.startswith("_flash_attn_varlen_forward"):  # all rows are joined, and args[5] is the longest
        return args[0][None, : args[5]], args[1][None, : args[6]]
    return None


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())


def are_surely_finite(tensors: Sequence[Tensor]) -> bool:
    """A few fused kernels clear a whole state. False may also mean that a norm overflowed."""
    groups = defaultdict(list)
    for values in map(local_values, tensors):
        if values.is_floating_point() or values.is_complex():
            groups[values.device, values.dtype].append(values)
    return all(
        dtype.itemsize > 1 and device.type != "meta" and norms(x).isfinite().all()
        for (device, dtype), x in groups.items()
    )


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
        self._before_collective = before_collective
        self._before_write = before_write

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Switch the hooks on, and run compiled functions eagerly meanwhile.

        Dynamo gives up for good on a function that it meets under a dispatch mode. It would also spend minutes on
        compiling for other shapes, or for a pass without gradients.
        """
        with torch.compiler.set_stance("force_eager"), self:
            yield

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


CallWatcher = Callable[[Any, tuple[Any, ...], dict[str, Any]], tuple[Any, ...]]
"""Gets a torch function with its arguments and keywords, and returns the arguments to call it with."""


class _CallWatch(TorchFunctionMode):
    """Shows each call of a torch function to the watchers, except in code that is being compiled."""

    def __init__(self) -> None:
        super().__init__()
        self.watchers: list[CallWatcher] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Dynamo traces this method. Watchers would change its graph, and their state would make it compile again.
        if not torch.compiler.is_compiling():
            for watcher in self.watchers:
                args = watcher(function, args, kwargs)
        return function(*args, **kwargs)


@contextmanager
def watching_calls(watcher: CallWatcher) -> Iterator[None]:
    """Show each call of a torch function to `watcher`.

    Dynamo compiles a function once for each stack of modes that it is called under, so all watchers share one mode.
    """
    with Patches() as patches:
        mode = torch.overrides._get_current_function_mode()
        if not isinstance(mode, _CallWatch):
            mode = patches.enter_context(_CallWatch())
        mode.watchers.append(watcher)
        patches.callback(mode.watchers.remove, watcher)
        yield
