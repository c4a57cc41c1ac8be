"""Bad values and bad rows that one rank has found in its batch."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from composer_lossguard.reporting.incidents import Detail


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
