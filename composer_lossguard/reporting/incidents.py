"""An incident, and its line in the log."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from composer_lossguard.reporting.causes import Action, Cause
from composer_lossguard.utils.text import printable

SCHEMA = 1
MAX_DETAILS = 16
MAX_RANKS = 64
MAX_TEXT = 300

Detail = dict[str, Any]

_COSTS = {
    Action.WARN: "Training goes on",
    Action.REPLACE: "The bad values were replaced",
    Action.DROP: "The step was taken without its bad rows",
    Action.CLIP: "The gradient was clipped to its usual norm",
    Action.RETRY: "The step was taken from its second run",
    Action.SKIP: "The step was skipped",
    Action.ROLLBACK: "The run was rolled back",
    Action.HALT: "Training was halted",
}


@dataclass(frozen=True)
class Incident:
    """What happened and where. `decided` adds what was done about it."""

    cause: Cause
    text: str
    ranks: list[int] = field(default_factory=list)
    details: list[Detail] = field(default_factory=list)
    batch: int = 0
    action: Action = Action.WARN
    extent: str = ""
    """Completes the sentence about the action, as "to the initial weights" does."""
    reason: str = ""
    """Why the action was taken, as a clause that can follow "because"."""
    is_urgent: bool = False
    would: Action | None = None
    """In a dry run, the action that the guard would have taken."""
    advice: str = ""
    """What follows from this incident's own evidence, in place of the cause's general advice."""

    @property
    def is_alerted(self) -> bool:
        """Whether a person should hear of it."""
        return (
            self.is_urgent or (self.would or self.action) in (Action.ROLLBACK, Action.HALT) or self.cause.traits.alerts
        )

    def decided(self, batch: int, action: Action, *reasons: str) -> "Incident":
        return replace(self, batch=batch, action=action, reason=", and ".join(filter(None, [self.reason, *reasons])))

    def answered(self, batch: int, chosen: str, is_dry_run: bool, otherwise: Action = Action.WARN) -> "Incident":
        """For a finding outside the steps, given the action that its section of the options has chosen."""
        if chosen == "raise" and not is_dry_run:
            return self.decided(batch, Action.HALT)
        return replace(self.decided(batch, otherwise), would=Action.HALT if chosen == "raise" else None)

    @property
    def message(self) -> str:
        """What happened, what it cost, and what to do."""
        cost = _COSTS[self.would or self.action]
        if self.would:
            cost = cost.replace(" was ", " would be ")
        cost += (f" {self.extent}" if self.extent else "") + (f", because {self.reason}" if self.reason else "")
        return f"batch {self.batch}: {printable(self.text, 2 * MAX_TEXT)}. {cost}. {self.advice}".rstrip()

    def as_record(self, **more: Any) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "batch": self.batch,
            "cause": self.cause.value,
            "action": self.action.value,
            **({"would": self.would.value} if self.would else {}),
            "ranks": self.ranks[:MAX_RANKS],
            **({"rank_count": len(self.ranks)} if len(self.ranks) > MAX_RANKS else {}),
            "message": self.message,
            "details": [{key: _storable(x) for key, x in detail.items()} for detail in self.details[:MAX_DETAILS]],
            **({"advice": self.advice} if self.advice else {}),
            **more,
        }


def _storable(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # strict JSON has no NaN
    return value[:MAX_TEXT] if isinstance(value, str) else value


def shard_names(details: Iterable[Detail]) -> list[str]:
    """Return each shard that the details name, once and in order. Every stream numbers its own shards from 0."""
    names = []
    for detail in details:
        if "shard_file" in detail:
            stream = f" of stream {detail['stream']}" if detail.get("stream") else ""
            names.append(f"{detail['shard_file']}{stream}")
    return sorted(set(names))


def parse_line(line: str) -> dict[str, Any] | None:
    """The record on a line, or None if the line is damaged."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and "cause" in record else None


def identity(record: dict[str, Any]) -> str:
    """What stays the same when a resumed run meets an incident again. The machine, for one, may change."""
    details = record.get("details")
    first = details[0] if isinstance(details, list) and details and isinstance(details[0], dict) else {}
    subjects = [first.get(key) for key in ("evaluator", "layer", "sign", "term", "parameter", "id")]
    return repr([record.get(key) for key in ("run", "batch", "cause", "action", "ranks")] + subjects)
