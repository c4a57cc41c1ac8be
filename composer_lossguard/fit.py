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

from composer_lossguard.data.samples import Samples
from composer_lossguard.errors import InputError, SetupError
from composer_lossguard.hosts import composer as host
from composer_lossguard.hosts import megablocks
from composer_lossguard.hosts.algorithms import expert_biases
from composer_lossguard.hosts.ranks import Ranks
from composer_lossguard.hosts.savers import CheckpointReader, find_savers
from composer_lossguard.hosts.torch import is_compiled
from composer_lossguard.hosts.train_state import TrainState
from composer_lossguard.moe.losses import MoETerms
from composer_lossguard.moe.routers import find_routers
from composer_lossguard.monitors.base import MonitoredRun
from composer_lossguard.monitors.runner import Monitors
from composer_lossguard.monitors.signs import Signs
from composer_lossguard.monitors.spike_rows import SpikeRows
from composer_lossguard.monitors.stability import Stability
from composer_lossguard.recovery.checkpoint_loader import CheckpointLoader
from composer_lossguard.recovery.edits import EditDetector
from composer_lossguard.recovery.machine import RecoveryMachine
from composer_lossguard.recovery.manager import RecoveryManager
from composer_lossguard.recovery.probed_weights import Probes
from composer_lossguard.recovery.replay import Replayer
from composer_lossguard.recovery.retry import StepRetry
from composer_lossguard.recovery.row_independence import RowIndependence
from composer_lossguard.recovery.snapshots import Snapshots
from composer_lossguard.recovery.verifier import StateVerifier
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.console import Notices
from composer_lossguard.reporting.lost_work import LostWork
from composer_lossguard.reporting.reporter import IncidentReporter
from composer_lossguard.step.attempt import Step
from composer_lossguard.step.checkpoints import CheckpointKeeper
from composer_lossguard.step.clipping import share_gradient_pass
from composer_lossguard.step.extra_pass import ExtraPasses
from composer_lossguard.step.gradients import GradientCheck
from composer_lossguard.step.judge import Judge
from composer_lossguard.step.loss_repair import MicrobatchRepair
from composer_lossguard.step.passes import Passes
from composer_lossguard.step.policy import StepPolicy
from composer_lossguard.step.probe import Probe
from composer_lossguard.step.rows import name_rows, unwanted_rows
from composer_lossguard.step.setup import adapt_kill_loss_spike, run_length
from composer_lossguard.step.state_check import StateCheck
from composer_lossguard.step.step import GuardedStep, StepExtension, report_or_halt
from composer_lossguard.step.tokens import TokenCheck
from composer_lossguard.step.undo import StepUndo
from composer_lossguard.step.violations import Violations
from composer_lossguard.utils.batches import checksum
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.stored import Stored


@dataclass(frozen=True)
class GuardState:
    """What outlives a fit, and goes into checkpoints."""

    policy: StepPolicy
    signs: Signs
    machine: RecoveryMachine
    monitors: dict[str, Stored]
    work: LostWork


