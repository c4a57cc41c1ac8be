"""Runs the monitors. A new one is a file in this folder, a line in MONITORS, and its test."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from composer import State

from composer_lossguard.core.loss_repair import MicrobatchRepair
from composer_lossguard.core.loss_terms import Loss
from composer_lossguard.core.records import Step
from composer_lossguard.health.bad_labels import BadLabels
from composer_lossguard.health.bad_model import BadModel
from composer_lossguard.health.balancing_term import BalancingTerm
from composer_lossguard.health.base import Monitor, MonitoredRun, TakenStep
from composer_lossguard.health.broken_resume import BrokenResume
from composer_lossguard.health.duplicate_data import DuplicateData
from composer_lossguard.health.flat_loss import FlatLoss
from composer_lossguard.health.label_leak import LabelLeak
from composer_lossguard.health.not_training import NotTraining
from composer_lossguard.health.replica_drift import ReplicaDrift
from composer_lossguard.health.schedule import Schedule
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.reporting.stored_state import Stored

MONITORS: list[type[Monitor]] = [
    BadLabels,
    BadModel,
    BalancingTerm,
    BrokenResume,
    DuplicateData,
    FlatLoss,
    LabelLeak,
    NotTraining,
    ReplicaDrift,
    Schedule,
]


@dataclass
class Reported(Stored):
    """What has been reported, and is not reported again."""

    reported: list[str] = field(default_factory=list)


def new_memories() -> dict[str, Stored]:
    """The monitors' sections of the stored state."""
    return {"monitors": Reported(), **{monitor.section: monitor.Memory() for monitor in MONITORS}}


class Monitors:
    """For one `fit()`."""

    def __init__(self, run: MonitoredRun, memories: dict[str, Stored]) -> None:
        reported = memories["monitors"]
        assert isinstance(reported, Reported)
        self._run, self._reported = run, reported.reported
        self.is_on = run.options.health.action != "ignore"
        wanted = [monitor for monitor in MONITORS if self.is_on and not run.ignores(monitor.cause.value)]
        self._monitors = [monitor(run, memories[monitor.section]) for monitor in wanted]
        self._count, self._last_lr = 0, math.inf

    def at_start(self, batch: int) -> list[Incident]:
        return self._new([incident for monitor in self._monitors for incident in monitor.at_start()], batch)

    def after_forward(self, outputs: Any) -> None:
        for monitor in self._monitors:
            monitor.after_forward(outputs)

    def before_backward(self, loss: Loss) -> None:
        for monitor in self._monitors:
            monitor.before_backward(loss)

    def release(self) -> None:
        for monitor in self._monitors:
            monitor.release()

    def after_step(
        self, step: Step, state: State, repair: MicrobatchRepair, lr: float, steps_left: float
    ) -> list[Incident]:
        if not (self._monitors and step.decision.is_taken):
            return []
        self._count += 1
        count, is_warming_up, self._last_lr = self._count, lr > self._last_lr, lr
        taken = TakenStep(
            batch=step.batch,
            last_microbatch=step.attempt.plan.microbatches[-1],
            outputs=getattr(state, "outputs", None),
            own_checksum=step.content,
            checksum=step.findings.content,
            number=step.number,
            epoch=step.epoch,
            batch_in_epoch=int(state.timestamp.batch_in_epoch) - 1,
            steps_left=steps_left,
            count=count,
            is_due=count in (1, 10, self._run.window) or count % self._run.options.health.interval == 0,
            terms={key.removeprefix("loss/train/"): value for key, value in state.total_loss_dict.items()},
            trained_terms=repair.trained_terms,
            detached_terms=repair.detached_terms,
            was_in_train_mode=repair.was_in_train_mode,
            grad_norm=step.findings.evidence.grad_norm,
            lr=lr,
            is_warming_up=is_warming_up,
        )
        active = (monitor for monitor in self._monitors if monitor.cause not in self._reported)
        return self._new([incident for monitor in active for incident in monitor.after_step(taken)], step.number)

    def before_save(self) -> None:
        for monitor in self._monitors:
            monitor.before_save()

    def _new(self, found: Iterable[Incident], batch: int) -> list[Incident]:
        new, options = [], self._run.options
        for incident in found:
            key = f"{incident.cause} {incident.details[0].get('reason', '') if incident.details else ''}".strip()
            if key not in self._reported:
                new.append(incident.answered(batch, options.health.action, options.dry_run))
                if incident.cause is not Cause.BROKEN_RESUME:  # each resume is a new one
                    self._reported.append(key)
        return new
