"""Runs the code of a check in such a way that no error in it can end the run, or leave a rank waiting."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from composer_lossguard.errors import RestoreError, SetupError
from composer_lossguard.libraries.ranks import Ranks
from composer_lossguard.reporting.console import Notices
from composer_lossguard.step.lockstep import Lockstep
from composer_lossguard.utils.error_text import describe_error

T = TypeVar("T")

SWITCHED_OFF = "is switched off after an error"


class Containment:
    """Calls the code of one check. If it raises on any rank, all ranks switch the check off, and one warning names it.

    An error in `call` waits as a pending notice. The next verdict counts those, and so tells the other ranks.
    """

    def __init__(
        self,
        name: str,
        ranks: Ranks,
        notices: Notices,
        shows_text: bool = False,
        needs: Sequence["Containment"] = (),
        consequence: str = "",
    ) -> None:
        """The check goes off with any that it `needs`. `consequence` tells the user what else goes off with it."""
        self._name = name
        self._ranks = ranks
        self._notices = notices
        self._shows_text = shows_text
        self.names: frozenset[str] = frozenset([name]).union(*(need.names for need in needs))
        """This check and all that it needs. It is off once the failure of one of them has been announced."""
        self._consequence = consequence
        self._lockstep = Lockstep(ranks, shows_text)
        self.own_error: str | None = None
        """The error on this rank, which the other ranks may not know of yet."""

    @property
    def is_on(self) -> bool:
        """Whether no error has become known to all ranks. It is the same on every rank."""
        return not self._notices.has_said_any(self.names)

    def call(self, work: Callable[..., T], *args: Any, default: Any = None) -> T:
        """Return `work(*args)`, which must make no collective, or `default` if the check has failed."""
        if self.own_error is not None or not self.is_on:
            return default
        try:
            return work(*args)
        except Exception as error:
            self._fail(error)
            return default

    def call_step_hook(
        self, is_due: Callable[..., bool], due_args: tuple[Any, ...], work: Callable[..., T], *args: Any, default: Any
    ) -> T:
        """Do as `call_together` if `is_due(*due_args)`, and else as `call`.

        A rank on which the check has failed still asks whether it is due, since it must then join the others.
        """
        if not self.is_on:
            return default
        try:
            if not is_due(*due_args):
                return work(*args) if self.own_error is None else default
        except Exception as error:
            self._fail(error)
            return default
        return self.call_together(work, *args, default=default)

    def _fail(self, error: Exception) -> None:
        """Switch the check off on this rank, or raise the error again if it is not the check's to keep."""
        is_meant_to_end_the_run = isinstance(error, SetupError | RestoreError)
        if is_meant_to_end_the_run or self._ranks.will_retry_after(error):
            raise error
        self.own_error = describe_error(error, self._shows_text)
        self._notices.add(self._name, self._warning(self.own_error))

    def call_together(self, work: Callable[..., T], *args: Any, default: Any = None) -> T:
        """Return `work(*args)`, which may make collectives and probes, or `default` on every rank if it failed on any.

        Call it on all ranks. It costs a small all-reduce before each collective, and one at the end.
        """
        if not self.is_on:
            return default
        result: Any = self._lockstep.run_without_dispatch_mode(partial(work, *args), self.own_error)
        if not self._lockstep.errors:
            return result
        self._notices.say_agreed(self._name, self._warning(self._lockstep.errors[0]))
        return default

    def agree(self) -> bool:
        """Switch the check off if it has failed on any rank, and return whether it is on. Call it on all ranks."""
        self.call_together(lambda: None)
        return self.is_on

    def build(self, construct: Callable[[], T]) -> T | None:
        """Return what `construct` makes, or None on every rank if that failed on any. It must make no collective."""
        built = self.call(construct)
        if self.agree():
            return built
        return None

    def _warning(self, error: str) -> str:
        return f"{self._name} {SWITCHED_OFF} ({error}). {self._consequence}Training goes on"
