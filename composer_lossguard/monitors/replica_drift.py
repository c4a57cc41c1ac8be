"""Checksums by which ranks can compare their copies of a weight, bit for bit."""

import torch
from torch import Tensor, nn

from composer_lossguard.hosts import foundry, fsdp
from composer_lossguard.hosts.torch import clean_name, unsynchronised_parameters
from composer_lossguard.step.state_check import local_weights

Place = tuple[int, ...]
_AS_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def _checksum(values: Tensor) -> Tensor:
    """The sum of the bit patterns, which wraps round in their own type, so that nothing is copied."""
    bits = values.reshape(-1).view(_AS_INTEGERS.get(values.element_size(), torch.int64))
    return bits.sum(dtype=bits.dtype).long()


def checksums(model: nn.Module) -> dict[tuple[str, Place], int]:
    """By name and piece. Ranks that have the same key should have the same value."""
    fsdp.drop_gathered_weights(model)
    places = {clean_name(name): place for name, place in fsdp.shard_places(model).items()}
    own = unsynchronised_parameters(model)
    has_own_experts = getattr(foundry.megablocks_arguments(model), "moe_expert_model_parallelism", False)
    shared = [
        (name, values)
        for name, values in local_weights(model)
        if values.numel() and not values.is_meta and name not in own and not (has_own_experts and "experts" in name)
    ]
    sums = [_checksum(values) for _, values in shared]
    read = torch.stack([x.to(sums[0].device) for x in sums]).tolist() if sums else []
    return {(name, places.get(name, ())): value for (name, _), value in zip(shared, read, strict=True)}
