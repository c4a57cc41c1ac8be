"""`not_training`, by the optimizer's settings: a schedule that has run out, or a decay that erases the weights."""

from collections.abc import Iterator
from typing import Any

from composer_lossguard.monitors.base import Monitor, MonitoredRun, TakenStep
from composer_lossguard.monitors.setup_rules import Mistake, erasing_decay
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Incident

# A warm restart touches 0 for a step, and a schedule may end a little before its run.
_STEPS_AT_ZERO, _SHARE_LEFT = 20, 0.05


class Schedule(Monitor):
    """It reads only numbers that every rank has alike."""

    cause = Cause.NOT_TRAINING

    def __init__(self, run: MonitoredRun, memory: Any) -> None:
        super().__init__(run, memory)
        self._has_had_lr, self._steps_at_zero = run.is_resumed, 0

    def after_step(self, step: TakenStep) -> Iterator[Incident]:
        if step.count == 1:
            yield from map(self.incident, self._decays(step.steps_left))
        self._has_had_lr |= step.lr > 0
        self._steps_at_zero = self._steps_at_zero + 1 if self._has_had_lr and step.lr <= 0 else 0
        if self._steps_at_zero == _STEPS_AT_ZERO and step.steps_left > _SHARE_LEFT * step.number:
            yield self.incident(
                Mistake(
                    "schedule has run out",
                    f"the learning rate has been 0 since batch {step.number + 1 - _STEPS_AT_ZERO}, so the remaining "
                    f"{step.steps_left:.0f} steps will train nothing",
                    "Set scheduler.t_max to the length of the run, or shorten max_duration.",
                )
            )

    def _decays(self, steps: float) -> Iterator[Mistake]:
        for optimizer in self.run.train_state.optimizers:
            if any(kind.__name__.startswith("Decoupled") for kind in type(optimizer).__mro__):
                for group in optimizer.param_groups:
                    lr = float(group.get("initial_lr", group["lr"]))
                    if mistake := erasing_decay(lr, group.get("weight_decay", 0), steps):
                        yield mistake
