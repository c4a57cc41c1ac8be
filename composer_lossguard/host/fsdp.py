"""The private names of FSDP1 and FSDP2."""

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, _runtime_utils

from composer_lossguard.base.patching import absent


def missing_names() -> list[str]:
    return absent(
        (_runtime_utils, "_post_backward_final_callback"), (_runtime_utils, "_reshard"), (FSDPModule, "_get_fsdp_state")
    )


def _handles(model: nn.Module) -> list[tuple[FullyShardedDataParallel, Any]]:
    wrappers = (module for module in model.modules() if isinstance(module, FullyShardedDataParallel))
    return [(wrapper, wrapper._handle) for wrapper in wrappers if wrapper._handle is not None]


def mesh_shards(layout: Any) -> int:
    """Into how many distinct pieces a DTensor, or the spec of one, is cut."""
    return math.prod(layout.device_mesh.size(dim) for dim, how in enumerate(layout.placements) if how.is_shard())


def flat_shards(model: nn.Module) -> dict[int, int]:
    """The same for each parameter that FSDP1 manages, by the parameter's id."""
    shards = {}
    for _, handle in _handles(model):
        flat = handle.flat_param
        ranks = handle.world_size if handle.uses_sharded_strategy else 1
        # Tensor and expert parallelism cut a parameter before FSDP1 flattens it.
        counts = [ranks * (mesh_shards(spec) if hasattr(spec, "placements") else 1) for spec in flat._param_extensions]
        shards[id(flat)] = counts[0]
        shards.update(zip(map(id, flat._params or []), counts, strict=False))
    return shards


def named_pieces(name: str, parameter: Tensor, values: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Split the local values or gradient of a flat parameter by the parameters that were packed into it."""
    infos = getattr(parameter, "_shard_param_infos", None)
    if infos is None:
        yield name, values
        return
    prefix = name.removesuffix("_flat_param")
    for original, info in zip(parameter._fqns, infos, strict=True):  # type: ignore[attr-defined]
        if info.in_shard:
            yield prefix + original, values[info.offset_in_shard : info.offset_in_shard + info.numel_in_shard]


def weight_storage(model: nn.Module) -> list[Tensor]:
    """The tensors that own this rank's share of the weights."""
    managed = flat_shards(model)
    unmanaged = [parameter for parameter in model.parameters() if id(parameter) not in managed]
    return [*(handle.flat_param for _, handle in _handles(model)), *unmanaged]


def drop_gathered_weights(model: nn.Module) -> None:
    """Free the full weights that a forward pass with no backward leaves behind. They would go stale."""
    for wrapper, handle in _handles(model):
        if wrapper._is_root is not None and handle.uses_sharded_strategy and not handle.needs_unshard():
            _runtime_utils._reshard(wrapper, handle, True)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def forget_forward(model: nn.Module) -> None:
    """Do the tidying that the end of a backward pass would have done."""
    for module in model.modules():
        if isinstance(module, FullyShardedDataParallel) and module._is_root:
            _runtime_utils._post_backward_final_callback(module, module)
        elif isinstance(module, FSDPModule) and (state := module._get_fsdp_state())._is_root:
            state._root_post_backward_final_callback()
