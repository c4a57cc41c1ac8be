"""Uses the private names of FSDP1 and FSDP2, to find each rank's shards and to reset FSDP after an unfinished pass."""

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

from composer_lossguard.libraries.weight_shapes import handles
from composer_lossguard.utils.patching import missing_attributes


def missing_names() -> list[str]:
    """Return the names that this module relies on and the installed torch lacks."""
    return missing_attributes(
        (_runtime_utils, "_post_backward_final_callback"),
        (_runtime_utils, "_reshard"),
        (FSDPModule, "_get_fsdp_state"),
    )


def is_wrapper(module: nn.Module) -> bool:
    """Return whether the module is FSDP1's wrapper."""
    return isinstance(module, FullyShardedDataParallel)


def is_sharded(tensor: Tensor) -> bool:
    """Return whether FSDP owns this parameter's storage, and may free or replace it."""
    return isinstance(tensor, DTensor) or getattr(tensor, "_fsdp_flattened", False) or hasattr(tensor, "_local_shard")


def _named_handles(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield the name and the handle of each FSDP1 wrapper that has a flat parameter."""
    for name, module in model.named_modules():
        if isinstance(module, FullyShardedDataParallel) and module._handle is not None:
            yield name, module._handle


def is_hybrid_fsdp1(model: nn.Module) -> bool:
    """Return whether FSDP1 shards the model within groups of ranks, each of which holds a replica."""
    return any("HYBRID" in wrapper.sharding_strategy.name for wrapper, _ in handles(model))


def _is_on_mesh(layout: Any) -> bool:
    """Return whether this is a DTensor or the spec of one. FSDP1 keeps the spec of a DTensor that it flattens."""
    return hasattr(layout, "placements")


def _slice_of(shard_info: Any) -> slice:
    """Return where one original parameter lies in this rank's shard of a flat parameter."""
    return slice(shard_info.offset_in_shard, shard_info.offset_in_shard + shard_info.numel_in_shard)


def _optimized_parameter(flat: Any, index: int) -> Tensor:
    """Return the parameter that the optimizer updates: the original under `use_orig_params`, or else the flat one."""
    if flat._params:
        return flat._params[index]
    return flat


def spec_and_shard(tensor: DTensor) -> tuple[Any, Tensor]:
    """Return a DTensor's spec and this rank's values. Its public methods are too slow for every gradient of a step."""
    return tensor._spec, tensor._local_tensor


def mesh_shards(layout: Any) -> int:
    """Return into how many distinct shards a DTensor, or the spec of one, is split."""
    count = 1
    for mesh_dim, placement in enumerate(layout.placements):
        if placement.is_shard():
            count *= layout.device_mesh.size(mesh_dim)
    return count


def flat_shards(model: nn.Module) -> dict[int, int]:
    """Return into how many distinct shards each parameter that FSDP1 manages is split, by the parameter's id."""
    shards = {}
    for _, handle in handles(model):
        flat = handle.flat_param
        fsdp_shards = handle.world_size if handle.uses_sharded_strategy else 1
        counts = []
        for spec in flat._param_extensions:
            if _is_on_mesh(spec):  # Tensor and expert parallelism split a parameter before FSDP1 flattens it.
                counts.append(fsdp_shards * mesh_shards(spec))
            else:
                counts.append(fsdp_shards)
        shards[id(flat)] = counts[0]
        if flat._params:
            shards.update(zip(map(id, flat._params), counts, strict=False))
    return shards


def named_pieces(name: str, parameter: Tensor, values: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Split the local values or gradient of a flat parameter by the parameters that were packed into it."""
    shard_infos = getattr(parameter, "_shard_param_infos", None)
    if shard_infos is None:
        yield name, values
        return
    prefix = name.removesuffix("_flat_param")
    for original_name, info in zip(parameter._fqns, shard_infos, strict=True):  # type: ignore[attr-defined]
        if info.in_shard:
            yield prefix + original_name, values[_slice_of(info)]


def weight_storage(model: nn.Module) -> Iterator[tuple[Hashable, Tensor, bool]]:
    """Yield each tensor that stores this rank's share of the weights, as (key, tensor, whether it is trained).

    The keys stay the same from step to step.
    """
    flattened = flat_shards(model)
    for _, handle in handles(model):
        flat = handle.flat_param
        for index, info in enumerate(flat._shard_param_infos):
            if info.in_shard:
                key = (id(flat), index)
                values = flat.detach()[_slice_of(info)]
                yield key, values, _optimized_parameter(flat, index).requires_grad
    for parameter in model.parameters():
        if id(parameter) not in flattened:
            yield parameter, parameter, parameter.requires_grad


def shard_places(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """Return the coordinates of this rank's shard of each sharded weight. Ranks with the same ones hold replicas."""
    places = {}
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor):
            places[name] = _mesh_coordinates(parameter)

    for prefix, handle in _named_handles(model):
        flat = handle.flat_param
        for name, spec in zip(flat._fqns, flat._param_extensions, strict=True):
            place: tuple[int, ...] = ()
            if handle.uses_sharded_strategy:
                place += (handle.rank,)
            if _is_on_mesh(spec):
                place += _mesh_coordinates(spec)
            places[f"{prefix}.{name}".lstrip(".")] = place
    return places


def _mesh_coordinates(layout: Any) -> tuple[int, ...]:
    """Return this rank's coordinates along the mesh dimensions over which a DTensor is not replicated."""
    all_coordinates = layout.device_mesh.get_coordinate()
    coordinates = []
    for mesh_dim, placement in enumerate(layout.placements):
        if not placement.is_replicate():
            coordinates.append(all_coordinates[mesh_dim])
    return tuple(coordinates)


@dataclass(frozen=True)
class Piece:
    """Says where this rank's share of one weight lies in the whole weight.

    A DTensor's shard is a box within the whole. FSDP1 flattens that box, and gives each rank a range of its values.
    """

    name: str
    parameter: Tensor
    """The parameter that stores this rank's values. It may be a flat one, which stores other weights' too."""
    shape: tuple[int, ...]
    """The shape of the whole weight."""
    corner: tuple[int, ...]
    """The index in the whole weight at which the box begins."""
    box: tuple[int, ...]
    """The shape of the box."""
    local_range: range
    """Which of the box's flattened values this rank holds."""
    offset: int
    """Where those values begin among the local values of `parameter`."""
    shards: int
    """Into how many distinct shards the weight is split."""

    @classmethod
    def of_buffer(cls, name: str, buffer: Tensor) -> "Piece":
        """Return the piece of a tensor that every rank holds whole."""
        shape = tuple(buffer.shape)
        return cls(name, buffer, shape, (0,) * len(shape), shape, range(buffer.numel()), offset=0, shards=1)

    def part_of(self, whole: Tensor) -> Tensor:
        """Return the part of a tensor with the whole weight's shape that matches this rank's values, flattened."""
        box = tuple(slice(start, start + size) for start, size in zip(self.corner, self.box, strict=True))
        return whole[box].flatten()[self.local_range.start : self.local_range.stop]

    def local_positions(self, positions: Tensor) -> Tensor:
        """Convert flat positions in the whole weight to positions in `parameter`, and drop those of other ranks."""
        is_in_box = torch.ones_like(positions, dtype=torch.bool)
        box_positions = torch.zeros_like(positions)
        indices = torch.unravel_index(positions, self.shape)
        for index, start, size in zip(indices, self.corner, self.box, strict=True):
            is_in_box &= (index >= start) & (index < start + size)
            box_positions = box_positions * size + index - start

        is_in_range = (box_positions >= self.local_range.start) & (box_positions < self.local_range.stop)
        return box_positions[is_in_box & is_in_range] - self.local_range.start + self.offset


def pieces(model: nn.Module) -> Iterator[Piece]:
    """Yield this rank's piece of every weight. Every rank gets the same names, even where its piece is empty."""
    flattened = flat_shards(model)
    for name, parameter in model.named_parameters():
        if id(parameter) in flattened or is_lazy(parameter):
            continue
        shape, corner, box = _local_box(parameter.shape, parameter)
        shards = mesh_shards(parameter) if isinstance(parameter, DTensor) else 1
        yield Piece(name, parameter, shape, corner, box, local_range=range(math.prod(box)), offset=0, shards=shards)

    for prefix, handle in _named_handles(model):
        yield from _flat_pieces(prefix, handle.flat_param, flattened)


def _flat_pieces(prefix: str, flat: Any, shards: dict[int, int]) -> Iterator[Piece]:
    """Yield this rank's piece of each weight that is packed into a flat parameter."""
    for index, info in enumerate(flat._shard_param_infos):
        name = f"{prefix}.{flat._fqns[index]}".lstrip(".")
        parameter = _optimized_parameter(flat, index)
        shape, corner, box = _local_box(flat._shapes[index], flat._param_extensions[index])
        local_range = range(0)
        offset = 0
        if info.in_shard:
            local_range = range(info.intra_param_start_idx, info.intra_param_start_idx + info.numel_in_shard)
            if parameter is flat:
                offset = info.offset_in_shard
        yield Piece(name, parameter, shape, corner, box, local_range, offset, shards[id(parameter)])


def _local_box(shape: Sequence[int], layout: Any) -> tuple[tuple[int, ...], ...]:
    """Return the shape of a whole weight, and the corner and the shape of this rank's box in it."""
    if not _is_on_mesh(layout):
        return tuple(shape), (0,) * len(shape), tuple(shape)
    box, corner = compute_local_shape_and_global_offset(layout.shape, layout.device_mesh, layout.placements)
    if not corner:  # This rank is outside the mesh.
        corner = (0,) * len(box)
    return tuple(layout.shape), tuple(corner), tuple(box)


def drop_gathered_weights(model: nn.Module) -> None:
    """Free the full weights that a forward pass with no backward leaves behind. They would go stale."""
    for wrapper, handle in handles(model):
        is_initialized = wrapper._is_root is not None
        if is_initialized and handle.uses_sharded_strategy and not handle.needs_unshard():
            _runtime_utils._reshard(wrapper, handle, True)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def forget_forward(model: nn.Module) -> None:
    """Reset FSDP after a forward pass with no backward, by running the callback that ends a backward pass."""
    for module in model.modules():
        if isinstance(module, FullyShardedDataParallel) and module._is_root:
            _runtime_utils._post_backward_final_callback(module, module)
        elif isinstance(module, FSDPModule):
            state = module._get_fsdp_state()
            if state._is_root:
                state._root_post_backward_final_callback()


def forget_failed_pass(model: nn.Module) -> None:
    """Reset FSDP after an error anywhere in a forward or backward pass. This makes no collective."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            _drop_pending_fsdp2_work(module._get_fsdp_state())
    for _, handle in handles(model):
        _drop_pending_fsdp1_work(handle.flat_param)
    forget_forward(model)
    drop_gathered_weights(model)


def _drop_pending_fsdp2_work(state: Any) -> None:
    """Drop a module's unfinished all-gather, and the unsharded gradients that `forget_forward` would reduce."""
    state._state_ctx.iter_forward_root = None
    group = state._fsdp_param_group
    if group is None:
        return
    group._all_gather_result = None
    group.comm_ctx.all_gather_state = None
    for parameter in group.fsdp_params:
        parameter.unsharded_accumulated_grad = None
        if hasattr(parameter, "_unsharded_param"):
            parameter._unsharded_param.grad = None


def _drop_pending_fsdp1_work(flat: Any) -> None:
    """Drop a flat parameter's unsharded gradient, whose reduce-scatter may never have run."""
    flat._post_backward_called = False
    if flat.grad is not None and flat.grad.shape != flat._sharded_size:
        flat.grad = None
