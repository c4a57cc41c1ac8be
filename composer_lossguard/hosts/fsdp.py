"""The private names of FSDP1 and FSDP2."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, _runtime_utils
from torch.distributed.tensor import DTensor

from composer_lossguard.utils.patching import absent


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


def weight_storage(model: nn.Module) -> Iterator[tuple[Hashable, Tensor, bool]]:
    """The tensors that own this rank's share of the weights, each with a lasting key and whether it is trained."""
    managed = flat_shards(model)
    for _, handle in _handles(model):
        flat = handle.flat_param
        for index, info in enumerate(flat._shard_param_infos):
            if info.in_shard:
                values = flat.detach()[info.offset_in_shard : info.offset_in_shard + info.numel_in_shard]
                yield (id(flat), index), values, (flat._params[index] if flat._params else flat).requires_grad
    yield from ((id(p), p, p.requires_grad) for p in model.parameters() if id(p) not in managed)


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


def whole_shapes(model: nn.Module) -> dict[tuple[nn.Module, str], Sequence[int]]:
    """By owner and attribute, the shape of each parameter that FSDP1 has flattened."""
    shapes: dict[tuple[nn.Module, str], Sequence[int]] = {}
    for _, handle in _handles(model):
        flat = handle.flat_param
        for info, shape, spec in zip(flat._param_infos, flat._shapes, flat._param_extensions, strict=True):
            shapes[info.module, info.param_name] = getattr(spec, "shape", shape)
        for shared in flat._shared_param_infos:
            shapes[shared.module, shared.param_name] = shapes[shared.prim_module, shared.prim_param_name]
    return shapes


def _mesh_place(layout: Any) -> tuple[int, ...]:
    coordinate = layout.device_mesh.get_coordinate()
    return tuple(coordinate[dim] for dim, how in enumerate(layout.placements) if not how.is_replicate())


def shard_places(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """Which piece of each sharded weight this rank holds. Ranks with the same place hold copies of one another's."""
    places = {name: _mesh_place(p) for name, p in model.named_parameters() if isinstance(p, DTensor)}
    for prefix, wrapper in model.named_modules():
        if isinstance(wrapper, FullyShardedDataParallel) and (handle := wrapper._handle) is not None:
            own = (handle.rank,) if handle.uses_sharded_strategy else ()
            for name, spec in zip(handle.flat_param._fqns, handle.flat_param._param_extensions, strict=True):
                places[f"{prefix}.{name}".lstrip(".")] = own + (
                    _mesh_place(spec) if hasattr(spec, "placements") else ()
                )
    return places
