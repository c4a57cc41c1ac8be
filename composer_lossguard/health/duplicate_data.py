"""`duplicate_data`: ranks that read the same batches, or batches that come again within an epoch."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from composer_lossguard.health.base import Monitor, MonitoredRun, TakenStep
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.reporting.stored_state import Stored
from composer_lossguard.utils.batches import row_count
from composer_lossguard.utils.text import listed, named_ranks

_FIRST_KEPT, _LATEST_KEPT, _SAMPLED = 64, 128, 256
# This many batches that were served before, within so many steps, are no coincidence.
_REPEATS, _WITHIN = 8, 32
_BATCHES_COMPARED = 8


@dataclass
class Served(Stored):
    """Checksums of this epoch's batches: the first, the latest, and an ever thinner sample of those between."""

    epoch: int = -1
    batches: dict[int, int] = field(default_factory=dict)
    stride: int = 1
    repeats: list[list[int]] = field(default_factory=list)

    def observe(self, epoch: int, batch_in_epoch: int, batch: int, checksum: int) -> list[list[int]]:
        """Pairs of a batch and the earlier one that it equals, once there are enough of them."""
        if epoch != self.epoch or batch_in_epoch == 0:
            self.load_state_dict({"epoch": epoch})
        if checksum in self.batches:
            recent = [pair for pair in self.repeats if pair[0] > batch - _WITHIN * self.stride]
            self.repeats = [*recent, [batch, self.batches[checksum]]][-_REPEATS:]
            return self.repeats if len(self.repeats) == _REPEATS else []
        self.batches[checksum] = batch
        if len(self.batches) > _FIRST_KEPT + 2 * _LATEST_KEPT + _SAMPLED:
            items = list(self.batches.items())
            between = items[_FIRST_KEPT:-_LATEST_KEPT]
            while len(between := [item for item in between if item[0] % self.stride == 0]) > _SAMPLED:
                self.stride *= 2
            self.batches = dict(items[:_FIRST_KEPT] + between + items[-_LATEST_KEPT:])
        return []


def sharing_ranks(checksums: Sequence[Sequence[int]], may_share: int) -> list[int]:
    """The largest group of ranks whose latest batches are all the same, if parallelism does not explain it."""
    groups = defaultdict(list)
    for rank, latest in enumerate(checksums):
        if len(set(latest)) >= 3:
            groups[tuple(latest)].append(rank)
    largest = max(groups.values(), key=len, default=[])
    return largest if len(largest) > may_share else []


class DuplicateData(Monitor):
    """Compares the checksums of batches, which the verdict carries anyway."""

    cause, Memory = Cause.DUPLICATE_DATA, Served
    section = "duplicate_data"

    def __init__(self, run: MonitoredRun, memory: Served) -> None:
        super().__init__(run, memory)
        self._latest: deque[int] = deque(maxlen=_BATCHES_COMPARED)

    def after_step(self, step: TakenStep) -> Iterator[Incident]:
        self._latest.append(step.own_checksum)
        position = step.epoch, step.batch_in_epoch, step.number
        if step.checksum and (pairs := self.memory.observe(*position, step.checksum)):
            again, first = (listed(batches) for batches in zip(*pairs, strict=True))
            yield Incident(
                self.cause,
                f"batches {again} were served before in this epoch, as batches {first}",
                details=[{"batch": new, "same_as": old} for new, old in pairs],
                advice="Give each loader worker its own part of the data, and check that a resume restores the loader.",
            )
        if step.is_due and step.count > 1 and self.run.ranks.count > 1:
            gathered = self.run.ranks.gather((list(self._latest), self._may_share(step.batch)))
            if ranks := sharing_ranks([latest for latest, _ in gathered], max(allowed for _, allowed in gathered)):
                text = f"{named_ranks(ranks)} have read the same data in each of their last {len(self._latest)} batches"
                advice = "Give each rank its own part of the data, with a distributed sampler."
                yield Incident(self.cause, text, ranks, advice=advice)

    def _may_share(self, batch: Any) -> int:
        """How many ranks rightly read the same rows, under tensor or sequence parallelism."""
        feed, count = self.run.feed, self.run.ranks.count
        sampler, dataset = (getattr(feed.loader, name, None) for name in ("sampler", "dataset"))
        return max(
            self.run.train_state.tensor_parallel_degree,
            getattr(dataset, "replication", None) or 1,
            count // getattr(sampler, "num_replicas", count),
            round(row_count(batch) / (feed.samples_in(batch) or 1)),
        )
