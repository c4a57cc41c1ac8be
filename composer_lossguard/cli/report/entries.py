"""The records of an incident log, and their episodes."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from composer_lossguard.reporting.causes import Cause
from composer_lossguard.utils.text import listed

KNOWN_CAUSES = {cause.value: cause for cause in Cause}
NONFINITE = [cause.value for cause in Cause if cause.traits.is_nonfinite]
BURST_GAP = 3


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
        ranks = [rank for rank in map(whole, as_list(record.get("ranks"))) if rank is not None]
        details = [detail for detail in as_list(record.get("details")) if isinstance(detail, dict)]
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
    def severity(self) -> int:
        is_alerted = self.cause in KNOWN_CAUSES and KNOWN_CAUSES[self.cause].traits.alerts
        return {"halt": 4, "rollback": 3}.get(self.would or self.action, 2 if is_alerted else self.action != "warn")

    def number(self, key: str) -> int | None:
        return next((x for detail in self.details if (x := whole(detail.get(key))) is not None), None)

    def values(self, key: str) -> list[str]:
        return list(dict.fromkeys(str(detail[key]) for detail in self.details if key in detail))


def as_list(value: Any) -> list[Any]:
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
    def worst(self) -> Entry:
        return max(self.entries, key=lambda entry: entry.severity)

    def highlights(self, count: int) -> list[Entry]:
        """The first, and the worst of the others, in order."""
        others = sorted(range(1, len(self.entries)), key=lambda at: -self.entries[at].severity)[: count - 1]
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
    """The commonest of the worst."""
    worst = max((entry.severity for entry in entries), default=0)
    return next((cause for cause, _ in Counter(x.cause for x in entries if x.severity == worst).most_common()), None)
