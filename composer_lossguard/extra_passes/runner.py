"""The one way in which the guard runs the model outside a step's own pass.

Probes, replays and the search for a bad row all come through `ExtraPasses.run`. They leave the model as they found
it, and an error on any rank costs their result and nothing else.
"""

from collections.abc import Callable
from typing import TypeVar

from composer_lossguard.core.module_state import ModuleState
from composer_lossguard.extra_passes.lockstep import Lockstep
from composer_lossguard.libraries import fsdp, megablocks
from composer_lossguard.libraries.ranks import Ranks
from composer_lossguard.libraries.torch import forget_forward
from composer_lossguard.libraries.train_state import TrainState
from composer_lossguard.reporting.console import Notices
from composer_lossguard.utils.randomness import RandomState

T = TypeVar("T")


class ExtraPasses:
    """Runs the model without a mark on its parameters, buffers, caches or random streams."""

    def __init__(self, train_state: TrainState, ranks: Ranks, notices: Notices) -> None:
        self._train_state, self._notices = train_state, notices
        self._lockstep = Lockstep(ranks)

    def run(
        self, purpose: str, work: Callable[[], T], has_backward: bool = False, replaces_attempt: bool = False
    ) -> T | None:
        """The result of `work`, or None on every rank if it failed on any.

        With `replaces_attempt` the step goes on from this pass. So it keeps what a skip would take back, which is
        the modules with persistent buffers, and it keeps its place in the random streams.
        """
        train_state, model = self._train_state, self._train_state.model
        fsdp.drop_gathered_weights(model)
        train_state.notice_changes()
        modules = [x for x in train_state.modules if not (replaces_attempt and x in train_state.buffer_owners)]
        before, randomness = ModuleState(modules), RandomState()

        def run_and_keep_buffers() -> T:
            for module in modules:
                if module in train_state.buffer_owners:  # BatchNorm's kernel does not declare its writes
                    for buffer in module.buffers(recurse=False):
                        before.before_write(buffer)
            return work()

        result = self._lockstep.run(run_and_keep_buffers, before.before_write)
        if errors := self._lockstep.errors:
            fsdp.forget_failed_pass(model)
            if has_backward:
                forget_forward(train_state.wrapper)
            self._notices.say_agreed(purpose, f"could not {purpose} ({errors[0]}). Training goes on without it")
        fsdp.drop_gathered_weights(model)
        megablocks.clear_router_logits()
        before.restore()
        if errors or not replaces_attempt:
            randomness.restore()
        return result
