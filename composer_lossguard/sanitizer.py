"""The loss repair on its own, with no verdict: what it cannot repair is raised on the rank that saw it."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from composer import Callback, Event, Logger, State
from composer.utils import dist
from torch import Tensor

from composer_lossguard.core.loss_repair import MicrobatchRepair
from composer_lossguard.core.setup import adapt_kill_loss_spike, require_routing_counts
from composer_lossguard.errors import LossError
from composer_lossguard.libraries import megablocks
from composer_lossguard.libraries.algorithms import LossSanitizerAlgorithm
from composer_lossguard.libraries.composer import on_failure, running_trainer, wrap_attempt
from composer_lossguard.libraries.versions import require_sanitizer_versions
from composer_lossguard.moe.losses import MoETerms
from composer_lossguard.options.sections import LossOptions
from composer_lossguard.reporting.console import Notices
from composer_lossguard.utils.patching import Patches


def _raise(error: LossError) -> NoReturn:
    raise error


class Sanitizer(Callback):
    """What `loss_sanitizer` holds for the life of one Trainer."""

    repair: MicrobatchRepair

    def __init__(self, options: LossOptions, state: State) -> None:
        require_sanitizer_versions()
        self._options = options
        self._notices = Notices(dist.get_global_rank())
        self._patches = Patches()
        handlers = {
            Event.AFTER_LOSS: lambda: self.repair.after_loss(),
            Event.AFTER_BACKWARD: lambda: self.repair.after_backward(),
        }
        self._algorithm = LossSanitizerAlgorithm(handlers)
        self._algorithm.inject(state)
        on_failure(state, lambda error: self._patches.close())

    def fit_start(self, state: State, logger: Logger) -> None:
        self._patches.close()
        require_routing_counts(state)
        self._algorithm.inject(state)
        moe_terms = MoETerms(state, self._options, self._patches, self._notices.say_here)
        self.repair = MicrobatchRepair(state, self._options, moe_terms, self._patches, self._notices.say_here, _raise)
        wrap_attempt(self._patches, running_trainer(state), self._run_attempt)
        adapt_kill_loss_spike(self._patches, state, self.repair.last_total)

    def before_forward(self, state: State, logger: Logger) -> None:
        self.repair.before_forward()

    def before_loss(self, state: State, logger: Logger) -> None:
        self.repair.before_loss()

    def before_backward(self, state: State, logger: Logger) -> None:
        self.repair.before_backward()

    def batch_end(self, state: State, logger: Logger) -> None:
        megablocks.clear_routing_counts()

    def eval_after_forward(self, state: State, logger: Logger) -> None:
        megablocks.clear_router_logits()

    def close(self, state: State, logger: Logger) -> None:
        self._patches.close()

    fit_end = close

    def _run_attempt(
        self, run: Callable[..., Tensor], microbatches: Sequence[Any], losses: dict[str, Tensor], **kwargs: Any
    ) -> Tensor:
        self.repair.begin_attempt(microbatches)
        try:
            total = run(microbatches, losses, **kwargs)
        finally:
            self.repair.release()
        self.repair.end_attempt(losses)
        return total
