"""`duplicate_data`: ranks that read the same batches, or batches that come again within an epoch."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from composer_lossguard.checks.health.base import Monitor, MonitoredRun, TakenStep
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.reporting.stored_state import Stored
from composer_lossguard.utils.batches import row_count
from composer_lossguard.utils.text import listed, named_ranks

# The history keeps the first batches of the epoch, the latest ones, and a sample of those between.
_FIRST_KEPT = 64
_LATEST_KEPT = 128
_MAX_SAMPLED = 256
# The history is thinned once it has grown past this size.
_MAX_KEPT = _FIRST_KEPT + 2 * _LATEST_KEPT + _MAX_SAMPLED
# An incident takes `_MIN_REPEATS` repeated batches within `_REPEATS_WITHIN` steps. Fewer may be a coincidence.
_MIN_REPEATS = 8
_REPEATS_WITHIN = 32
# Ranks compare this many of their latest batches.
_BATCHES_COMPARED = 8
# A rank is compared only if this many of those are distinct, because constant data proves nothing.
_MIN_DISTINCT_BATCHES = 3


@dataclass
class Served(Stored):
    """Checksums of this epoch's batches: the first, the latest, and an ever thinner sample of those between."""

    epoch: int = -1
    batches: dict[int, int] = field(default_factory=dict)
    """For each checksum, the number of the batch that first had it."""
    stride: int = 1
    """The sample holds the checksums that are multiples of this."""
    repeats: list[list[int]] = field(default_factory=list)
    """The latest repeats, as pairs of a batch's number and that of the earlier batch which it equals."""

    def observe(self, epoch: int, batch_in_epoch: int, batch: int, checksum: int) -> list[list[int]]:
        """Record a batch. Return `repeats` if this batch is a repeat and they suffice for an incident, or else []."""
        if epoch != self.epoch or batch_in_epoch == 0:
            self.load_state_dict({"epoch": epoch})  # A new epoch resets every other field to its default.

        if checksum not in self.batches:
            self.batches[checksum] = batch
            if len(self.batches) > _MAX_KEPT:
                self._thin_history()
            return []

        # A thinner sample catches fewer repeats, so they may be further apart.
        too_old = batch - _REPEATS_WITHIN * self.stride
        repeats = [[repeat, original] for repeat, original in self.repeats if repeat > too_old]
        repeats.append([batch, self.batches[checksum]])
        self.repeats = repeats[-_MIN_REPEATS:]
        if len(self.repeats) < _MIN_REPEATS:
            return []
        return self.repeats

    def _thin_history(self) -> None:
        """Keep a sample of the batches between the first and the latest, doubling the stride until it fits."""
        checksums = list(self.batches)
        sampled = checksums[_FIRST_KEPT:-_LATEST_KEPT]
        while True:
            sampled = [checksum for checksum in sampled if checksum % self.stride == 0]
            if len(sampled) <= _MAX_SAMPLED:
                break
            self.stride *= 2
        kept = checksums[:_FIRST_KEPT] + sampled + checksums[-_LATEST_KEPT:]
        self.batches = {checksum: self.batches[checksum] for checksum in kept}


def _largest_group_with_same_data(checksums_by_rank: Sequence[Sequence[int]]) -> list[int]:
    """Return the largest group of ranks whose latest batches have the same checksums."""
    groups = defaultdict(list)
    for rank, checksums in enumerate(checksums_by_rank):
        if len(set(checksums)) >= _MIN_DISTINCT_BATCHES:
            groups[tuple(checksums)].append(rank)
    return max(groups.values(), key=len, default=[])


class DuplicateData(Monitor):
    """Compares the checksums of batches, which the step's all-reduce carries anyway."""

    cause = Cause.DUPLICATE_DATA
    section = "duplicate_data"
    Memory = Served

    def __init__(self, run: MonitoredRun, memory: Served) -> None:
        super().__init__(run, memory)
        self._latest_checksums: deque[int] = deque(maxlen=_BATCHES_COMPARED)
        self._ranks_per_sample: int | None = None

    def after_step(self, step: TakenStep) -> Iterator[Incident]:
        self._latest_checksums.append(step.own_checksum)
        if step.checksum:
            yield from self._check_for_repeats(step)
        if step.is_due and step.count > 1 and self.run.ranks.count > 1:
            yield from self._compare_ranks(step.batch)

    def _check_for_repeats(self, step: TakenStep) -> Iterator[Incident]:
        """Record the global batch, and yield an incident if many recent batches were served before in this epoch."""
        pairs = self.memory.observe(step.epoch, step.batch_in_epoch, step.number, step.checksum)
        if not pairs:
            return
        repeats, originals = zip(*pairs, strict=True)
        yield Incident(
            self.cause,
            f"batches {listed(repeats)} were served before in this epoch, as batches {listed(originals)}",
            details=[{"batch": repeat, "same_as": original} for repeat, original in pairs],
            advice="Check that each loader worker has its own part of the data, and that a resume restores the loader.",
        )

    def _compare_ranks(self, batch: Any) -> Iterator[Incident]:
        """Yield an incident if more ranks read the same batches than the run's parallelism explains."""
        gathered = self.run.ranks.gather((list(self._latest_checksums), self._configured_replication()))
        checksums_by_rank, replications = zip(*gathered, strict=True)
        ranks = _largest_group_with_same_data(checksums_by_rank)
        if len(ranks) <= max(replications) or len(ranks) <= self._count_ranks_per_sample(batch):
            return
        count = len(self._latest_checksums)
        yield Incident(
            self.cause,
            f"{named_ranks(ranks)} have read the same data in each of their last {count} batches",
            ranks,
            advice="Give each rank its own part of the data, with a distributed sampler.",
        )

    def _configured_replication(self) -> int:
        """Return how many ranks rightly read the same rows, under tensor or sequence parallelism."""
        feed = self.run.feed
        world_size = self.run.ranks.count
        dataset = getattr(feed.loader, "dataset", None)
        sampler = getattr(feed.loader, "sampler", None)

        by_dataset = getattr(dataset, "replication", None) or 1
        by_sampler = world_size // getattr(sampler, "num_replicas", world_size)
        return max(self.run.train_state.tensor_parallel_degree, by_dataset, by_sampler)

    def _count_ranks_per_sample(self, batch: Any) -> int:
        """Return how many ranks share a row, going by the part of it that each counts as a sample.

        That takes a call of the user's function, so it is the last explanation to try, and is tried once.
        """
        if self._ranks_per_sample is None:
            own_count = round(row_count(batch) / (self.run.feed.samples_in(batch) or 1))
            self._ranks_per_sample = max(self.run.ranks.gather(own_count))
        return self._ranks_per_sample
