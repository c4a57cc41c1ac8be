"""`replica_drift`: copies of a weight on different ranks that are not equal, bit for bit."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from composer_lossguard.checks.health.base import Monitor, MonitoredRun, TakenStep
from composer_lossguard.libraries import foundry, fsdp
from composer_lossguard.libraries.ddp import unsynchronised_parameters
from composer_lossguard.libraries.torch import clean_name
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.step.state_check import local_weights
from composer_lossguard.utils.text import listed, named_ranks

Place = tuple[int, ...]
"""Which shard of a weight a rank holds. Ranks with the same place hold replicas."""
Checksums = dict[tuple[str, Place], int]
"""The checksum of each weight that a rank holds, by its name and place."""

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class ReplicaDrift(Monitor):
    """Compares checksums. Copies across tensor-parallel ranks are left out, as nothing keeps those in step."""

    cause = Cause.REPLICA_DRIFT
    section = "replica_drift"

    def __init__(self, run: MonitoredRun, memory: Any) -> None:
        super().__init__(run, memory)
        # SAM moves each rank's weights by that rank's own gradient and back, which rounds differently on each.
        # It shows here as two optimizers: itself, and the one that it wraps.
        has_one_optimizer = len(run.train_state.optimizers) == 1
        # Under FSDP1 each replica sums the norm for clipping in its own group, and perhaps in its own order.
        clips_apart = run.train_state.clips_by_norm and fsdp.is_hybrid_fsdp1(run.train_state.model)
        self._has_replicas = run.ranks.count > 1 and has_one_optimizer and not clips_apart

    def after_step(self, step: TakenStep) -> Iterator[Incident]:
        if not (step.is_due and self._has_replicas):
            return
        ranks = self.run.ranks
        checksums = self._local_checksums()

        # Gather one digest for each place first. The checksums and their names travel only if those differ.
        digests_by_place = defaultdict(list)
        for rank_digests in ranks.gather(_digest_by_place(checksums)):
            for place, digest in rank_digests.items():
                digests_by_place[place].append(digest)

        # A fully sharded run has no replicas, and is not checked again.
        self._has_replicas = any(len(digests) > 1 for digests in digests_by_place.values())
        if any(len(set(digests)) > 1 for digests in digests_by_place.values()):
            gathered = ranks.gather((ranks.hostname, checksums))
            hostnames, checksums_by_rank = zip(*gathered, strict=True)
            drifted = _drifted_weights(checksums_by_rank)
            if drifted:
                yield self._incident(drifted, hostnames)

    def _local_checksums(self) -> Checksums:
        """Return the checksums of this rank's weights. Ranks that have the same key should have the same value."""
        train_state = self.run.train_state
        fsdp.drop_gathered_weights(train_state.model)
        shard_places = {clean_name(name): place for name, place in fsdp.shard_places(train_state.model).items()}
        tensor_parallel_rank = train_state.tensor_parallel_rank

        keys = []
        sums = []
        for name, values in _synchronised_weights(train_state.model):
            if not self.run.ignores(name):
                place = (tensor_parallel_rank, *shard_places.get(name, ()))
                keys.append((name, place))
                sums.append(_checksum(values))
        return dict(zip(keys, _read_scalars(sums), strict=True))

    def _incident(self, drifted: Mapping[str, list[int]], hostnames: Sequence[str]) -> Incident:
        """Return the incident for the drifted weights. It names the ranks that differ from a majority."""
        details = []
        all_outliers = set()
        for name, outliers in drifted.items():
            detail: dict[str, Any] = {"parameter": name}
            if outliers:
                detail["rank"] = outliers[0]
                detail["host"] = hostnames[outliers[0]]
            details.append(detail)
            all_outliers.update(outliers)

        ranks = sorted(all_outliers)
        quoted_names = list(map(repr, drifted))
        text = f"the ranks' copies of {listed(quoted_names)} are not equal"
        if ranks:
            text += f", and {named_ranks(ranks)} differs from the majority"
            advice = f"If no code of yours treats that rank apart, run hardware diagnostics on {hostnames[ranks[0]]}."
        else:
            advice = "Check that no module is added after the model is wrapped, and that ranks change weights alike."
        return Incident(self.cause, text, ranks, details, advice=advice)


def _synchronised_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield this rank's share of each weight, apart from those that each rank trains on its own."""
    unsynchronised = unsynchronised_parameters(model)
    has_expert_parallelism = getattr(foundry.megablocks_arguments(model), "moe_expert_model_parallelism", False)
    for name, values in local_weights(model):
        has_values = values.numel() > 0 and not values.is_meta
        is_local_expert = has_expert_parallelism and "experts" in name
        if has_values and name not in unsynchronised and not is_local_expert:
            yield name, values


def _checksum(values: Tensor) -> Tensor:
    """Return the sum of the values' bit patterns. It wraps around in their own width, so that nothing is copied."""
    integer_dtype = _INTEGER_OF_SIZE.get(values.element_size(), torch.int64)
    bits = values.reshape(-1).view(integer_dtype)
    return bits.sum(dtype=integer_dtype).long()


def _read_scalars(scalars: Sequence[Tensor]) -> list[int]:
    """Return the values of scalar tensors, with one sync."""
    if not scalars:
        return []
    device = scalars[0].device
    return torch.stack([scalar.to(device) for scalar in scalars]).tolist()


def _digest_by_place(checksums: Checksums) -> dict[Place, int]:
    """Return one number for all the checksums of each place."""
    by_place = defaultdict(list)
    for (_, place), checksum in checksums.items():
        by_place[place].append(checksum)
    return {place: hash(tuple(values)) for place, values in by_place.items()}


def _drifted_weights(checksums_by_rank: Sequence[Checksums]) -> dict[str, list[int]]:
    """Return the name of each weight whose replicas differ, with the ranks that differ from the majority."""
    replicas: dict[tuple[str, Place], dict[int, int]] = defaultdict(dict)
    for rank, checksums in enumerate(checksums_by_rank):
        for key, checksum in checksums.items():
            replicas[key][rank] = checksum

    drifted = {}
    for (name, _), checksum_by_rank in replicas.items():
        if len(set(checksum_by_rank.values())) > 1:
            drifted[name] = _outlier_ranks(checksum_by_rank)
    return drifted


def _outlier_ranks(checksum_by_rank: Mapping[int, int]) -> list[int]:
    """Return the ranks whose checksum is not the majority's, or none if there is no majority."""
    commonest, count = Counter(checksum_by_rank.values()).most_common(1)[0]
    is_majority = 2 * count > len(checksum_by_rank)
    if not is_majority:
        return []
    return [rank for rank, checksum in checksum_by_rank.items() if checksum != commonest]
