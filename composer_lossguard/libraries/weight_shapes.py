"""Reads the shapes that FSDP1 hides. It uses private names, and runs on every torch that `loss_sanitizer` does."""

from collections.abc import Sequence

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel


def whole_shapes(model: nn.Module) -> dict[tuple[nn.Module, str], Sequence[int]]:
    """Return the unsharded shape of each parameter that FSDP1 has flattened, by its module and attribute name."""
    shapes: dict[tuple[nn.Module, str], Sequence[int]] = {}
    for wrapper in FullyShardedDataParallel.fsdp_modules(model):
        if wrapper._handle is None:
            continue
        flat = wrapper._handle.flat_param
        for info, shape, spec in zip(flat._param_infos, flat._shapes, flat._param_extensions, strict=True):
            shapes[info.module, info.param_name] = getattr(spec, "shape", shape)
        for shared in flat._shared_param_infos:
            shapes[shared.module, shared.param_name] = shapes[shared.prim_module, shared.prim_param_name]
    return shapes