class Fit:
    """Only the callback calls it. No part is given this object."""

    _next_step: Step

    def __init__(
        self,
        trainer: Trainer,
        ranks: Ranks,
        kept: GuardState,
        samples: Samples,
        reporter: IncidentReporter,
        notices: Notices,
        patches: Patches,
        is_resumed: bool,
    ) -> None:
        state, policy, machine, options = trainer.state, kept.policy, kept.machine, kept.policy.options
        self._trainer, self._state, self._policy, self._machine = trainer, state, policy, machine
        self._samples, self._reporter = samples, reporter
        self.train_state = train_state = TrainState(state, patches)
        feed, compiled, ignore_index = (
            host.BatchFeed(trainer),
            is_compiled(train_state.wrapper),
            options.tokens.ignore_index,
        )
        samples.record(patches)
        self._quarantined = _read_quarantine(options.rows.quarantine, samples, ranks, patches)

        # The step
        moe_terms = MoETerms(train_state.model, options.loss, patches, notices.add)
        self.repair = repair = MicrobatchRepair(
            state,
            options.loss,
            moe_terms,
            patches,
            notices.add,
            lambda error: self.passes.loss_failed(error),
            ignore_index,
        )
        self.tokens = tokens = TokenCheck(train_state.model, options.tokens, feed.is_transformed, compiled)
        vocabulary, edits = tokens.vocabulary, EditDetector(train_state)
        gradients = GradientCheck(train_state, ranks.count, torch.zeros((), dtype=ranks.wide, device=ranks.device))
        with_samples = partial(name_rows, samples, vocabulary, reporter)
        judge = Judge(train_state, ranks, gradients, notices, with_samples, edits.was_edited)
        skips_backward = options.skip_backward and not options.dry_run
        self.passes = passes = Passes(trainer, train_state, ranks, repair, tokens, judge, skips_backward)
        undo, state_check = StepUndo(train_state, patches), StateCheck(train_state, ranks)
        extra_passes = ExtraPasses(train_state, ranks, notices)
        probe = Probe(
            train_state,
            extra_passes,
            feed.prepare,
            repair.total_of,
            lambda batch: tokens.watching(lambda: batch, [], Violations()),
        )
        savers = find_savers(state, trainer.logger)
        self.checkpoints = CheckpointKeeper(savers, machine.points)

        # Recovery
        replayer = Replayer(state, train_state, ranks, passes, extra_passes, undo)
        is_known_by_row = vocabulary.indexes_directly and (vocabulary.has_token_head or bool(vocabulary.classes))
        by_row = False if not feed.splits_by_row else True if is_known_by_row else None
        independence = RowIndependence(ranks, probe, by_row, vocabulary.shifts_labels, ignore_index)
        loader = CheckpointLoader(CheckpointReader(state, trainer.logger, savers), ranks, notices)
        self.snapshots = snapshots = Snapshots(train_state, ranks, loader, expert_biases(state))
        probes = Probes(ranks, probe, replayer, snapshots, policy.curves.trend, feed.split, ignore_index)
        self._recovery = recovery = RecoveryManager(
            train_state,
            ranks,
            policy,
            machine,
            kept.signs,
            probes,
            snapshots,
            edits,
            state_check,
            undo,
            reporter,
            kept.work,
            partial(host.clock, state),
        )

        # The monitors
        gates = {x.gate_name: x.gate for x in find_routers(train_state.model) if x.top_k == 1 and x.normalizes_weights}
        run = MonitoredRun(train_state, ranks, feed, probe, vocabulary, policy.curves.trend, options, is_resumed, gates)
        self._monitors = Monitors(run, kept.monitors)
        self.verifier = StateVerifier(
            train_state,
            ranks,
            policy,
            machine,
            recovery,
            state_check,
            self.checkpoints,
            loader,
            reporter,
            self._batch_now,
        )

        extensions: list[StepExtension] = [
            StepRetry(ranks, policy, passes, replayer, independence, reporter, compiled),
            SpikeRows(ranks, policy.curves, probe, vocabulary.shifts_labels, lambda: state.outputs, with_samples),
        ]
        if options.stability.action != "ignore":
            interval = options.stability.interval
            extensions.append(Stability(trainer, train_state, ranks, policy.curves, kept.signs, interval, reporter))
        self._step = step = GuardedStep(
            train_state, ranks, passes, gradients, state_check, policy, undo, reporter, [*extensions, recovery]
        )

        host.wrap_batch(patches, trainer, self._run_batch)
        host.wrap_attempt(patches, trainer, step.run_closure)
        host.wrap_microbatch(patches, trainer, passes.run_microbatch)
        self.checkpoints.guard(patches, partial(self.verifier.admit_checkpoint, self._monitors.before_save))
        share_gradient_pass(patches, state.algorithms, train_state.parameters, lambda: passes.current)
        adapt_kill_loss_spike(
            patches, state, lambda: None if step.current.findings.evidence.faults else repair.last_total()
        )
        for monitor in (callback for callback in state.callbacks if isinstance(callback, LRMonitor)):
            patches.wrap(monitor, "batch_end", self._with_scaled_lr)

    def _batch_now(self) -> int:
        return int(self._state.timestamp.batch)

    def _with_scaled_lr(self, call: Callable[..., Any], *args: Any) -> None:
        with Patches() as during:
            self._recovery.scale_lr(during)
            call(*args)

    def begin(self, loaded: str | None) -> None:
        self._policy.run_length = run_length(self._state) or math.inf
        self.verifier.begin_fit(loaded)
        report_or_halt(self._reporter, self._monitors.at_start(self._batch_now()))

    def after_dataloader(self) -> None:
        """Check the batch, and give its bad ids stand-ins, before anything else reads it."""
        state, original = self._state, self._state.batch
        state.batch, bad_tokens = self.tokens.replace_bad_ids(original)
        bad_rows = unwanted_rows(
            original, self._quarantined, self._policy.options.rows.repetition, self._samples.padding
        )
        suspects = {Cause.BAD_TOKEN: bad_tokens, Cause.BAD_ROW: bad_rows}
        content = checksum(original) if self._monitors.is_on else 0
        self._next_step = Step(self._batch_now(), int(state.timestamp.epoch), original, state.batch, suspects, content)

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
        self._recovery.count_work(self._step.current)
        self.verifier.end_batch()
        steps_left, lr = self._policy.run_length - self._batch_now(), self._machine.lr.current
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
