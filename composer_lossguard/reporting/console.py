"""What rank 0 prints: the run's first line, incidents, and notices that are printed once."""

from collections import Counter
from collections.abc import Callable, Sequence

from composer_lossguard.options.sections import GuardOptions
from composer_lossguard.reporting.causes import Action
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.utils.text import say

# Incidents that are at most this many steps apart belong to one episode.
EPISODE_GAP = 10
_PRINTED_PER_KIND = 3
# An episode that never ends is summarized after every this many steps.
_SUMMARY_INTERVAL = 200


class Console:
    """Prints the first few incidents of each kind in an episode, and a summary of the rest."""

    def __init__(self) -> None:
        self._episode_counts: Counter[str] = Counter()
        self._suppressed_counts: Counter[str] = Counter()
        self._first_suppressed_batch = 0
        self._latest_batch = 0

    def send(self, incident: Incident, advise: Callable[[], list[str]]) -> None:
        """Print the incident, or count it for the summary. `advise` is called only if its advice is printed."""
        kind = f"{incident.cause} ({incident.action})"
        self._episode_counts[kind] += 1
        count = self._episode_counts[kind]

        if incident.is_alerted:
            self.print_summary()  # Keep the lines in the order of their batches.
        if incident.is_alerted or count <= _PRINTED_PER_KIND:
            parts = [incident.message]
            # A halt's advice is in the message of its exception.
            needs_advice = not incident.advice and incident.action is not Action.HALT
            if count == 1 and needs_advice:
                parts += advise()[:1]
            parts.append(f"[{incident.cause}]")
            say(" ".join(parts))
        else:
            if not self._suppressed_counts:
                self._first_suppressed_batch = incident.batch
            self._suppressed_counts[kind] += 1
        self._latest_batch = incident.batch

    def after_batch(self, batch: int) -> None:
        """Print the summary if the episode has ended, or has gone on for a long time."""
        episode_has_ended = batch >= self._latest_batch + EPISODE_GAP
        is_summary_due = batch >= self._first_suppressed_batch + _SUMMARY_INTERVAL
        if episode_has_ended or is_summary_due:
            self.print_summary()
        if episode_has_ended:
            self._episode_counts.clear()

    def print_summary(self) -> None:
        """Print how many incidents of each kind were not printed, if there were any."""
        if not self._suppressed_counts:
            return
        kinds = ", ".join(f"{count} more {kind}" for kind, count in self._suppressed_counts.items())
        say(f"batches {self._first_suppressed_batch} to {self._latest_batch}: {kinds}. Each is in the log")
        self._suppressed_counts.clear()


class Notices:
    """Prints each kind of notice once in a run.

    The launcher shows only rank 0's console. So a rank keeps its notices in `pending` until the step's collective
    has gathered them, and rank 0 prints them.
    """

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._printed_kinds: set[str] = set()
        self.pending: dict[str, str] = {}

    def add(self, kind: str, text: str) -> None:
        """Queue a notice that the other ranks may not have, until the step's collective gathers it."""
        if kind not in self._printed_kinds:
            self.pending.setdefault(kind, text)

    def has_said_any(self, kinds: frozenset[str]) -> bool:
        return not kinds.isdisjoint(self._printed_kinds)

    def say_here(self, kind: str, text: str) -> None:
        """Print a notice on this rank. Use it where no collective will gather the pending ones."""
        if kind not in self._printed_kinds:
            self._printed_kinds.add(kind)
            say(text)

    def say_agreed(self, kind: str, text: str) -> None:
        """Print a notice that every rank knows of, on rank 0. Call it on all ranks."""
        self.say_once([{kind: text}])

    def say_once(self, pending_by_rank: Sequence[dict[str, str]]) -> None:
        """Print the notices gathered from all ranks on rank 0, and mark them as printed. Call it on all ranks."""
        for rank, pending in enumerate(pending_by_rank):
            prefix = f"on rank {rank}, " if rank != 0 else ""
            for kind, text in pending.items():
                if self._rank == 0 and kind not in self._printed_kinds:
                    say(prefix + text)
                self._printed_kinds.add(kind)
                self.pending.pop(kind, None)


def describe_options(options: GuardOptions, rolls_back_from: str | None, places: Sequence[str]) -> str:
    """Return the run's first line, which says what is switched on and where the log goes.

    `places` holds the local folder, followed by each place that it is copied to.
    """
    preset: str = options.preset
    if options.dry_run:
        preset += ", as a dry run"
    settings = "; ".join(_list_settings(options, rolls_back_from))

    folder, *copies = places
    if copies:
        destination = f"{folder}, and is copied to {' and '.join(copies)}"
    else:
        destination = f"{folder}, and stays on this node"
    return f"on, with preset {preset} ({settings}). The log goes to {destination}"


def _list_settings(options: GuardOptions, rolls_back_from: str | None) -> list[str]:
    settings = [f"non-finite steps: {options.action}"]
    for name in ("tokens", "rows", "spikes", "divergence", "stability", "health"):
        section = getattr(options, name)
        settings.append(f"{name}: {section.action}")
    settings.append(f"replay: {options.replay}")

    if rolls_back_from:
        rollback = f"up to {options.rollback.max_rollbacks} times from {rolls_back_from}"
        if options.rollback.lr_factor < 1:
            rollback += f", lr_factor {options.rollback.lr_factor:g}"
    else:
        rollback = "off"
    settings.append(f"rollback: {rollback}")

    if options.lr_scale != 1:
        settings.append(f"lr_scale: {options.lr_scale:g}")
    if options.alerts.url_env:
        settings.append(f"alerts: to the URL in {options.alerts.url_env}")
    return settings
