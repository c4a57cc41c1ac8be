"""Patterns in a run's incidents, and the advice that follows from them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from composer_lossguard.reporting.advice import Facts, advise
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.utils.text import listed

_KNOWN = {cause.value: cause for cause in Cause}
_NUMERIC = [cause.value for cause in Cause if cause.traits.is_nonfinite]
# It takes this many incidents, and this share of them, to call something a pattern.
_ENOUGH, _NEARLY_ALL = 3, 0.9
BURST_GAP = 3
_PLACE = ("sample", "sample_in_shard", "shard_samples")


@dataclass(frozen=True, slots=True)
class Entry:
    """A record with every field of a known type, whatever wrote it."""

    batch: int
    cause: str
    action: str
    ranks: list[int]
    message: str
    details: list[dict[str, Any]]
    hosts: list[str]
    """Where the fault began. Details of other ranks only say where it was seen."""
    would: str | None = None
    advice: str = ""

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Entry":
        ranks = [rank for rank in map(whole, _list(record.get("ranks"))) if rank is not None]
        details = [detail for detail in _list(record.get("details")) if isinstance(detail, dict)]
        hosts = [str(detail["host"]) for detail in details if "host" in detail and whole(detail.get("rank")) in ranks]
        return cls(
            batch=whole(record.get("batch")) or 0,
            cause=str(record["cause"]),
            action=str(record.get("action") or "unknown"),
            ranks=ranks,
            message=str(record.get("message") or ""),
            details=details,
            hosts=list(dict.fromkeys(hosts)),
            would=str(record["would"]) if record.get("would") else None,
            advice=str(record.get("advice") or ""),
        )

    @property
    def gravity(self) -> int:
        is_alerted = self.cause in _KNOWN and _KNOWN[self.cause].traits.alerts
        return {"halt": 4, "rollback": 3}.get(self.would or self.action, 2 if is_alerted else self.action != "warn")

    def number(self, key: str) -> int | None:
        return next((x for detail in self.details if (x := whole(detail.get(key))) is not None), None)

    def values(self, key: str) -> list[str]:
        return list(dict.fromkeys(str(detail[key]) for detail in self.details if key in detail))


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def whole(value: Any) -> int | None:
    try:
        return int(value) if abs(int(value)) < 1 << 63 else None
    except (TypeError, ValueError, OverflowError):
        return None


@dataclass(frozen=True)
class Episode:
    """Incidents that follow each other closely."""

    entries: list[Entry]

    @property
    def first(self) -> int:
        return self.entries[0].batch

    @property
    def last(self) -> int:
        return self.entries[-1].batch

    @property
    def span(self) -> str:
        return str(self.first) if self.first == self.last else f"{self.first}-{self.last}"

    @property
    def causes(self) -> dict[str, int]:
        return Counter(entry.cause for entry in self.entries)

    @property
    def summary(self) -> str:
        kinds = Counter(f"{entry.cause} ({entry.action})" for entry in self.entries)
        return listed([f"{count} x {kind}" if count > 1 else kind for kind, count in kinds.items()])

    @property
    def gravest(self) -> Entry:
        return max(self.entries, key=lambda entry: entry.gravity)

    def highlights(self, count: int) -> list[Entry]:
        """The first, and the gravest of the others, in order."""
        others = sorted(range(1, len(self.entries)), key=lambda at: -self.entries[at].gravity)[: count - 1]
        return [self.entries[at] for at in (0, *sorted(others))]

    def as_json(self) -> dict[str, Any]:
        span = {"first_batch": self.first, "last_batch": self.last}
        return {**span, "causes": self.causes, "message": self.entries[0].message}


def grouped(entries: Iterable[Entry], gap: int) -> list[Episode]:
    found: list[Episode] = []
    for entry in entries:
        if found and entry.batch - found[-1].last <= gap:
            found[-1].entries.append(entry)
        else:
            found.append(Episode([entry]))
    return found


def likeliest_cause(entries: list[Entry]) -> str | None:
    """The commonest of the gravest."""
    gravest = max((entry.gravity for entry in entries), default=0)
    return next((cause for cause, _ in Counter(x.cause for x in entries if x.gravity == gravest).most_common()), None)


def _dominant(subjects: Iterable[Sequence[object]]) -> tuple[object, str] | None:
    """The one subject that nearly all incidents name alone, and how many of them do."""
    located = [subject for subject in subjects if subject]
    for subject, count in Counter(subject[0] for subject in located if len(subject) == 1).most_common(1):
        if count >= _ENOUGH and count >= _NEARLY_ALL * len(located):
            return subject, f"{count} of {len(located)}"
    return None


def noisy_rows(entries: list[Entry]) -> list[dict[str, Any]]:
    """The rows that spiked inside a stretch of data which the guard then found to be noise."""
    spikes = [entry for entry in entries if entry.cause == "spike"]
    spans = [range(x.number("first_batch") or 0, last + 1) for x in spikes if (last := x.number("last_batch"))]
    inside = (entry for entry in spikes if any(entry.batch in span for span in spans))
    return [detail for entry in inside for detail in entry.details if "sample" in detail or "fingerprint" in detail]


def noisy_shards(entries: list[Entry]) -> dict[str, range]:
    """Each shard that those rows are from, and its samples."""
    places: list[list[Any]] = [[x.get("shard_file"), *map(whole, map(x.get, _PLACE))] for x in noisy_rows(entries)]
    return {
        str(name): range(sample - within, sample - within + size)
        for name, sample, within, size in places
        if None not in (name, sample, within, size)
    }


def _advice_on(cause: Cause, entries: list[Entry], facts: Facts) -> list[str]:
    own = [entry for entry in entries[::-1] if entry.cause == cause]
    if cause is Cause.SPIKE and (shards := noisy_shards(entries)):
        return [
            f"{listed([*shards])} holds noise. Rebuild it, or quarantine it with `lossguard report RUN --quarantine "
            "bad.txt` and rows.quarantine: bad.txt."
        ]
    shards_of_rows = ([x["shard_file"]] for entry in own for x in entry.details if isinstance(x.get("shard_file"), str))
    if cause is Cause.SPIKE and (shard := _dominant(shards_of_rows)):
        return [f"{shard[1]} rows with the highest loss are from {shard[0]}. Check that this shard is sound."]
    if cause.traits.is_health and any(entry.advice for entry in own):
        return list(dict.fromkeys(entry.advice for entry in own if entry.advice))
    signs = [entry for entry in entries[::-1] if entry.cause == "instability" and cause is Cause.DIVERGENCE]
    return advise(cause, facts, [detail for entry in own + signs for detail in entry.details][:100])


def advice_for(
    entries: list[Entry], likeliest: str | None, facts: Facts, ranks: int | None, nodes: int | None
) -> list[str]:
    """What follows from the likeliest cause, then from patterns, then from the other causes."""
    advice = []
    numeric = [entry for entry in entries if entry.cause in _NUMERIC]
    if nodes != 1 and (host := _dominant(entry.hosts for entry in numeric)):
        advice.append(
            f"{host[1]} non-finite steps with a known origin began on host {host[0]}. "
            "Suspect its hardware: take it out of the job and run diagnostics."
        )
    if ranks != 1 and (rank := _dominant(entry.ranks for entry in numeric)):
        advice.append(
            f"{rank[1]} non-finite steps with a known origin began on rank {rank[0]}. Suspect that device or its "
            "share of the data"
            + ("; replay: diagnose tells the two apart." if facts.option("replay") in (None, "never") else ".")
        )
    transients = Counter(host for entry in numeric if entry.cause == "transient" for host in entry.hosts)
    advice += [
        f"Host {host} had {count} faults that did not repeat on the same input. Run hardware diagnostics on it."
        for host, count in transients.most_common(3)
        if count > 1
    ]
    if module := _dominant(entry.values("module") for entry in numeric):
        advice.append(
            f"{module[1]} replayed steps began in the module {module[0]}. Check its numerics, or run it in float32."
        )
    longest = max(grouped(numeric, BURST_GAP), key=lambda burst: len(burst.entries), default=None)
    if longest and len(longest.entries) >= _ENOUGH:
        advice.append(
            f"A burst of {len(longest.entries)} incidents began at batch {longest.first}. Look at the update just "
            "before it, and at whether the data or the learning rate changes there."
        )
    if bad_tokens := [entry for entry in entries if entry.cause == "bad_token"]:
        ids = Counter(value for entry in bad_tokens for value in entry.values("id"))
        hints = Counter(value for entry in bad_tokens for value in entry.values("hint"))
        if ids:
            likely = f" Likely cause: {hints.most_common(1)[0][0]}." if hints else ""
            advice.append(f"Token ids outside the vocabulary: {listed([id_ for id_, _ in ids.most_common()])}.{likely}")
    by_cause = []
    for cause in dict.fromkeys([likeliest, *(x for x, _ in Counter(entry.cause for entry in entries).most_common())]):
        if cause in _KNOWN:
            by_cause.append(f"{cause}: {' '.join(_advice_on(_KNOWN[cause], entries, facts))}")
    return by_cause[:1] + advice + by_cause[1:]
