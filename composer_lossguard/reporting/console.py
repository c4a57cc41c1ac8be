"""What rank 0 prints: the run's first line, incidents, and notices that are said once."""

from collections import Counter
from collections.abc import Callable, Sequence

from composer_lossguard.options.sections import GuardOptions
from composer_lossguard.reporting.causes import Action
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.utils.text import say

# Incidents that are no more steps apart than this are one episode.
EPISODE_GAP = 10
_PRINTED = 3
# An episode that never ends is summed up this often.
_SUMMARY_EVERY = 200


class Console:
    """Prints the first few incidents of an episode, and sums up the rest."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._held_back: Counter[str] = Counter()
        self._first_held_back = self._latest = 0

    def send(self, incident: Incident, advise: Callable[[], list[str]]) -> None:
        kind = f"{incident.cause} ({incident.action})"
        self._counts[kind] += 1
        if incident.is_alerted:
            self.sum_up()
        if incident.is_alerted or self._counts[kind] <= _PRINTED:
            # A halt's advice is in its error.
            wants_advice = self._counts[kind] == 1 and not incident.advice and incident.action is not Action.HALT
            say(" ".join([incident.message, *(advise()[:1] if wants_advice else ()), f"[{incident.cause}]"]))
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
            say(f"batches {self._first_held_back} to {self._latest}: {kinds}. Each is in the log")
            self._held_back.clear()


class Notices:
    """The launcher shows only rank 0's console, so other ranks' notices travel there after a verdict."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._printed: set[str] = set()
        self.pending: dict[str, str] = {}

    def add(self, kind: str, text: str) -> None:
        if kind not in self._printed:
            self.pending.setdefault(kind, text)

    def say_here(self, kind: str, text: str) -> None:
        """Without a verdict, each rank speaks for itself."""
        if kind not in self._printed:
            self._printed.add(kind)
            say(text)

    def say_agreed(self, kind: str, text: str) -> None:
        """For what every rank knows."""
        self.say_once([{kind: text}])

    def say_once(self, pending_by_rank: Sequence[dict[str, str]]) -> None:
        for rank, pending in enumerate(pending_by_rank):
            for kind, text in pending.items():
                if kind not in self._printed and self._rank == 0:
                    say(f"on rank {rank}, {text}" if rank else text)
                self._printed.add(kind)
                self.pending.pop(kind, None)


def describe_options(options: GuardOptions, rolls_back_from: str | None, places: Sequence[str]) -> str:
    rollback = options.rollback
    sections = ("tokens", "rows", "spikes", "divergence", "stability", "health")
    parts = [
        f"non-finite steps: {options.action}",
        *(f"{x}: {getattr(options, x).action}" for x in sections),
        f"replay: {options.replay}",
    ]
    if rolls_back_from:
        lowering = f", lr_factor {rollback.lr_factor:g}" if rollback.lr_factor < 1 else ""
        parts.append(f"rollback: up to {rollback.max_rollbacks} times from {rolls_back_from}{lowering}")
    else:
        parts.append("rollback: off")
    if options.lr_scale != 1:
        parts.append(f"lr_scale: {options.lr_scale:g}")
    if options.alerts.url_env:
        parts.append(f"alerts: to the URL in {options.alerts.url_env}")
    copies = f", and is copied to {' and '.join(places[1:])}" if places[1:] else ", and stays on this node"
    mode = f"{options.preset}, as a dry run" if options.dry_run else options.preset
    return f"on, with preset {mode} ({'; '.join(parts)}). The log goes to {places[0]}{copies}"
