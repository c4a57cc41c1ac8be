"""The private names of FSDP1 and FSDP2."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, _runtime_utils
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.nn.parameter import is_lazy

from composer_lossguard.utils.patching import absent
from composer_lossguard.utils.tensors import local_part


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
    yield from ((p, p, p.requires_grad) for p in model.parameters() if id(p) not in managed)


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


def forget_failed_pass(model: nn.Module) -> None:
    """After an error anywhere in a forward or backward pass. This makes no collective."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            state = module._get_fsdp_state()
            state._state_ctx.iter_forward_root = None
            if (group := state._fsdp_param_group) is not None:
                group._all_gather_result = group.comm_ctx.all_gather_state = None
                for parameter in group.fsdp_params:  # tidying would reduce these
                    parameter.unsharded_accumulated_grad = None
                    if hasattr(parameter, "_unsharded_param"):
                        parameter._unsharded_param.grad = None
    for _, handle in _handles(model):
        flat = handle.flat_param
        flat._post_backward_called = False  # its reduce-scatter may never have run
        if flat.grad is not None and flat.grad.shape != flat._sharded_size:
            flat.grad = None
    forget_forward(model)
    drop_gathered_weights(model)


def is_wrapper(module: nn.Module) -> bool:
    return isinstance(module, FullyShardedDataParallel)


def is_sharded(tensor: Tensor) -> bool:
    """Whether FSDP owns this parameter's storage, and moves it about."""
    return isinstance(tensor, DTensor) or getattr(tensor, "_fsdp_flattened", False) or hasattr(tensor, "_local_shard")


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
                on_mesh = _mesh_place(spec) if hasattr(spec, "placements") else ()
                places[f"{prefix}.{name}".lstrip(".")] = own + on_mesh
    return places


@dataclass(frozen=True)
class Piece:
    """Where this rank's share of one weight lies in the whole: a box, and a range of that box's flattened values."""

    name: str
    parameter: Tensor
    shape: tuple[int, ...]
    corner: tuple[int, ...]
    box: tuple[int, ...]
    local_range: range
    offset: int
    """Where those values begin in the parameter's local ones."""
    shards: int

    def add_(self, update: Tensor) -> None:
        """Add this rank's part of an update to the whole weight, in place."""
        box = tuple(slice(start, start + size) for start, size in zip(self.corner, self.box, strict=True))
        own_update = update[box].flatten()[self.local_range.start : self.local_range.stop]
        values = local_part(self.parameter).view(-1)[self.offset : self.offset + len(own_update)]
        values.add_(own_update.to(values.device))

    def local_positions(self, positions: Tensor) -> Tensor:
        """For those of the whole weight's flat positions that this rank holds."""
        in_box, flat = torch.ones_like(positions, dtype=torch.bool), torch.zeros_like(positions)
        for index, start, size in zip(torch.unravel_index(positions, self.shape), self.corner, self.box, strict=True):
            in_box &= (index >= start) & (index < start + size)
            flat = flat * size + index - start
        start, stop = self.local_range.start, self.local_range.stop
        return flat[in_box & (flat >= start) & (flat < stop)] - start + self.offset


def _box(shape: Sequence[int], layout: Any) -> tuple[tuple[int, ...], ...]:
    """The whole shape, and the corner and shape of this rank's part."""
    if not hasattr(layout, "placements"):
        return tuple(shape), (0,) * len(shape), tuple(shape)
    box, corner = compute_local_shape_and_global_offset(layout.shape, layout.device_mesh, layout.placements)
    return tuple(layout.shape), tuple(corner) or (0,) * len(box), tuple(box)


def pieces(model: nn.Module) -> Iterator[Piece]:
    """Of every weight. Every rank gets the same names, also of weights of which it holds nothing."""
    shards = flat_shards(model)
    for name, parameter in model.named_parameters():
        if id(parameter) not in shards and not is_lazy(parameter):
            shape, corner, box = _box(parameter.shape, parameter)
            count = mesh_shards(parameter) if isinstance(parameter, DTensor) else 1
            yield Piece(name, parameter, shape, corner, box, range(math.prod(box)), 0, count)
    for prefix, wrapper in model.named_modules():
        if isinstance(wrapper, FullyShardedDataParallel) and (handle := wrapper._handle) is not None:
            flat = handle.flat_param
            for index, info in enumerate(flat._shard_param_infos):
                shape, corner, box = _box(flat._shapes[index], flat._param_extensions[index])
                start, parameter = info.intra_param_start_idx or 0, flat._params[index] if flat._params else flat
                local_range = range(start, start + (info.numel_in_shard or 0))
                offset = 0 if flat._params else info.offset_in_shard
                name = f"{prefix}.{flat._fqns[index]}".lstrip(".")
                yield Piece(name, parameter, shape, corner, box, local_range, offset or 0, shards[id(parameter)])
