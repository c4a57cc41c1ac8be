"""`replica_drift`: copies of a weight on different ranks that are not equal, bit for bit."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from composer_lossguard.core.state_check import local_weights
from composer_lossguard.health.base import Monitor, MonitoredRun, TakenStep
from composer_lossguard.libraries import foundry, fsdp
from composer_lossguard.libraries.torch import clean_name, unsynchronised_parameters
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.utils.text import listed, named_ranks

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


def odd_ranks(by_rank: Mapping[int, int]) -> list[int]:
    """Those whose copy is not the majority's, or none if there is no majority."""
    value, count = Counter(by_rank.values()).most_common(1)[0]
    return [rank for rank, own in by_rank.items() if own != value] if 2 * count > len(by_rank) else []


class ReplicaDrift(Monitor):
    """Compares checksums. Copies across tensor-parallel ranks are left out, as nothing keeps those in step."""

    cause = Cause.REPLICA_DRIFT
    section = "replica_drift"

    def __init__(self, run: MonitoredRun, memory: Any) -> None:
        super().__init__(run, memory)
        # SAM moves each rank's weights by that rank's own gradient and back, which rounds differently on each.
        self._has_replicas = run.ranks.count > 1 and len(run.train_state.optimizers) == 1

    def after_step(self, step: TakenStep) -> Iterator[Incident]:
        if not (step.is_due and self._has_replicas):
            return
        run, group = self.run, (self.run.train_state.tensor_parallel_rank,)
        sums = checksums(run.train_state.model).items()
        own = {(name, group + place): value for (name, place), value in sums if not run.ignores(name)}
        by_place = defaultdict(list)
        for (_, place), value in own.items():
            by_place[place].append(value)
        # One number for each piece. The names travel only when those differ.
        gathered = run.ranks.gather([(place, hash(tuple(values))) for place, values in by_place.items()])
        digests = [digest for of_rank in gathered for digest in of_rank]
        self._has_replicas = len(dict(digests)) < len(digests)
        if len(dict(digests)) < len(set(digests)):
            yield from self._describe(run.ranks.gather((run.ranks.hostname, own)))

    def _describe(self, gathered: Sequence[tuple[str, dict[tuple[str, Place], int]]]) -> Iterator[Incident]:
        copies: dict[tuple[str, Place], dict[int, int]] = defaultdict(dict)
        for rank, (_, values) in enumerate(gathered):
            for key, value in values.items():
                copies[key][rank] = value
        odd = {name: odd_ranks(by_rank) for (name, _), by_rank in copies.items() if len(set(by_rank.values())) > 1}
        details = [
            {"parameter": name, **({"rank": x[0], "host": gathered[x[0]][0]} if x else {})} for name, x in odd.items()
        ]
        ranks = sorted({rank for ranks in odd.values() for rank in ranks})
        text = f"the ranks' copies of {listed([*map(repr, odd)])} are not equal"
        advice = "Add every module before the model is wrapped, and change weights on all ranks alike."
        if ranks:
            text += f", and {named_ranks(ranks)} differs from the majority"
            advice = f"If no code of yours treats that rank apart, run hardware diagnostics on {gathered[ranks[0]][0]}."
        if odd:
            yield Incident(self.cause, text, ranks, details, advice=advice)
