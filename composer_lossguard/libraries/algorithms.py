"""The algorithm that each callback adds to the Trainer, to get events first and to keep state in checkpoints."""

from collections.abc import Callable, Mapping
from typing import Any

from composer import Algorithm, Callback, Event, Logger, State

from composer_lossguard.libraries.composer import EventHandlers
from composer_lossguard.reporting.stored_state import Stateful


class InjectedAlgorithm(Algorithm):
    """Passes events on before any other algorithm or callback gets them, and carries checkpointed state.

    Composer asks all algorithms whether they match before it runs any, or a callback. State in a callback would break
    loading a sharded checkpoint that was saved without it; state in an algorithm does not.
    """

    def __init__(self, handlers: Mapping[Event, Callable[[], None]], stored: Stateful | None = None) -> None:
        self._handlers = EventHandlers(handlers)
        self._stored = stored

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def match(self, event: Event, state: State) -> bool:
        """Handle the event, and decline it. Composer's tracing of an algorithm that runs takes longer than that."""
        self._handlers.run(event)
        return False

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        raise NotImplementedError("it is never called, because match() declines every event")

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"repr": repr(self)}
        if self._stored:
            state.update(self._stored.state_dict())
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._stored:
            self._stored.load_state_dict(state)

    def inject(self, state: State) -> None:
        """Append this algorithm to the Trainer's, and remove any earlier one of the same class."""
        others = [other for other in state.algorithms if type(other) is not type(self)]
        state.algorithms[:] = [*others, self]


# Checkpoints find an algorithm's state by its class name, so these names never change.
class LossGuardAlgorithm(InjectedAlgorithm):
    """Carries the state of `loss_guard`."""


class LossSanitizerAlgorithm(InjectedAlgorithm):
    """Lets `loss_sanitizer` see the loss first."""


class MoEMonitorAlgorithm(InjectedAlgorithm):
    """Carries the state of `moe_monitor`."""


class MoEBalancerAlgorithm(InjectedAlgorithm):
    """Carries the expert bias of an older checkpoint, and tells the other callbacks that the run has a balancer."""


def has_balancer(state: State) -> bool:
    """Return whether the run uses `moe_balancer`."""
    return any(isinstance(algorithm, MoEBalancerAlgorithm) for algorithm in state.algorithms)


def run_last(callback: Callback, state: State) -> None:
    """Move a callback to the end of the list, so that it sees the batch and the loss after all others change them."""
    others = [other for other in state.callbacks if other is not callback]
    state.callbacks[:] = [*others, callback]
