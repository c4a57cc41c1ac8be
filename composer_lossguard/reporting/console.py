"""An episode is incidents that follow each other closely. The console says the first few, and sums up the rest."""

from collections import Counter

from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.utils.text import say

EPISODE_GAP = 10
_PRINTED = 3
# An episode that never ends is summed up this often.
_SUMMARY_EVERY = 200


class Console:
    """Prints incidents on rank 0."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._held_back: Counter[str] = Counter()
        self._first_held_back = self._latest = 0

    def send(self, incident: Incident) -> None:
        kind = f"{incident.cause} ({incident.action})"
        self._counts[kind] += 1
        if incident.is_alerted:
            self.sum_up()
        if incident.is_alerted or self._counts[kind] <= _PRINTED:
            say(f"{incident.message} [{incident.cause}]")
        else:
            self._first_held_back = self._first_held_back if self._held_back else incident.batch
            self._held_back[kind] += 1
        self._latest = incident.batch

    def after_batch(self, batch: int) -> None:
        is_over = batch >= self._latest + EPISODE_GAP
        if is_over or batch >= self._first_held_back + _SUMMARY_EVERY:
            self.sum_up()
        if is_over:
            self._counts.clear()

    def sum_up(self) -> None:
        if self._held_back:
            kinds = ", ".join(f"{count} more {kind}" for kind, count in self._held_back.items())
            say(f"batches {self._first_held_back} to {self._latest}: {kinds}; each is in the log")
            self._held_back.clear()
