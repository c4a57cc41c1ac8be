"""Patterns in the incidents of a run, such as bad samples and noisy shards, and the advice that follows."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from composer_lossguard.cli.report.entries import BURST_GAP, KNOWN_CAUSES, Entry, grouped, whole
from composer_lossguard.cli.report.folder import RunFolder
from composer_lossguard.data.quarantine import QuarantineEntry, describe_dataset
from composer_lossguard.reporting.advice import advise
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.utils.text import listed

_ENOUGH_ROWS, _ENOUGH_SHARE = 3, 0.1
_NONFINITE = [cause.value for cause in Cause if cause.traits.is_nonfinite]
# It takes this many incidents, and this share of them, to call something a pattern.
_ENOUGH, _NEARLY_ALL = 3, 0.9


def bad_samples(entries: list[Entry]) -> dict[QuarantineEntry, list[int]]:
    """Each with the batches that it was in. A row that merely had a high loss is none."""
    batches: dict[tuple[int | None, str | None], list[int]] = defaultdict(list)
    remarks = {}
    for entry in entries:
        if entry.cause in ("spike", "transient"):
            continue
        for detail in entry.details:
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


def advice_for(run: RunFolder, likeliest: str | None) -> list[str]:
    """What follows from the likeliest cause, then from patterns, then from the other causes."""
    causes = dict.fromkeys([likeliest, *(cause for cause, _ in run.counts["cause"].most_common())])
    by_cause = [f"{x}: {' '.join(_on_cause(KNOWN_CAUSES[x], run))}" for x in causes if x in KNOWN_CAUSES]
    return [*by_cause[:1], *_on_nonfinite_steps(run), *_on_bad_ids(run.entries), *by_cause[1:]]


def _dominant(subjects: Iterable[Sequence[object]]) -> tuple[object, str] | None:
    """The one subject that nearly all incidents name alone, and how many of them do."""
    located = [subject for subject in subjects if subject]
    for subject, count in Counter(subject[0] for subject in located if len(subject) == 1).most_common(1):
        if count >= _ENOUGH and count >= _NEARLY_ALL * len(located):
            return subject, f"{count} of {len(located)}"
    return None


def _on_cause(cause: Cause, run: RunFolder) -> list[str]:
    own = [entry for entry in reversed(run.entries) if entry.cause == cause]
    if cause is Cause.SPIKE and (shards := noisy_shards(run)):
        return [
            f"{listed([*shards])} holds noise. Rebuild it, or quarantine it with `lossguard report RUN --quarantine "
            "bad.txt` and rows.quarantine: bad.txt."
        ]
    shards_of_rows = ([x["shard_file"]] for entry in own for x in entry.details if isinstance(x.get("shard_file"), str))
    if cause is Cause.SPIKE and (shard := _dominant(shards_of_rows)):
        return [f"{shard[1]} rows with the highest loss are from {shard[0]}. Check that this shard is sound."]
    if (cause.traits.is_health or cause is Cause.ROUTER_COLLAPSE) and any(entry.advice for entry in own):
        return list(dict.fromkeys(entry.advice for entry in own if entry.advice))
    signs = [entry for entry in reversed(run.entries) if entry.cause == "instability" and cause is Cause.DIVERGENCE]
    return advise(cause, run.facts, [detail for entry in own + signs for detail in entry.details][:100])


def _on_nonfinite_steps(run: RunFolder) -> Iterator[str]:
    steps = [entry for entry in run.entries if entry.cause in _NONFINITE]
    began = "non-finite steps with a known origin began on"
    if whole(run.about.get("nodes")) != 1 and (host := _dominant(entry.hosts for entry in steps)):
        yield f"{host[1]} {began} host {host[0]}. Take it out of the job, and run hardware diagnostics."
    if whole(run.about.get("ranks")) != 1 and (rank := _dominant(entry.ranks for entry in steps)):
        hint = " To tell which, set replay: diagnose." if run.facts.option("replay") in (None, "never") else ""
        yield f"{rank[1]} {began} rank {rank[0]}. Check that device and its share of the data.{hint}"
    transients = Counter(name for entry in steps if entry.cause == "transient" for name in entry.hosts)
    for name, count in transients.most_common(3):
        if count > 1:
            yield f"Host {name} had {count} faults that did not repeat on the same input. Run diagnostics on it."
    if module := _dominant(entry.values("module") for entry in steps):
        yield f"{module[1]} replayed steps began in the module {module[0]}. Check its numerics, or run it in float32."
    longest = max(grouped(steps, BURST_GAP), key=lambda burst: len(burst.entries), default=None)
    if longest and len(longest.entries) >= _ENOUGH:
        yield (
            f"A burst of {len(longest.entries)} incidents began at batch {longest.first}. Look at the update just "
            "before it, and at what changes there in the data or the schedule."
        )


def _on_bad_ids(entries: list[Entry]) -> Iterator[str]:
    own = [entry for entry in entries if entry.cause == "bad_token"]
    ids, hints = (Counter(value for entry in own for value in entry.values(key)) for key in ("id", "hint"))
    if ids:
        likely = f" Likely cause: {hints.most_common(1)[0][0]}." if hints else ""
        yield f"Token ids outside the vocabulary: {listed([id_ for id_, _ in ids.most_common()])}.{likely}"
