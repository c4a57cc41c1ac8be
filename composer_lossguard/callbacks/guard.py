"""The `loss_guard` callback. It holds the stored state and the log, and passes Composer's events to the core.

llm-foundry imports every registered callback, also on a torch that is too old for this one. So the modules that
need a recent torch are imported only after the versions have been checked.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from composer import Event, Logger, State

from composer_lossguard.callbacks.base import PluginCallback
from composer_lossguard.errors import OptionError, SetupError
from composer_lossguard.libraries import megablocks
from composer_lossguard.libraries.algorithms import LossGuardAlgorithm, run_last
from composer_lossguard.libraries.composer import BatchFeed, EventHandlers, load_arguments, on_failure, running_trainer
from composer_lossguard.libraries.ranks import ranks_of
from composer_lossguard.libraries.versions import require_guard_versions
from composer_lossguard.options.sections import GuardOptions
from composer_lossguard.options.values import parse_options
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.console import Notices, describe_options
from composer_lossguard.reporting.facts import Facts
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.reporting.lost_work import LostWork
from composer_lossguard.reporting.reporter import IncidentCounts, IncidentReporter, RunSummary
from composer_lossguard.reporting.stored_state import StoredState
from composer_lossguard.step.budgets import Budgets
from composer_lossguard.step.eval_feature import EvalFeature, EvalRun
from composer_lossguard.step.policy import StepPolicy
from composer_lossguard.step.restore_points import RestorePoints
from composer_lossguard.step.setup import base_rates, require_guardable, require_routing_counts
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.tensors import tensors_in

if TYPE_CHECKING:
    from composer_lossguard.step.feature import Run
    from composer_lossguard.step.guarded_step import GuardedStep


class LossGuard(PluginCallback):
    """Repairs the loss, judges each step, and acts on every rank alike. `loss_guard` in YAML.

    A bad option raises OptionError here, a setup that cannot be guarded raises SetupError before the first step,
    and a halt raises TrainingHalted on every rank. docs/reference.md lists the keys of each section.

    Args:
        preset (str): `minimal` runs the core alone. `unattended` adds replay, row drops, clipping and rollbacks.
        action (str): What a non-finite step gets: `skip` or `raise`. `warn` makes the whole guard a dry run.
        max_consecutive_skips (int): One more skip in a row than this, and the run rolls back or halts.
        max_skip_fraction (float), skip_window (int): The same limit, as a share of so many batches.
        min_loss_scale (float): Under fp16, the run halts when the loss scale would fall below this.
        skip_backward (bool): Leave out the backward passes of a lost step, at one all-reduce per microbatch.
        replay (str): Whether a bad step is run again, to `diagnose` it or to `retry` it.
        lr_scale (float): Multiplies the learning rate, in a resumed run too.
        loss, tokens, rows, spikes, divergence, stability, health, eval (dict): One section for each check.
        rollback, saved_batches, alerts (dict): Sections for recovery and for what is kept and sent.
        folder (str): Where incidents and the history are written.
        show_text (bool): Quote a bad row's text in incidents, wherever those go.
        on_incident (callable): Is called on rank 0 with each record.
    """

    yaml_name = "loss_guard"

    def __init__(self, *, on_incident: Callable[[dict[str, Any]], object] | None = None, **options: Any) -> None:
        self.options = parse_options(GuardOptions, "loss_guard", options)
        if on_incident is not None and not callable(on_incident):
            raise OptionError("loss_guard: 'on_incident' accepts a Python function. In YAML, use alerts.url_env")
        self._on_incident = on_incident

    def _set_up(self, state: State, logger: Logger) -> None:
        require_guard_versions("loss_guard")
        require_guardable(state, self.options)
        self._state = state
        self._logger = logger
        self._ranks = ranks_of(state)
        self._notices = Notices(self._ranks.rank)
        self._reporter: IncidentReporter | None = None
        self._summary = RunSummary(Facts(options=_as_json(self.options)))

        self._stored = StoredState("loss_guard")
        self._budgets = self._stored.section("budgets", Budgets)
        self._points = self._stored.section("restore_points", RestorePoints)
        self._counts = self._stored.section("records", IncidentCounts)
        self._work = self._stored.section("work", LostWork)
        self._policy = StepPolicy(self.options, self._budgets)

        self._configured_rates: list[float] = []
        self._load_arguments: dict[str, Any] = {}
        self._has_loaded_own_checkpoint = False
        self._is_first_fit = True
        self._across_fits: dict[str, Any] = {}
        self._fit_patches = Patches()
        self._step: GuardedStep | None = None
        self._eval_patches = Patches()
        self._eval_features: list[EvalFeature] = []

        # An algorithm gets these events before any other algorithm or callback does.
        early_handlers = {
            Event.AFTER_LOSS: lambda: self._running_step.passes.after_loss(),
            Event.AFTER_BACKWARD: lambda: self._running_step.passes.after_backward(),
            Event.EVAL_BEFORE_FORWARD: self._eval_patches.close,
            Event.EVAL_AFTER_FORWARD: self._eval_patches.close,
            Event.EVAL_BATCH_END: self._eval_patches.close,
        }
        self._algorithm = LossGuardAlgorithm(early_handlers, self._stored)
        self._algorithm.inject(state)
        on_failure(state, self._fit_failed)

        handlers = {
            Event.INIT: self._repair_checkpointing,
            Event.BEFORE_LOAD: self._before_load,
            Event.AFTER_LOAD: self._after_load,
            Event.FIT_START: self._begin_fit,
            Event.AFTER_DATALOADER: lambda: self._running_step.check_batch(),
            Event.BEFORE_FORWARD: lambda: self._running_step.passes.before_forward(),
            Event.BEFORE_LOSS: lambda: self._running_step.passes.before_loss(),
            Event.BEFORE_BACKWARD: lambda: self._running_step.passes.before_backward(),
            Event.BATCH_END: lambda: self._running_step.end_batch(),
            Event.FIT_END: self._end_fit,
            Event.EVAL_START: self._begin_evaluation,
            Event.EVAL_BATCH_START: self._check_eval_batch,
            Event.EVAL_BEFORE_FORWARD: self._before_eval_forward,
            Event.EVAL_AFTER_FORWARD: self._after_eval_forward,
            Event.EVAL_END: self._end_evaluation,
        }
        self._handlers = EventHandlers(handlers)

    def _handle(self, event: Event, state: State, logger: Logger) -> None:
        self._handlers.run(event)

    def close(self, state: State, logger: Logger) -> None:
        if not self._is_set_up:
            return
        self._release()
        if self._reporter is not None:
            self._reporter.close()

    # Loading and fitting

    def _repair_checkpointing(self) -> None:
        """Keep activation checkpointing from cutting a router's loss term off the graph. A dry run changes nothing."""
        from composer_lossguard.moe.checkpointing import avoid_reentrant_checkpointing

        if self.options.dry_run:
            return
        change = avoid_reentrant_checkpointing(self._state, self.options.loss)
        if change is not None:
            self._notices.say_agreed("reentrant", change)

    def _before_load(self) -> None:
        self._configured_rates = base_rates(self._state)
        self._load_arguments = load_arguments(self._state)

    def _after_load(self) -> None:
        """Reset the stored state for a new run, and warn of settings that the load has overridden."""
        from composer_lossguard.libraries.savers import has_loaded

        state = self._state
        run_last(self, state)
        is_new_run = int(state.timestamp.batch) == 0
        if is_new_run and self._budgets.steps > 0:
            self._stored.forget()  # The user has loaded a checkpoint without its clock.

        load_path = self._load_arguments.get("load_path")
        self._has_loaded_own_checkpoint = has_loaded(state, load_path)
        if load_path and not self._has_loaded_own_checkpoint:
            self._notices.say_agreed(
                "load_path_overridden",
                f"autoresume has loaded {state.load_path}, and ignores load_path ({load_path}). That is right after a "
                "pre-emption. To start from load_path, set a new save_folder",
            )

        for configured, loaded in zip(self._configured_rates, base_rates(state), strict=False):
            if loaded and loaded != configured:
                self._notices.add(
                    "rate_overridden",
                    f"the checkpoint's learning rate, {loaded:g}, has overridden the configured {configured:g}. To "
                    f"train at {configured:g}, put lr back and set loss_guard.lr_scale: {configured / loaded:.4g}",
                )

    def _begin_fit(self) -> None:
        """Build the core and the features for one call of `fit()`."""
        from composer_lossguard.callbacks.wiring import build_step
        from composer_lossguard.libraries.savers import loaded_path

        state = self._state
        self._release()
        require_routing_counts(state)
        self._algorithm.inject(state)
        run_last(self, state)

        checkpoint_path = loaded_path(state)
        run = self._build_run(checkpoint_path)
        self._step = build_step(run)
        self._stored.drop_unclaimed()
        self._is_first_fit = False

        run.reporter.note(describe_options(self.options, run.summary.facts.rolls_back_from, run.reporter.places))
        run.reporter.begin_fit()
        self._step.begin_fit(checkpoint_path)

    def _build_run(self, checkpoint_path: str | None) -> "Run":
        """Return the `Run` of this fit, and note its facts in the summary."""
        from composer_lossguard.libraries.train_state import TrainState
        from composer_lossguard.step.feature import Run

        state = self._state
        trainer = running_trainer(state)
        train_state = TrainState(state)

        facts = self._summary.facts
        facts.loaded = checkpoint_path
        facts.precision = state.precision.value
        trained_weights = [weight for weight in train_state.parameters() if weight.requires_grad]
        facts.has_float16_weights = any(weight.dtype is torch.float16 for weight in trained_weights)
        facts.eps = min(train_state.eps_values, default=None)

        return Run(
            trainer=trainer,
            train_state=train_state,
            feed=BatchFeed(trainer),
            ranks=self._ranks,
            options=self.options,
            policy=self._policy,
            stored=self._stored,
            across_fits=self._across_fits,
            is_first_fit=self._is_first_fit,
            is_resumed=self._is_first_fit and checkpoint_path is not None and train_state.batch > 0,
            reporter=self.reporter,
            summary=self._summary,
            notices=self._notices,
            patches=self._fit_patches,
        )

    @property
    def _running_step(self) -> "GuardedStep":
        assert self._step is not None, "Composer fires this event only within a fit"
        return self._step

    def _end_fit(self) -> None:
        self._running_step.end_fit()
        self._release()
        summary = self._summarize()
        if summary.is_diverged:
            self.reporter.record_restart_settings(Incident(Cause.DIVERGENCE, ""))
        self.reporter.end("finished")
        if summary.is_diverged:
            checkpoint = summary.last_good_checkpoint or "none"
            self.reporter.note(
                f"the run has ended diverged. Last good checkpoint: {checkpoint}. To restart, see `lossguard report`"
            )

    def _fit_failed(self, error: BaseException) -> None:
        self._release()
        # Do not open a reporter here. That takes a collective, and the error may be this rank's alone.
        if self._reporter is not None:
            self._reporter.fail(error, self.options.show_text)

    def _release(self) -> None:
        """Take back every change to the Trainer and the model."""
        self._fit_patches.close()
        self._eval_patches.close()
        self._step = None

    # Evaluating

    def _begin_evaluation(self) -> None:
        from composer_lossguard.callbacks.wiring import build_eval_checks

        self._eval_patches.close()
        label = str(self._state.dataloader_label)
        run = EvalRun(self._state, self._ranks, self.options, self.reporter, self._notices, label, self._eval_patches)
        self._eval_features = build_eval_checks(run)

    def _check_eval_batch(self) -> None:
        for feature in self._eval_features:
            feature.check_batch()

    def _before_eval_forward(self) -> None:
        for feature in self._eval_features:
            feature.before_forward()

    def _after_eval_forward(self) -> None:
        megablocks.clear_router_logits()
        for feature in self._eval_features:
            feature.after_forward()

    def _end_evaluation(self) -> None:
        """Write the evaluator's metrics to measurements.csv, and report what the features have found."""
        from composer_lossguard.step.step_log import report_or_halt

        state = self._state
        values = {}
        for name, value in tensors_in(state.eval_metric_values):
            if value.numel() == 1:
                values[f"{state.dataloader_label}/{name}"] = float(value)
        self.reporter.measure(int(state.timestamp.batch), "eval", values)
        for feature in self._eval_features:
            report_or_halt(self.reporter, feature.end())

    # The log

    @property
    def reporter(self) -> IncidentReporter:
        """The run's log. The first use opens it, and must come on all ranks, after any checkpoint has been loaded."""
        if self._reporter is None:
            self._reporter = self._open_reporter()
        return self._reporter

    def _open_reporter(self) -> IncidentReporter:
        from composer_lossguard.libraries.saved_checkpoints import saved_checkpoints
        from composer_lossguard.libraries.stores import open_reporter

        options = self.options
        reporter = open_reporter(
            self._state,
            self._logger,
            self._ranks,
            options.folder,
            self._counts,
            sends_batches=options.saved_batches.upload,
            alerts=self._open_alerts(),
            on_incident=self._on_incident,
        )
        reporter.list_checkpoints = partial(saved_checkpoints, self._state, self._logger, self._points.exports)
        reporter.summarize = self._summarize
        reporter.verdict_tags = _tags_of
        reporter.plan_restart = self._plan_restart
        reporter.before_halt = self._note_bad_buffers
        reporter.after_halt = self._finish_uploads
        return reporter

    def _open_alerts(self) -> Any:
        """Return the sender of alerts, or None if they are off. Refuse a URL that rank 0 cannot use."""
        url_env = self.options.alerts.url_env
        if not url_env:
            return None
        from composer_lossguard.reporting import alerts

        problem = self._ranks.broadcast(alerts.problem_with(url_env))
        if problem:
            raise SetupError(problem)
        return alerts.Alerts(url_env, str(self._state.run_name))

    def _summarize(self) -> RunSummary:
        """Bring the core's part of the summary up to date, and return it. Each feature updates its own part."""
        from composer_lossguard.libraries.train_state import clock

        summary = self._summary
        summary.skipped_steps = self._budgets.skipped_total
        summary.dropped_rows = self._budgets.dropped_rows_total
        summary.undone_steps = self._budgets.undone_steps
        summary.lost = self._work.lost
        summary.clock = clock(self._state)
        summary.facts.good_steps = self._budgets.steps_taken
        summary.facts.tried = self._counts.recent_rollbacks
        checkpoint = self._points.last_good_checkpoint(must_be_stable=summary.is_diverged)
        summary.last_good_checkpoint = None if checkpoint is None else checkpoint.path
        summary.is_export = checkpoint is not None and not checkpoint.can_be_loaded
        return summary

    def _plan_restart(self, end: Incident) -> dict[str, Any]:
        from composer_lossguard.callbacks.restart_plan import RestartPlanner

        planner = RestartPlanner(
            self._state,
            self._logger,
            self._points,
            self._summarize(),
            self.reporter.causes_seen,
            self._load_arguments,
            self._has_loaded_own_checkpoint,
        )
        return planner.plan(end)

    def _note_bad_buffers(self) -> None:
        """Before a halt, look for non-finite buffers that no checkpoint holds. The halt's advice depends on them."""
        from composer_lossguard.step.state_check import bad_unsaved_buffers

        self._summary.facts.bad_buffers = []
        for names in self._ranks.gather(bad_unsaved_buffers(self._state.model)):
            if names:
                self._summary.facts.bad_buffers = names
                break

    def _finish_uploads(self) -> None:
        if self._step is not None:
            self._step.finish_uploads()


def _tags_of(path: Path) -> dict[str, str]:
    """Return the tags of a run that has ended. Only a run with MLflow or W&B imports the code that judges it."""
    from composer_lossguard.checks.outcome.verdict import tags_of

    return tags_of(path)


def _as_json(options: GuardOptions) -> dict[str, Any]:
    """Return the options as nested dicts that strict JSON can hold, so with inf as a string."""
    text = json.dumps(options.model_dump(warnings=False))
    return json.loads(text, parse_constant=str)
