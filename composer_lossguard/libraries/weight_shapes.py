"""Finds FSDP1's flat parameters and the shapes that they hide, on every torch that `loss_sanitizer` runs on."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel


def handles(model: nn.Module) -> list[tuple[FullyShardedDataParallel, Any]]:
    """Return each FSDP1 wrapper that has a flat parameter, with the handle that manages it."""
    found = []
    for module in model.modules():
        if isinstance(module, FullyShardedDataParallel) and module._handle is not None:
            found.append((module, module._handle))
    return found


def whole_shapes(model: nn.Module) -> dict[tuple[nn.Module, str], Sequence[int]]:
    """Return the unsharded shape of each parameter that FSDP1 has flattened, by its module and attribute name."""
    shapes: dict[tuple[nn.Module, str], Sequence[int]] = {}
    for _, handle in handles(model):
        flat = handle.flat_param
        for info, shape, spec in zip(flat._param_infos, flat._shapes, flat._param_extensions, strict=True):
            shapes[info.module, info.param_name] = getattr(spec, "shape", shape)
        for shared in flat._shared_param_infos:
            shapes[shared.module, shared.param_name] = shapes[shared.prim_module, shared.prim_param_name]
    return shapes
