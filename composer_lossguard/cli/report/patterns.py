"""Patterns in a run's incidents, and the advice that follows from them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from composer_lossguard.base.text import listed
from composer_lossguard.records.advice import ADVICE, what_to_try

_NUMERIC = ("nonfinite_loss", "nonfinite_grad", "transient")
# It takes this many incidents, and this share of them, to call something a pattern.
_ENOUGH, _NEARLY_ALL = 3, 0.9
_BURST_GAP = 3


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

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Entry":
        ranks = [rank for rank in map(_whole, _list(record.get("ranks"))) if rank is not None]
        details = [detail for detail in _list(record.get("details")) if isinstance(detail, dict)]
        hosts = [str(detail["host"]) for detail in details if "host" in detail and _whole(detail.get("rank")) in ranks]
        return cls(
            batch=_whole(record.get("batch")) or 0,
            cause=str(record["cause"]),
            action=str(record.get("action") or "unknown"),
            ranks=ranks,
            message=str(record.get("message") or ""),
            details=details,
            hosts=list(dict.fromkeys(hosts)),
        )

    def values(self, key: str) -> list[str]:
        return list(dict.fromkeys(str(detail[key]) for detail in self.details if key in detail))


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _whole(value: Any) -> int | None:
    try:
        return int(value) if abs(int(value)) < 1 << 63 else None
    except (TypeError, ValueError, OverflowError):
        return None


@dataclass(frozen=True)
class Burst:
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


def bursts(entries: Iterable[Entry]) -> list[Burst]:
    found: list[Burst] = []
    for entry in entries:
        if found and entry.batch - found[-1].last <= _BURST_GAP:
            found[-1].entries.append(entry)
        else:
            found.append(Burst([entry]))
    return found


def _dominant(subjects: Iterable[Sequence[object]]) -> tuple[object, str] | None:
    """The one subject that nearly all incidents name alone, and how many of them do."""
    located = [subject for subject in subjects if subject]
    for subject, count in Counter(subject[0] for subject in located if len(subject) == 1).most_common(1):
        if count >= _ENOUGH and count >= _NEARLY_ALL * len(located):
            return subject, f"{count} of {len(located)}"
    return None


def advise(entries: list[Entry], timeline: list[Burst], ranks: int | None, nodes: int | None) -> list[str]:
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
            "share of the data; replay: diagnose tells the two apart."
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
    longest = max(timeline, key=lambda burst: len(burst.entries), default=None)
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
    causes = Counter(entry.cause for entry in entries).most_common()
    was_replayed = any(entry.values("module") for entry in numeric)
    return advice + [f"{cause}: {what_to_try(cause, was_replayed)}" for cause, _ in causes if cause in ADVICE]
