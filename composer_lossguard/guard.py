"""What `loss_guard` holds for the life of one Trainer, across calls of `fit()` and `eval()`."""

import json
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from composer import Callback, Event, Logger, State

from composer_lossguard.core.guarded_step import report_or_halt
from composer_lossguard.core.policy import StepPolicy
from composer_lossguard.core.restore_points import RestorePoints
from composer_lossguard.core.setup import require_guardable, require_routing_counts
from composer_lossguard.core.state_check import bad_unsaved_buffers
from composer_lossguard.data.samples import Samples
from composer_lossguard.errors import SetupError
from composer_lossguard.evaluation.feature import GuardedEvaluation
from composer_lossguard.fit import Fit, GuardState
from composer_lossguard.health.runner import new_memories
from composer_lossguard.learning_rate.backoff import LRBackoff
from composer_lossguard.libraries import composer as composer_library
from composer_lossguard.libraries import megablocks
from composer_lossguard.libraries.algorithms import LossGuardAlgorithm, has_balancer
from composer_lossguard.libraries.ranks import ranks_of
from composer_lossguard.libraries.savers import loaded_path
from composer_lossguard.libraries.stores import open_reporter
from composer_lossguard.libraries.train_state import clock
from composer_lossguard.moe.legacy_bias import LegacyBiasUse
from composer_lossguard.options.sections import GuardOptions
from composer_lossguard.recovery.memory import RecoveryMemory
from composer_lossguard.recovery.rollback import RecoveryState
from composer_lossguard.reporting import alerts
from composer_lossguard.reporting.console import Notices, describe_options
from composer_lossguard.reporting.facts import Facts
from composer_lossguard.reporting.lost_work import LostWork
from composer_lossguard.reporting.reporter import IncidentCounts, IncidentReporter, RunSummary
from composer_lossguard.reporting.stored_state import Stateful, StoredState
from composer_lossguard.stability.metrics import StabilityMetrics
from composer_lossguard.utils.patching import Patches


def _rates(state: State) -> list[float]:
    groups = (group for optimizer in state.optimizers for group in optimizer.param_groups)
    return [float(group.get("initial_lr", group.get("lr")) or 0) for group in groups]


