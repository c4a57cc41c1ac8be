"""Builds the parts that guard one call of `fit()`, hands each what it needs, and connects them to the Trainer."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from composer import Trainer
from composer.callbacks import LRMonitor
from torch import Tensor

from composer_lossguard.core.checkpoints import CheckpointKeeper
from composer_lossguard.core.gradients import GradientCheck, share_gradient_pass
from composer_lossguard.core.guarded_step import GuardedStep, StepExtension, report_or_halt
from composer_lossguard.core.loss_repair import MicrobatchRepair
from composer_lossguard.core.passes import Passes
from composer_lossguard.core.policy import StepPolicy
from composer_lossguard.core.records import Step
from composer_lossguard.core.setup import adapt_kill_loss_spike, run_length
from composer_lossguard.core.state_check import StateCheck
from composer_lossguard.core.undo import StepUndo
from composer_lossguard.core.verdict import Judge
from composer_lossguard.core.verifier import StateVerifier
from composer_lossguard.data.samples import Samples
from composer_lossguard.errors import InputError, LossError, SetupError
from composer_lossguard.extra_passes.probe import Probe
from composer_lossguard.extra_passes.runner import ExtraPasses
from composer_lossguard.health.base import MonitoredRun
from composer_lossguard.health.runner import Monitors
from composer_lossguard.libraries import composer as composer_library
from composer_lossguard.libraries import megablocks
from composer_lossguard.libraries.ranks import Ranks
from composer_lossguard.libraries.savers import CheckpointReader, find_savers
from composer_lossguard.libraries.torch import is_compiled
from composer_lossguard.libraries.train_state import TrainState, clock
from composer_lossguard.moe.expert_parallel import spread_nan_tokens
from composer_lossguard.moe.losses import MoETerms
from composer_lossguard.recovery.manager import RecoveryManager
from composer_lossguard.recovery.rollback import RecoveryState
from composer_lossguard.recovery.snapshots import CheckpointLoader, Snapshots
from composer_lossguard.recovery.weight_probes import WeightProbes
from composer_lossguard.replay.feature import StepRetry
from composer_lossguard.replay.replayer import Replayer
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.console import Notices
from composer_lossguard.reporting.lost_work import LostWork
from composer_lossguard.reporting.reporter import IncidentReporter
from composer_lossguard.reporting.stored_state import Stored
from composer_lossguard.rows.independence import RowIndependence
from composer_lossguard.rows.unwanted import name_rows, unwanted_rows
from composer_lossguard.spikes.rows import SpikeRows
from composer_lossguard.stability.measure import Stability
from composer_lossguard.stability.metrics import StabilityMetrics
from composer_lossguard.tokens.check import TokenCheck
from composer_lossguard.utils.batches import checksum
from composer_lossguard.utils.patching import Patches


@dataclass(frozen=True)
class GuardState:
    """What outlives a fit, and goes into checkpoints."""

    policy: StepPolicy
    signs: StabilityMetrics
    recovery: RecoveryState
    monitors: dict[str, Stored]
    work: LostWork


class Fit:
    """Only the callback calls it. No part is given this object."""

    _next_step: Step

    def __init__(
        self,
        trainer: Trainer,
        ranks: Ranks,
        guard_state: GuardState,
        samples: Samples,
        reporter: IncidentReporter,
        notices: Notices,
        patches: Patches,
        is_resumed: bool,
    ) -> None:
        self._trainer, self._state, self._ranks, self._guard_state = trainer, trainer.state, ranks, guard_state
        self._policy, self._options = guard_state.policy, guard_state.policy.options
        self._samples, self._reporter, self._notices, self._patches = samples, reporter, notices, patches
        self.train_state = TrainState(trainer.state)
        self._feed = composer_library.BatchFeed(trainer)
        self._is_compiled, self._clock = is_compiled(trainer.state.model), clock(trainer.state)
        samples.record(patches)
        self._quarantined = _read_quarantine(self._options.rows.quarantine, samples, ranks, patches)
        self._build_passes()
        retry = self._build_recovery()
        extensions = [retry, *self._build_monitors(is_resumed), self._recovery]
        self._step = GuardedStep(
            self.train_state,
            ranks,
            self.passes,
            self._gradients,
            self._state_check,
            self._policy,
            self._undo,
            reporter,
            extensions,
        )
        self._connect()

    def _build_passes(self) -> None:
        train_state, ranks, options, patches = self.train_state, self._ranks, self._options, self._patches
        announce, ignore_index = self._notices.add, options.tokens.ignore_index

        def fail(error: LossError) -> None:
            self.passes.loss_failed(error)

        spread_nan_tokens(train_state.model, patches)
        moe_terms = MoETerms(self._state, options.loss, patches, announce)
        self.repair = MicrobatchRepair(self._state, options.loss, moe_terms, patches, announce, fail, ignore_index)
        self.tokens = TokenCheck(train_state.model, options.tokens, self._feed.is_transformed, self._is_compiled)
        self._name_rows = partial(name_rows, self._samples, self.tokens.vocabulary, self._reporter)
        self._gradients = GradientCheck(
            train_state, ranks.count, torch.zeros((), dtype=ranks.sum_dtype, device=ranks.device)
        )
        judge = Judge(train_state, ranks, self._gradients, self._notices, self._name_rows)
        skips_backward = options.skip_backward and not options.dry_run
        self.passes = Passes(self._trainer, train_state, ranks, self.repair, self.tokens, judge, skips_backward)
        self._undo, self._state_check = StepUndo(train_state, patches), StateCheck(train_state, ranks)
        self._extra_passes = ExtraPasses(train_state, ranks, self._notices)
        self._probe = Probe(train_state, self._extra_passes, self._feed.prepare, self.repair.compute_total, self.tokens)

    def _build_recovery(self) -> StepRetry:
        state, train_state, ranks = self._state, self.train_state, self._ranks
        policy, stored = self._policy, self._guard_state.recovery
        savers, ignore_index = find_savers(state, self._trainer.logger), self._options.tokens.ignore_index
        self.checkpoints = CheckpointKeeper(savers, stored.points)
        loader = CheckpointLoader(CheckpointReader(state, self._trainer.logger, savers), ranks, self._notices)
        self.snapshots = Snapshots(train_state, ranks, loader)
        self._patches.callback(self.snapshots.release)
        replayer = Replayer(state, train_state, ranks, self.passes, self._extra_passes, self._undo)
        probes = WeightProbes(ranks, self._probe, self.snapshots, self._feed, ignore_index)
        self._recovery = RecoveryManager(
            train_state, policy, stored, probes, self.snapshots, replayer, self._state_check, self._undo, self._reporter
        )
        self.verifier = StateVerifier(
            train_state,
            ranks,
            policy,
            stored.points,
            self._recovery,
            self._state_check,
            self.checkpoints,
            loader,
            self._reporter,
        )
        independence = RowIndependence(
            ranks, self._probe, self.tokens.vocabulary, self._feed.splits_by_row, ignore_index
        )
        return StepRetry(ranks, policy, self.passes, replayer, independence, self._reporter, self._is_compiled)

    def _build_monitors(self, is_resumed: bool) -> list[StepExtension]:
        """Returns those that are a part of the step."""
        train_state, ranks, options, curves = self.train_state, self._ranks, self._options, self._policy.curves
        probe, vocabulary, signs = self._probe, self.tokens.vocabulary, self._guard_state.signs
        run = MonitoredRun(train_state, ranks, self._feed, probe, vocabulary, curves.trend, options, is_resumed)
        self._monitors = Monitors(run, self._guard_state.monitors)
        spike_rows = SpikeRows(
            ranks, curves, probe, vocabulary.shifts_labels, lambda: self._state.outputs, self._name_rows
        )
        if options.stability.action == "ignore":
            return [spike_rows]
        interval = options.stability.interval
        return [spike_rows, Stability(self._trainer, train_state, ranks, curves, signs, interval, self._reporter)]

    def _connect(self) -> None:
        trainer, state, patches = self._trainer, self._state, self._patches
        composer_library.wrap_batch(patches, trainer, self._run_batch)
        composer_library.wrap_attempt(patches, trainer, self._run_closure)
        composer_library.wrap_microbatch(patches, trainer, self.passes.run_microbatch)
        self.checkpoints.guard(patches, partial(self.verifier.admit_checkpoint, self._monitors.before_save))
        share_gradient_pass(patches, state.algorithms, self.train_state.parameters, lambda: self.passes.current)
        adapt_kill_loss_spike(patches, state, self._sound_total)
        for monitor in (callback for callback in state.callbacks if isinstance(callback, LRMonitor)):
            patches.wrap(monitor, "batch_end", self._with_scaled_lr)

    def _sound_total(self) -> Tensor | None:
        return None if self._step.current.findings.evidence.faults else self.repair.last_total()

    def _with_scaled_lr(self, call: Callable[..., Any], *args: Any) -> None:
        with Patches() as during:
            self._recovery.scale_lr(during)
            call(*args)

    def begin(self, loaded: str | None) -> None:
        self._policy.run_length = run_length(self._state) or math.inf
        self.verifier.begin_fit(loaded)
        report_or_halt(self._reporter, self._monitors.at_start(self.train_state.batch))

    def after_dataloader(self) -> None:
        """Check the batch, and replace its bad ids, before anything else reads it."""
        state, original = self._state, self._state.batch
        state.batch, bad_tokens = self.tokens.replace_bad_ids(original)
        bad_rows = unwanted_rows(original, self._quarantined, self._options.rows.repetition, self._samples.padding)
        suspects = {Cause.BAD_TOKEN: bad_tokens, Cause.BAD_ROW: bad_rows}
        content = checksum(original) if self._monitors.is_on else 0
        self._next_step = Step(
            self.train_state.batch, int(state.timestamp.epoch), original, state.batch, suspects, content
        )

    def _run_closure(self, *args: Any, **kwargs: Any) -> Tensor:
        try:
            return self._step.run_closure(*args, **kwargs)
        finally:
            self._monitors.release()

    def before_loss(self) -> None:
        self.repair.before_loss()
        self._monitors.after_forward(self._state.outputs)

    def before_backward(self) -> None:
        loss = self.passes.before_backward()
        self._monitors.before_backward(loss)

    def _run_batch(self, train_batch: Callable[[bool], dict[str, Tensor]], is_scaled: bool) -> dict[str, Tensor]:
        step, state = self._next_step, self._state
        step.batch, step.is_scaled = state.batch, is_scaled
        self._policy.run_length = run_length(state) or math.inf
        losses = self._step.run_batch(step, partial(train_batch, is_scaled))
        if step.decision.action.abandons_step and (size := state.device_train_microbatch_size):
            # The last thing that Composer's own step does, and that a skip jumps over.
            self._trainer.logger.log_metrics({"trainer/device_train_microbatch_size": size})
        return losses

    def end_batch(self) -> None:
        megablocks.clear_routing_counts()
        evidence, before, self._clock = self._step.current.findings.evidence, self._clock, clock(self._state)
        work = [now - then for now, then in zip(self._clock, before, strict=True)]
        self._guard_state.work.count_step(
            work, self._recovery.is_step_kept, evidence.dropped_rows / max(evidence.rows, 1)
        )
        self.verifier.end_batch()
        steps_left, lr = self._policy.run_length - self.train_state.batch, self._guard_state.recovery.lr.current
        found = self._monitors.after_step(self._step.current, self._state, self.repair, lr, steps_left)
        report_or_halt(self._reporter, found)


def _read_quarantine(path: str | None, samples: Samples, ranks: Ranks, patches: Patches) -> set[str]:
    found: set[str] = set()
    if path is None:
        return found
    problem = None
    try:
        found = samples.quarantined(Path(path).expanduser(), patches)
    except InputError as error:
        problem = str(error)
    if problem := next(filter(None, ranks.gather(problem)), None):
        raise SetupError(f"rows.quarantine: {problem}")
    return found
