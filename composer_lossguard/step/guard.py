"""What `loss_guard` holds for the life of one Trainer, across calls of `fit()` and `eval()`."""

from composer import Event, Logger, State

from composer_lossguard.agreement.ranks import Ranks
from composer_lossguard.base.patching import Patches
from composer_lossguard.checks.state import StateCheck
from composer_lossguard.checks.tokens.batch import TokenCheck
from composer_lossguard.host import megablocks
from composer_lossguard.host.relay import LossGuardAlgorithm
from composer_lossguard.options.sections import GuardOptions
from composer_lossguard.policy.policy import Policy
from composer_lossguard.records.notices import Notices
from composer_lossguard.records.recorder import Recorder
from composer_lossguard.step.evaluation import GuardedEvaluation
from composer_lossguard.step.loop import GuardedTraining
from composer_lossguard.step.setup import require_guardable, require_host, require_routing_counts


class Guard:
    training: GuardedTraining
    evaluation: GuardedEvaluation

    def __init__(self, options: GuardOptions, state: State, logger: Logger) -> None:
        require_host()
        require_guardable(state, options)
        self._options, self._state, self._logger = options, state, logger
        self._ranks = Ranks(state)
        self._policy = Policy(options)
        self._notices = Notices(self._ranks.rank)
        self._patches = Patches()
        self._recorder: Recorder | None = None
        self.state_check = StateCheck(state)
        handlers = {
            Event.AFTER_LOSS: lambda: self.training.repair.after_loss(),
            Event.AFTER_BACKWARD: lambda: self.training.after_backward(),
            Event.AFTER_TRAIN_BATCH: lambda: self.training.after_last_backward(),
        }
        self._algorithm = LossGuardAlgorithm(handlers, self._policy)
        self._algorithm.inject(state)

    @property
    def recorder(self) -> Recorder:
        """Made on first use, which is after any checkpoint has been loaded."""
        if self._recorder is None:
            counters = self._policy.counters
            self._recorder = Recorder(self._state, self._logger, self._ranks, self._options.folder, counters)
            self._recorder.replays = self._options.replay != "never"
        return self._recorder

    def begin_fit(self) -> None:
        self._patches.close()  # an earlier fit() may have ended in an error
        require_routing_counts(self._state)
        self._algorithm.inject(self._state)
        self.training = GuardedTraining(
            self._state,
            self._logger,
            self._ranks,
            self._policy,
            self.state_check,
            self._notices,
            self.recorder,
            self._patches,
        )
        self._compare_tokenizer(self.training.token_check)
        self.recorder.begin_fit()

    def end_batch(self) -> None:
        megablocks.clear_routing_counts()
        self.training.keeper.end_batch()

    def end_fit(self) -> None:
        self.training.keeper.end_fit()
        self.close()

    def close(self) -> None:
        self._patches.close()
        vars(self).pop("training", None)  # it holds the snapshots
        if self._recorder is not None:
            self._recorder.flush()

    def begin_eval(self) -> None:
        self.evaluation = GuardedEvaluation(self._options, self._state, self._ranks, self.recorder)

    def _compare_tokenizer(self, tokens: TokenCheck | None) -> None:
        if tokens and (tokens.vocabulary.tokenizer_size or 0) > tokens.vocabulary.inputs and self._ranks.rank == 0:
            self._notices.say_here(
                "tokenizer_size",
                f"the tokenizer has {tokens.vocabulary.tokenizer_size} tokens and the embedding only "
                f"{tokens.vocabulary.inputs} rows, so some text will give ids that the model cannot index",
            )
