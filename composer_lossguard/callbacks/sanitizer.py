"""The `loss_sanitizer` callback: the loss repair alone. It runs on every torch that Composer does."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from composer import Event, Logger, State
from composer.utils import dist
from torch import Tensor

from composer_lossguard.callbacks.base import PluginCallback
from composer_lossguard.errors import LossError
from composer_lossguard.libraries import ddp, megablocks
from composer_lossguard.libraries.algorithms import LossSanitizerAlgorithm, run_last
from composer_lossguard.libraries.composer import EventHandlers, on_failure, running_trainer, wrap_attempt
from composer_lossguard.libraries.versions import require_sanitizer_versions
from composer_lossguard.loss.repair import MicrobatchRepair
from composer_lossguard.options.sections import LossOptions
from composer_lossguard.options.values import parse_options
from composer_lossguard.reporting.console import Notices
from composer_lossguard.step.setup import adapt_kill_loss_spike, require_routing_counts
from composer_lossguard.utils.patching import Patches


class LossSanitizer(PluginCallback):
    """Repairs the loss and does nothing else, with no collective. `loss_sanitizer` in YAML.

    It raises LossError on the rank that saw a fault.

    Args:
        weights (dict): Term to weight. When given, `total` is rebuilt from exactly these terms.
        zero_terms (str): Whether a term of weight 0 is left out of the logs (`drop`) or logged as 0 (`keep`).
        strict (bool): Raise instead of repairing.
        router_zloss (float | str): Weight of the router z-loss, or `model` for the model's `moe_zloss_weight`.
    """

    yaml_name = "loss_sanitizer"
    _repair: MicrobatchRepair
    _buckets: ddp.Buckets | None

    def __init__(self, **options: Any) -> None:
        self.options = parse_options(LossOptions, "loss_sanitizer", options)

    def _set_up(self, state: State, logger: Logger) -> None:
        require_sanitizer_versions()
        self._notices = Notices(dist.get_global_rank())
        self._patches = Patches()
        # An algorithm gets these events before any other algorithm or callback does.
        early_handlers = {
            Event.AFTER_LOSS: lambda: self._repair.after_loss(),
            Event.AFTER_BACKWARD: self._after_backward,
        }
        self._algorithm = LossSanitizerAlgorithm(early_handlers)
        self._algorithm.inject(state)
        on_failure(state, lambda error: self._patches.close())

        handlers = {
            Event.AFTER_LOAD: lambda: run_last(self, state),
            Event.FIT_START: lambda: self._begin_fit(state),
            Event.BEFORE_FORWARD: lambda: self._repair.before_forward(),
            Event.BEFORE_LOSS: lambda: self._repair.before_loss(),
            Event.BEFORE_BACKWARD: self._before_backward,
            Event.BATCH_END: megablocks.clear_routing_counts,
            Event.EVAL_AFTER_FORWARD: megablocks.clear_router_logits,
            Event.FIT_END: self._patches.close,
        }
        self._handlers = EventHandlers(handlers)

    def _handle(self, event: Event, state: State, logger: Logger) -> None:
        self._handlers.run(event)

    def close(self, state: State, logger: Logger) -> None:
        if self._is_set_up:
            self._patches.close()

    def _begin_fit(self, state: State) -> None:
        """Build the repair for one call of `fit()`."""
        from composer_lossguard.moe.terms import MoETerms

        self._patches.close()
        require_routing_counts(state)
        self._algorithm.inject(state)
        run_last(self, state)

        announce = self._notices.say_here
        moe_terms = MoETerms(state, self.options, self._patches, announce)
        self._repair = MicrobatchRepair(state, self.options, self._patches, moe_terms, announce, on_error=_raise)
        self._buckets = ddp.buckets_of(state.model)
        wrap_attempt(self._patches, running_trainer(state), self._run_attempt)
        adapt_kill_loss_spike(self._patches, state, self._repair.last_total)

    def _before_backward(self) -> None:
        self._repair.before_backward()
        if self._buckets is not None:
            self._buckets.before_backward()

    def _after_backward(self) -> None:
        if self._buckets is not None:
            # A term that was a number on this rank may have left weights without a gradient, which DDP waits for.
            self._buckets.send_zeros(self._buckets.lacking_weights())
        self._repair.after_backward()

    def _run_attempt(
        self, closure: Callable[..., Tensor], microbatches: Sequence[Any], losses: dict[str, Tensor], **kwargs: Any
    ) -> Tensor:
        """Run Composer's forward and backward passes over all microbatches, and return the total loss."""
        self._repair.begin_attempt(microbatches)
        try:
            total = closure(microbatches, losses, **kwargs)
        finally:
            self._repair.release()
        self._repair.end_attempt(losses)
        return total


def _raise(error: LossError) -> NoReturn:
    raise error
