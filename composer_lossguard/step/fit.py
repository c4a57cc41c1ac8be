"""Wires the parts that guard one call of `fit()` to the Trainer."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from composer import Trainer
from torch import Tensor

from composer_lossguard.data.samples import Samples
from composer_lossguard.errors import InputError, SetupError
from composer_lossguard.hosts import composer as host
from composer_lossguard.hosts.ranks import Ranks
from composer_lossguard.hosts.savers import CheckpointReader, find_savers
from composer_lossguard.hosts.torch import is_compiled
from composer_lossguard.hosts.train_state import TrainState
from composer_lossguard.monitors.health import HealthWatch
from composer_lossguard.recovery.lr_scaler import RateScaler
from composer_lossguard.recovery.manager import Oversight
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.notices import Notices
from composer_lossguard.reporting.reporter import IncidentReporter
from composer_lossguard.step.attempt import Step
from composer_lossguard.step.attempts import Attempts
from composer_lossguard.step.clipping import share_gradient_pass
from composer_lossguard.step.gradients import GradientCheck
from composer_lossguard.step.inquiries import Inquiries
from composer_lossguard.step.judge import Judge
from composer_lossguard.step.loop import StepLoop
from composer_lossguard.step.loss_repair import MicrobatchRepair
from composer_lossguard.step.policy import Policy
from composer_lossguard.step.probe import Probe
from composer_lossguard.step.rows import unwanted_rows
from composer_lossguard.step.setup import adapt_kill_loss_spike, run_length
from composer_lossguard.step.telling import Telling
from composer_lossguard.step.tokens import TokenCheck
from composer_lossguard.step.undo import StepUndo
from composer_lossguard.step.violations import Violations
from composer_lossguard.utils.batches import checksum, has_rows
from composer_lossguard.utils.patching import Patches


class Fit:
    step: Step

    def __init__(
        self,
        trainer: Trainer,
        ranks: Ranks,
        policy: Policy,
        reporter: IncidentReporter,
        notices: Notices,
        patches: Patches,
    ) -> None:
        self._trainer, self._state = trainer, trainer.state
        self.ranks, self.policy, self.reporter = ranks, policy, reporter
        state, options = trainer.state, policy.options
        self.train_state = train_state = TrainState.of(state)
        self.feed = host.BatchFeed(trainer)
        self.savers = find_savers(state, trainer.logger)

        self.repair = MicrobatchRepair(
            state,
            options.loss,
            patches,
            notices.add,
            lambda error: self.attempts.loss_failed(error),
            options.tokens.ignore_index,
        )
        self.tokens = TokenCheck(
            train_state.model, options.tokens, self.feed.is_transformed, is_compiled(train_state.wrapper)
        )
        self.gradients = GradientCheck(
            train_state, ranks.count, torch.zeros((), dtype=ranks.wide, device=ranks.device), patches
        )
        self.samples = Samples(self.feed.loader, *self.place_in_data)
        self._quarantined = self._read_quarantine(patches)

        self.undo = StepUndo(train_state, patches)
        self.rates = RateScaler(train_state, options.lr_scale)
        self.probe = Probe(
            train_state,
            ranks,
            self.feed.prepare,
            self.repair.total_of,
            lambda batch: self.tokens.watching(lambda: batch, [], Violations()),
        )
        self.telling = Telling(self)
        judge = Judge(train_state, ranks, self.gradients, notices, self.telling.name_rows)
        self.attempts = Attempts(trainer, train_state, ranks, policy, self.repair, self.tokens, judge, self.undo)
        self.inquiries = Inquiries(self)
        self.oversight = Oversight(self, CheckpointReader(state, trainer.logger, self.savers))
        self.health = HealthWatch(self, state)
        self._loop = StepLoop(self)

        patches.callback(self.rates.release)
        host.wrap_batch(patches, trainer, self._run_step)
        host.wrap_attempt(patches, trainer, lambda *args, **kwargs: self._loop.run_closure(self.step, *args, **kwargs))
        host.wrap_microbatch(patches, trainer, self.attempts.run_microbatch)
        share_gradient_pass(patches, state.algorithms, self.gradients.parameters, lambda: self.attempts.current)
        adapt_kill_loss_spike(
            patches, state, lambda: None if self.step.findings.evidence.faults else self.repair.last_total()
        )

    def _read_quarantine(self, patches: Patches) -> set[str]:
        found: set[str] = set()
        path, problem = self.policy.options.rows.quarantine, None
        if path is None:
            return found
        try:
            found = self.samples.quarantined(Path(path).expanduser(), patches)
        except InputError as error:
            problem = str(error)
        if problem := next(filter(None, self.ranks.gather(problem)), None):
            raise SetupError(f"rows.quarantine: {problem}")
        return found

    @property
    def batch_number(self) -> int:
        return int(self._state.timestamp.batch)

    @property
    def place_in_data(self) -> tuple[int, int]:
        return int(self._state.timestamp.epoch), int(self._state.timestamp.batch_in_epoch)

    @property
    def outputs(self) -> Any:
        return getattr(self._state, "outputs", None)

    def after_dataloader(self) -> None:
        """Observe the batch, and leave out the rows that are known to be bad before any pass."""
        state, policy, rows = self._state, self.policy, self.policy.options.rows
        original = state.batch
        state.batch, bad_tokens = self.tokens.defuse(original)
        is_sifted = self._quarantined or rows.repetition
        bad_rows = (
            unwanted_rows(original, self._quarantined, rows.repetition, self.samples.padding)
            if is_sifted
            else Violations()
        )
        self.step = step = Step(
            self.batch_number, original, state.batch, {Cause.BAD_TOKEN: bad_tokens, Cause.BAD_ROW: bad_rows}
        )
        step.content = checksum(original) if self.health.is_on else 0
        for cause, drops in ((Cause.BAD_TOKEN, policy.drops_bad_tokens), (Cause.BAD_ROW, policy.drops_rows)):
            count = step.suspects[cause].count  # on a GPU it is not known yet
            if (
                drops
                and isinstance(count, int)
                and count
                and has_rows(step.batch)
                and step.leave_out(cause, step.suspects[cause])
            ):
                step.suspects[cause] = Violations()

    def _run_step(self, run: Callable[[bool], dict[str, Tensor]], is_scaled: bool) -> dict[str, Tensor]:
        step, batch = self.step, self._state.batch
        step.is_scaled, step.batch = is_scaled, copy.deepcopy(batch) if self.policy.may_run_again else batch
        self.policy.course.run_length = run_length(self._state)
        return self._loop.run_step(step, run)

    def show_rates(self) -> None:
        """Let other callbacks, such as lr_monitor, see the rates that are really used."""
        self.rates.apply(self.policy.course.rate.factor(self.rates.scheduled()))

    def log_microbatch_size(self) -> None:
        """The last thing that Composer's own step does, and that a skip jumps over."""
        if size := self._state.device_train_microbatch_size:
            self._trainer.logger.log_metrics({"trainer/device_train_microbatch_size": size})
