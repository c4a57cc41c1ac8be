"""The samples that a run has found bad, and the shards that hold noise."""

from collections import Counter, defaultdict
from typing import Any

from composer_lossguard.cli.report.entries import Entry, whole
from composer_lossguard.cli.report.folder import RunFolder
from composer_lossguard.data.quarantine import QuarantineEntry, describe_dataset

_ENOUGH_ROWS, _ENOUGH_SHARE = 3, 0.1


def bad_samples(entries: list[Entry]) -> dict[QuarantineEntry, list[int]]:
    """Each with the batches that it was in. A row that merely had a high loss is none."""
    batches: dict[tuple[int | None, str | None], list[int]] = defaultdict(list)
    remarks = {}
    for entry in entries:
        for detail in entry.details if entry.cause not in ("spike", "transient") else ():
            key = whole(detail.get("sample")), str(detail.get("fingerprint") or "") or None
            if key != (None, None) and entry.batch not in batches[key]:
                batches[key].append(entry.batch)
                remarks[key] = f"{entry.cause} at batch {entry.batch}"
    return {QuarantineEntry(*key, remarks[key]): met_at for key, met_at in batches.items()}


def _noisy_rows(entries: list[Entry]) -> list[dict[str, Any]]:
    """Rows that spiked, in a stretch of data that taught nothing or with a loss no better than a uniform guess's."""
    spikes = [entry for entry in entries if entry.cause == "spike"]
    stretches = [range(x.number("first_batch") or 0, last + 1) for x in spikes if (last := x.number("last_batch"))]
    return [
        detail
        for entry in spikes
        for detail in entry.details
        if "sample" in detail or "fingerprint" in detail
        if detail.get("is_at_chance") or any(entry.batch in stretch for stretch in stretches)
    ]


def noisy_shards(run: RunFolder) -> dict[str, range]:
    """Each shard that a good share of such rows is from, and its samples. A dataset's only shard is never one."""
    rows: Counter[tuple[str, range]] = Counter()
    for row in _noisy_rows(run.entries):
        sample, within, size = (whole(row.get(key)) for key in ("sample", "sample_in_shard", "shard_samples"))
        if sample is not None and within is not None and size and describe_dataset(size) != run.about.get("dataset"):
            rows[str(row.get("shard_file")), range(sample - within, sample - within + size)] += 1
    total = rows.total()
    return dict(shard for shard, count in rows.items() if total >= _ENOUGH_ROWS and count >= _ENOUGH_SHARE * total)


def to_quarantine(run: RunFolder) -> list[QuarantineEntry]:
    rows = [QuarantineEntry(whole(x.get("sample")), x.get("fingerprint"), "noise") for x in _noisy_rows(run.entries)]
    shards = [
        QuarantineEntry(x, None, f"noise in {name}") for name, samples in noisy_shards(run).items() for x in samples
    ]
    return [*bad_samples(run.entries), *rows, *shards]
