"""What `loss_guard` holds for the life of one Trainer, across calls of `fit()` and `eval()`."""

import json
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from composer import Event, Logger, State

from composer_lossguard.errors import SetupError
from composer_lossguard.hosts import composer as host
from composer_lossguard.hosts import megablocks
from composer_lossguard.hosts.algorithms import LossGuardAlgorithm
from composer_lossguard.hosts.savers import loaded_path
from composer_lossguard.options.sections import GuardOptions
from composer_lossguard.reporting import alerts
from composer_lossguard.reporting.advice import Facts
from composer_lossguard.reporting.notices import Notices
from composer_lossguard.reporting.opening import describe_options
from composer_lossguard.reporting.reporter import IncidentCounts, IncidentReporter, RunSummary
from composer_lossguard.reporting.stored_state import StoredState
from composer_lossguard.step.evaluation import GuardedEvaluation
from composer_lossguard.step.fit import Fit
from composer_lossguard.step.policy import Policy
from composer_lossguard.step.recording import open_reporter, ranks_of
from composer_lossguard.step.setup import require_guardable, require_routing_counts
from composer_lossguard.step.state_check import bad_unsaved_buffers
from composer_lossguard.utils.patching import Patches


def _rates(state: State) -> list[float]:
    return [
        float(x.get("initial_lr", x.get("lr")) or 0) for optimizer in state.optimizers for x in optimizer.param_groups
    ]


class Guard:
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
        self._policy, self._tally = Policy(options), IncidentCounts()
        self._notices = Notices(self._ranks.rank)
        self._patches, self._eval_patches = Patches(), Patches()
        self._asked_rates: list[float] = []
        self._facts = Facts(options=json.loads(json.dumps(options.model_dump(warnings=False)), parse_constant=str))
        self._dataset: str | None = None
        handlers = {
            Event.BATCH_START: lambda: self.fit.show_rates(),
            Event.AFTER_LOSS: lambda: self.fit.repair.after_loss(),
            Event.AFTER_BACKWARD: lambda: self.fit.attempts.after_backward(),
            Event.BATCH_END: lambda: self.fit.show_rates(),
        }
        self._algorithm = LossGuardAlgorithm(
            handlers, StoredState("loss_guard", {**self._policy.sections, "records": self._tally})
        )
        self._algorithm.inject(state)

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
            self._tally,
            sends_batches=options.saved_batches.upload,
            alerts=alerts.Alerts(url_env, str(self._state.run_name)) if url_env else None,
            on_incident=self._on_incident,
        )
        reporter.standing, reporter.before_halt = self._standing, self._before_halt
        return reporter

    def _standing(self) -> RunSummary:
        budgets, course = self._policy.budgets, self._policy.course
        self._facts.good_steps, self._facts.tried = budgets.steps_taken, course.logbook.tried
        self._facts.lowered_rate = course.rate.cap if math.isfinite(course.rate.cap) else None
        checkpoint = course.last_good_checkpoint
        lost = budgets.skipped_total, budgets.dropped_rows_total, course.logbook.undone_steps
        return RunSummary(
            self._facts, checkpoint.path if checkpoint else None, *lost, course.logbook.is_diverged, self._dataset
        )

    def _before_halt(self) -> None:
        self._facts.bad_buffers = next(filter(None, self._ranks.gather(bad_unsaved_buffers(self._state.model))), [])
        if hasattr(self, "fit"):
            with self.reporter.only_warning("finish uploading the checkpoints"):
                self.fit.oversight.checkpoints.finish_uploads()

    def before_load(self) -> None:
        self._asked_rates = _rates(self._state)

    def after_load(self) -> None:
        pairs = zip(self._asked_rates, _rates(self._state), strict=False)
        for asked, loaded in [(asked, loaded) for asked, loaded in pairs if asked != loaded and loaded][:1]:
            self._notices.add(
                "rate_overridden",
                f"the checkpoint's learning rate, {loaded:g}, has overridden the configured {asked:g}. To train at "
                f"{asked:g}, put lr back and set loss_guard.lr_scale: {asked / loaded:.4g}",
            )

    def begin_fit(self) -> None:
        self._release()
        state, trainer = self._state, host.running_trainer(self._state)
        require_routing_counts(state)
        self._algorithm.inject(state)
        reporter, loaded = self.reporter, loaded_path(state)
        try:
            host.on_failure(self._patches, trainer, self._fit_failed)
            self.fit = fit = Fit(trainer, self._ranks, self._policy, reporter, self._notices, self._patches)
            self._facts.loaded, self._facts.precision, self._dataset = (
                loaded,
                state.precision.value,
                fit.samples.description,
            )
            trained = [weight for weight in fit.train_state.model.parameters() if weight.requires_grad]
            self._facts.has_float16_weights = any(weight.dtype is torch.float16 for weight in trained)
            self._facts.eps = min(
                (x["eps"] for x in fit.train_state.groups if isinstance(x.get("eps"), float)), default=None
            )
            reporter.note(describe_options(self._options, fit.oversight.reserve_memory(), reporter.places))
            self._mention_tokens()
            reporter.begin_fit()
            fit.oversight.begin_fit(loaded, self._patches)
            fit.health.begin_fit(is_resumed=loaded is not None)
        except BaseException:
            self._fit_failed()
            raise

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

    def end_batch(self) -> None:
        self.fit.rates.release()
        megablocks.clear_routing_counts()
        self.fit.oversight.end_batch()
        self.fit.health.end_batch()

    def end_fit(self) -> None:
        self.fit.oversight.end_fit()
        self._release()
        self.reporter.end("finished")
        if self._policy.course.logbook.is_diverged:
            checkpoint = self._standing().last_good_checkpoint
            self.reporter.note(f"the run has ended diverged. Last good checkpoint: {checkpoint or 'none'}")

    def _fit_failed(self) -> None:
        self._release()
        self.reporter.end("failed")

    def _release(self) -> None:
        self._patches.close()
        self._eval_patches.close()
        vars(self).pop("fit", None)  # it holds the snapshots

    def close(self) -> None:
        self._release()
        if "recorder" in vars(self):
            self.reporter.close()

    def begin_eval(self) -> None:
        self._eval_patches.close()
        self.evaluation = GuardedEvaluation(self._state, self._ranks, self._policy, self.reporter, self._eval_patches)
