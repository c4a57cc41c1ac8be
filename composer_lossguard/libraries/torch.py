"""Uses the private names of torch, apart from those of DDP, FSDP and the dispatcher."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler, OptState
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from composer_lossguard.utils.patching import missing_attributes
from composer_lossguard.utils.tensors import local_values

_WRAPPER_NAMES = {"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"}
_MODULE_MACHINERY = {name for name in vars(nn.Module()) if "hook" in name} | {"_compiled_call_impl"}


def missing_names() -> list[str]:
    """Return the names that this module relies on and the installed torch lacks."""
    return missing_attributes(
        (torch, "_foreach_norm"),
        (torch, "_foreach_copy_"),
        (torch, "_foreach_add_"),
        (torch._C, "_current_graph_task_id"),
        (torch.nn.utils, "get_total_norm"),
    )


def clean_name(name: str) -> str:
    """Return a module's or a parameter's name without the parts that wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target, with no host sync."""
    if targets:
        torch._foreach_copy_(list(targets), list(sources), non_blocking=True)


def add_all(targets: Sequence[Tensor], changes: Sequence[Tensor]) -> None:
    """Add each change to its target in place, with a few kernels."""
    torch._foreach_add_(list(targets), list(changes))


def is_compiled(model: nn.Module) -> bool:
    """Return whether the model or one of its modules is compiled. A compiled function that it calls does not count."""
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


def norms(tensors: list[Tensor]) -> Tensor:
    """Return each tensor's L2 norm as clipping computes it, but in float32 for dtypes of fewer than 32 bits."""
    is_low_precision = tensors[0].dtype.itemsize < 4
    dtype = torch.float32 if is_low_precision else None
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=dtype))


def saved_buffer_names(module: nn.Module) -> list[str]:
    """Return the names of the module's own persistent buffers, which are those that a checkpoint holds."""
    return [name for name in module._buffers if name not in module._non_persistent_buffers_set]


def saved_buffers(owners: Mapping[nn.Module, str]) -> dict[str, Tensor]:
    """Return the persistent buffers of these modules by their full names. `owners` gives each module's name."""
    buffers = {}
    for module, prefix in owners.items():
        for name in saved_buffer_names(module):
            buffer = module._buffers[name]
            if buffer is not None and not is_lazy(buffer):
                full_name = f"{prefix}.{name}".lstrip(".")
                buffers[full_name] = buffer
    return buffers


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
    """Return whether this attribute of a module is one of its tables of hooks, or its compiled code."""
    return attribute in _MODULE_MACHINERY


def input_hooks(module: nn.Module) -> list[Any]:
    """Return the module's forward pre-hooks."""
    return list(module._forward_pre_hooks.values())


def is_in_backward() -> bool:
    """Return whether a backward pass is running, as it is when activation checkpointing repeats a forward pass."""
    return torch._C._current_graph_task_id() != -1


def has_batch_norm(model: nn.Module) -> bool:
    """Return whether the model has a batch norm layer of any kind."""
    return any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())


def are_surely_finite(tensors: Sequence[Tensor]) -> bool:
    """Return True if a few fused kernels show that every value is finite.

    False proves nothing: a norm may have overflowed, and float8 and meta tensors have no norm.
    """
    groups = defaultdict(list)
    for tensor in tensors:
        values = local_values(tensor)
        if values.is_floating_point() or values.is_complex():
            groups[values.device, values.dtype].append(values)

    for (device, dtype), group in groups.items():
        has_norm = dtype.itemsize > 1 and device.type != "meta"
        if not has_norm or not norms(group).isfinite().all():
            return False
    return True
