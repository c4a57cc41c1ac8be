"""Things that are said once per run, such as each kind of repair."""

from collections.abc import Sequence

from composer_lossguard.utils.text import say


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
