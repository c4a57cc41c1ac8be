"""What the incidents tell of the data: the batches that spiked, the shards they touch, and the samples that are bad."""

from collections import defaultdict
from dataclasses import dataclass

from composer_lossguard.cli.report.entries import NONFINITE, Entry, as_list, whole
from composer_lossguard.data.quarantine import QuarantineEntry
from composer_lossguard.reporting.console import EPISODE_GAP
from composer_lossguard.reporting.incidents import Detail, shard_names

Sample = tuple[int | None, str | None]
"""Its index in the dataset, and its fingerprint."""


@dataclass
class Stretch:
    """Batches in which the loss spiked, or which the guard found to be noise."""

    first: int
    last: int
    entries: list[Entry]

    @property
    def details(self) -> list[Detail]:
        return [detail for entry in self.entries for detail in entry.details]

    @property
    def is_noise(self) -> bool:
        """Whether the guard has recorded these batches as noise, and not only as spikes."""
        return any("last_batch" in detail for detail in self.details)

    @property
    def shards(self) -> list[str]:
        """Every shard that a row of these batches was traced to."""
        names = shard_names(self.details)
        for detail in self.details:
            names += map(str, as_list(detail.get("shards")))
        return sorted(set(names))

    @property
    def noise(self) -> list[QuarantineEntry]:
        """The samples that did no better than a uniform guess, under weights that did well on other data."""
        rows = [detail for detail in self.details if detail.get("is_at_chance")]
        for detail in self.details:
            rows += [row for row in as_list(detail.get("rows_at_chance")) if isinstance(row, dict)]
        names = dict.fromkeys(filter(None, map(_sample_of, rows)))
        return [QuarantineEntry(*name, "no better than a uniform guess") for name in names]


def _sample_of(row: Detail) -> Sample | None:
    sample = whole(row.get("sample")), str(row.get("fingerprint") or "") or None
    return None if sample == (None, None) else sample


def stretches(entries: list[Entry]) -> list[Stretch]:
    """Group the spikes into stretches, and leave out those that began with damaged weights."""
    parts = []
    for entry in entries:
        if entry.cause == "spike":
            first = entry.number("first_batch") or entry.batch
            parts.append(Stretch(first, entry.number("last_batch") or entry.batch, [entry]))
    found: list[Stretch] = []
    for part in sorted(parts, key=lambda part: part.first):
        if found and part.first - found[-1].last <= EPISODE_GAP:
            found[-1].last = max(found[-1].last, part.last)
            found[-1].entries += part.entries
        else:
            found.append(part)
    damaged_at = [entry.batch for entry in entries if "weights" in entry.values("blame")]
    return [x for x in found if x.is_noise or not any(0 <= batch - x.first <= EPISODE_GAP for batch in damaged_at)]


def bad_samples(entries: list[Entry]) -> dict[QuarantineEntry, list[int]]:
    """Return the samples that caused a fault, each with the batches that it was in."""
    nonfinite_at = {entry.batch for entry in entries if entry.cause in NONFINITE}
    batches: dict[Sample, list[int]] = defaultdict(list)
    remarks = {}
    for entry in entries:
        if entry.cause in ("spike", "transient"):
            continue
        # A replay names the first row that is not finite. Bad weights spoil the other rows too, and the next step.
        if entry.cause in NONFINITE and entry.batch + 1 in nonfinite_at:
            continue
        for detail in entry.details:
            key = _sample_of(detail)
            if key and len(as_list(detail.get("rows"))) <= 1 and entry.batch not in batches[key]:
                batches[key].append(entry.batch)
                remarks[key] = f"{entry.cause} at batch {entry.batch}"
    return {QuarantineEntry(*key, remarks[key]): met_at for key, met_at in batches.items()}


def to_quarantine(entries: list[Entry]) -> list[QuarantineEntry]:
    """Return the samples that have evidence of their own against them."""
    noise = [sample for stretch in stretches(entries) for sample in stretch.noise]
    return [*bad_samples(entries), *noise]
