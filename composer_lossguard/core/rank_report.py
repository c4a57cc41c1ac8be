"""What one rank has found in a step, and what it tells the others after a bad verdict."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import MAX_DETAILS, Detail


@dataclass
class Violations:
    """A count of bad values, with details that are worked out only if they are needed."""

    count: int | Tensor = 0
    """For a batch on a GPU it is a tensor that nobody has read yet."""
    describers: list[Callable[[], list[Detail]]] = field(default_factory=list)
    _details: list[Detail] = field(default_factory=list)

    def add(self, count: int | Tensor, describe: Callable[[], list[Detail]]) -> None:
        self.count = self.count + count
        self.describers.append(describe)

    def details(self) -> list[Detail]:
        """At least one for each bad row. This reads the batch, so it is only for after a bad verdict."""
        while self.describers:
            self._details += [detail for detail in self.describers.pop(0)() if detail not in self._details]
        return self._details

    def rows(self) -> set[int]:
        """Empty if some bad value is the whole batch's."""
        details = self.details()
        return {detail["row"] for detail in details} if all("row" in detail for detail in details) else set()


@dataclass
class RankReport:
    """Its lists are cut to MAX_DETAILS, so that gathering from many ranks stays cheap."""

    rank: int
    hostname: str
    losses: list[Detail] = field(default_factory=list)
    gradients: list[Detail] = field(default_factory=list)
    bad_gradient_in_replica: bool = False
    gradient_square: float = 0.0
    tokens: list[Detail] = field(default_factory=list)
    token_count: int = 0
    rows: list[Detail] = field(default_factory=list)
    dropped_for: frozenset[Cause] = frozenset()
    found_rows: int = 0
    state: list[Detail] = field(default_factory=list)
    errors: list[Detail] = field(default_factory=list)
    notices: dict[str, str] = field(default_factory=dict)
    loss_keys: list[str] = field(default_factory=list)
    loss_scale: float | None = None
    origin: Detail = field(default_factory=dict)
    """Where a traced attempt first saw a non-finite value."""

    def __post_init__(self) -> None:
        for details in (self.losses, self.gradients, self.tokens, self.rows, self.state, self.errors):
            del details[MAX_DETAILS:]


def collect(
    reports: Sequence[RankReport], pick: Callable[[RankReport], list[Detail]]
) -> tuple[list[int], list[Detail]]:
    """The ranks that have something to say, and their details, taking from each in turn."""
    reporting = [report for report in reports if pick(report)]
    details = [
        {"rank": report.rank, "host": report.hostname, **pick(report)[turn]}
        for turn in range(MAX_DETAILS)
        for report in reporting[:MAX_DETAILS]
        if turn < len(pick(report))
    ]
    return [report.rank for report in reporting], details[:MAX_DETAILS]
