"""Reports `not_training` from the optimizer's settings: a schedule that has run out, or too strong a weight decay."""

from collections.abc import Iterator
from typing import Any

from composer_lossguard.checks.health.base import Monitor, MonitoredRun, TakenStep
from composer_lossguard.checks.health.setup_rules import Mistake, erasing_decay
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Incident

# A warm restart touches 0 for a step, so the learning rate must stay there for this many.
_STEPS_AT_ZERO = 20
# A schedule may end a little before its run does. The steps left may be up to this share of the steps so far.
_TOLERATED_SHARE = 0.05


class Schedule(Monitor):
    """Watches the learning rate and the weight decay."""

    cause = Cause.NOT_TRAINING
    section = "schedule"

    def __init__(self, run: MonitoredRun, memory: Any) -> None:
        super().__init__(run, memory)
        # A warm-up begins at 0, which is not the end of the schedule.
        self._lr_was_positive = run.is_resumed
        self._steps_at_zero = 0

    def after_step(self, step: TakenStep) -> Iterator[Incident]:
        if step.count == 1:
            own_mistakes = list(self._check_weight_decay(step.steps_left))
            for mistakes in self.run.ranks.gather(own_mistakes):
                yield from map(self.incident, mistakes)

        if step.lr > 0:
            self._lr_was_positive = True
            self._steps_at_zero = 0
        elif self._lr_was_positive:
            self._steps_at_zero += 1

        has_many_steps_left = step.steps_left > _TOLERATED_SHARE * step.number
        if self._steps_at_zero == _STEPS_AT_ZERO and has_many_steps_left:
            yield self.incident(_schedule_has_run_out(step))

    def _check_weight_decay(self, steps_left: float) -> Iterator[Mistake]:
        """Yield a mistake for each group of a decoupled optimizer whose weight decay would erase the weights."""
        for optimizer in self.run.train_state.optimizers:
            is_decoupled = any(base.__name__.startswith("Decoupled") for base in type(optimizer).__mro__)
            if not is_decoupled:
                continue
            for group in optimizer.param_groups:
                peak_lr = float(group.get("initial_lr", group["lr"]))
                mistake = erasing_decay(peak_lr, group.get("weight_decay", 0), steps_left)
                if mistake is not None:
                    yield mistake


def _schedule_has_run_out(step: TakenStep) -> Mistake:
    first_batch_at_zero = step.number + 1 - _STEPS_AT_ZERO
    return Mistake(
        "schedule has run out",
        f"the learning rate has been 0 since batch {first_batch_at_zero}, and {step.steps_left:.0f} steps remain",
        "If the schedule has ended, set scheduler.t_max to the length of the run, or shorten max_duration.",
    )