class Guard(Callback):
    """It holds the stored state and the log, and builds a `Fit` for each call of `fit()`."""

    fit: Fit
    evaluation: GuardedEvaluation

    def __init__(
        self,
        options: GuardOptions,
        on_incident: Callable[[dict[str, Any]], object] | None,
        state: State,
        logger: Logger,
    ) -> None:
        require_guardable(state, options)
        self._options, self._on_incident, self._state, self._logger = options, on_incident, state, logger
        self._ranks = ranks_of(state)
        self._policy, self._counts, signs = StepPolicy(options), IncidentCounts(), StabilityMetrics()
        self._recovery = recovery = RecoveryState(RecoveryMemory(), RestorePoints(), LRBackoff(), signs, LostWork())
        self._guard_state = GuardState(self._policy, signs, recovery, new_memories(), recovery.work)
        self._notices = Notices(self._ranks.rank)
        self._patches, self._until_next_event = Patches(), Patches()
        self._asked_rates: list[float] = []
        self._facts = Facts(options=json.loads(json.dumps(options.model_dump(warnings=False)), parse_constant=str))
        self._samples: Samples | None = None
        self._is_first_fit = True
        handlers = {
            Event.AFTER_LOSS: lambda: self.fit.repair.after_loss(),
            Event.AFTER_BACKWARD: lambda: self.fit.passes.after_backward(),
            Event.EVAL_BEFORE_FORWARD: self._until_next_event.close,
            Event.EVAL_AFTER_FORWARD: self._until_next_event.close,
            Event.EVAL_BATCH_END: self._until_next_event.close,
        }
        self._bias_use = LegacyBiasUse()
        sections: dict[str, Stateful] = {
            "budgets": self._policy.budgets,
            "curves": self._policy.curves,
            "signs": signs,
            "recovery": recovery.memory,
            "lr": recovery.lr,
            "restore_points": recovery.points,
            "records": self._counts,
            "work": self._guard_state.work,
            "moe": self._bias_use,
            **self._guard_state.monitors,
        }
        self._stored = StoredState("loss_guard", sections)
        self._algorithm = LossGuardAlgorithm(handlers, self._stored)
        self._algorithm.inject(state)
        composer_library.on_failure(state, self._fit_failed)

    @cached_property
    def reporter(self) -> IncidentReporter:
        """Made on first use, which is after any checkpoint has been loaded."""
        options, url_env = self._options, self._options.alerts.url_env
        if url_env and (problem := self._ranks.broadcast(alerts.problem_with(url_env))):
            raise SetupError(problem)
        reporter = open_reporter(
            self._state,
            self._logger,
            self._ranks,
            options.folder,
            self._counts,
            sends_batches=options.saved_batches.upload,
            alerts=alerts.Alerts(url_env, str(self._state.run_name)) if url_env else None,
            on_incident=self._on_incident,
        )
        reporter.summarize = self._summary
        reporter.before_halt, reporter.after_halt = self._before_halt, self._after_halt
        return reporter

    def _summary(self) -> RunSummary:
        budgets, memory, lr = self._policy.budgets, self._recovery.memory, self._recovery.lr
        self._facts.good_steps, self._facts.tried = budgets.steps_taken, self._counts.recent_rollbacks
        self._facts.lowered_rate = lr.cap if lr.cap < math.inf else None
        self._facts.is_lr_cleared = memory.is_lr_cleared
        checkpoint = self._recovery.points.last_good_checkpoint(settled=memory.is_diverged)
        lost = budgets.skipped_total, budgets.dropped_rows_total, memory.undone_steps
        dataset = self._samples.description if self._samples else None
        path, now = checkpoint.path if checkpoint else None, clock(self._state)
        return RunSummary(self._facts, path, *lost, memory.is_diverged, dataset, self._guard_state.work.lost, now)

    def _before_halt(self) -> None:
        self._facts.bad_buffers = next(filter(None, self._ranks.gather(bad_unsaved_buffers(self._state.model))), [])

    def _after_halt(self) -> None:
        if hasattr(self, "fit"):
            self.fit.checkpoints.finish_uploads(self._ranks, self.reporter)

    def before_load(self, state: State, logger: Logger) -> None:
        self._asked_rates = _rates(state)

    def after_load(self, state: State, logger: Logger) -> None:
        if self._policy.budgets.steps and not int(state.timestamp.batch):
            self._stored.forget()  # a run that does not load the clock is a new one
        if self._bias_use.is_in_use and not has_balancer(state):
            self._notices.add(
                "bias_lost",
                "the checkpoint was trained with an expert bias, and this run has none, so its routers now choose "
                "other experts. Add moe_balancer: {} to the callbacks, which moves the bias into the weights",
            )
        self._bias_use.is_in_use = False
        if not self._options.rollback.keep_cut:
            self._recovery.lr.set_cut()
            self._recovery.memory.cut_before = [1.0, math.inf]
        for asked, loaded in zip(self._asked_rates, _rates(state), strict=False):
            if not loaded or asked == loaded:
                continue
            self._notices.add(
                "rate_overridden",
                f"the checkpoint's learning rate, {loaded:g}, has overridden the configured {asked:g}. To train at "
                f"{asked:g}, put lr back and set loss_guard.lr_scale: {asked / loaded:.4g}",
            )

    def fit_start(self, state: State, logger: Logger) -> None:
        self._release()
        trainer = composer_library.running_trainer(state)
        require_routing_counts(state)
        self._algorithm.inject(state)
        reporter = self.reporter
        loaded = loaded_path(state)
        loader = composer_library.BatchFeed(trainer).loader
        if self._samples is None or self._samples.loader is not loader:
            self._samples = Samples(loader)
        is_resumed = self._is_first_fit and loaded is not None and int(state.timestamp.batch) > 0
        self._is_first_fit = False
        self.fit = Fit(
            trainer, self._ranks, self._guard_state, self._samples, reporter, self._notices, self._patches, is_resumed
        )
        self._note_facts(loaded)
        rolls_back_from = None
        if self._options.rollback.max_rollbacks:
            rolls_back_from = self.fit.snapshots.allocate(self._options.rollback.snapshots)
        reporter.note(describe_options(self._options, rolls_back_from, reporter.places))
        self._mention_tokens()
        reporter.begin_fit()
        self.fit.begin(loaded)

    def _note_facts(self, loaded: str | None) -> None:
        facts, train_state = self._facts, self.fit.train_state
        facts.loaded, facts.precision = loaded, self._state.precision.value
        facts.has_float16_weights = any(x.dtype is torch.float16 and x.requires_grad for x in train_state.parameters())
        facts.eps = min((x["eps"] for x in train_state.groups if isinstance(x.get("eps"), float)), default=None)

    def _mention_tokens(self) -> None:
        tokens = self.fit.tokens
        size, rows = tokens.vocabulary.tokenizer_size or 0, tokens.vocabulary.inputs
        if size > rows > 0 and self._options.tokens.action != "ignore":
            self.reporter.note(
                f"the tokenizer has {size} tokens and the embedding only {rows} rows, so some text will give ids "
                "that the model cannot index"
            )
        if tokens.is_blind:
            self.reporter.note(
                "token ids are not checked inside a compiled custom model. Set tokens.vocab_size to check them"
            )

    def fit_end(self, state: State, logger: Logger) -> None:
        self.fit.verifier.end_fit()
        self._release()
        self.reporter.end("finished")
        if self._recovery.memory.is_diverged:
            checkpoint = self._summary().last_good_checkpoint
            self.reporter.note(f"the run has ended diverged. Last good checkpoint: {checkpoint or 'none'}")

    def _fit_failed(self, error: BaseException) -> None:
        self._release()
        if "reporter" in vars(self):  # making one takes a collective, and the error may be this rank's alone
            self.reporter.fail(error)

    def _release(self) -> None:
        self._patches.close()
        self._until_next_event.close()
        vars(self).pop("fit", None)

    def close(self, state: State, logger: Logger) -> None:
        self._release()
        if "reporter" in vars(self):
            self.reporter.close()

    def after_dataloader(self, state: State, logger: Logger) -> None:
        self.fit.after_dataloader()

    def before_forward(self, state: State, logger: Logger) -> None:
        self.fit.passes.before_forward()

    def before_loss(self, state: State, logger: Logger) -> None:
        self.fit.before_loss()

    def before_backward(self, state: State, logger: Logger) -> None:
        self.fit.before_backward()

    def batch_end(self, state: State, logger: Logger) -> None:
        self.fit.end_batch()

    def eval_start(self, state: State, logger: Logger) -> None:
        self._until_next_event.close()
        self.evaluation = GuardedEvaluation(state, self._ranks, self._options, self.reporter)

    def eval_batch_start(self, state: State, logger: Logger) -> None:
        self.evaluation.begin_batch()

    def eval_before_forward(self, state: State, logger: Logger) -> None:
        self.evaluation.before_forward(self._until_next_event)

    def eval_after_forward(self, state: State, logger: Logger) -> None:
        megablocks.clear_router_logits()
        self.evaluation.after_forward(self._until_next_event)

    def eval_end(self, state: State, logger: Logger) -> None:
        report_or_halt(self.reporter, self.evaluation.end())
