"""`broken_resume`: a load that lost the optimizer's state, the weights, or the place in the schedule."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from composer_lossguard.checks.health.base import Monitor, MonitoredRun, TakenStep
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.reporting.stored_state import Stored
from composer_lossguard.utils.tensors import bounds, tensors_in

# The median loss of this many steps after the load is compared with the level before it.
_STEPS_COMPARED = 5
# The loss is too high if it has risen by this share, and by this many times its noise.
_LOSS_RISE = 0.25
_LOSS_RISE_SIGMAS = 4
# The learning rate has jumped if it changes by this share,
_LR_JUMP = 0.25
# and by this many times its last change before the save.
_LR_JUMP_OVER_USUAL = 5


@dataclass
class StateAtSave(Stored):
    """How the run stood at its last save."""

    optimized: int | None = None
    """How many parameters had optimizer state."""
    lrs: list[float] = field(default_factory=list)
    """The schedule's latest two values. The last is for the step after the save."""
    next_batch: int | None = None
    """The step that the last of `lrs` is for."""


class BrokenResume(Monitor):
    """Compares the first steps after a resume with the last ones before it."""

    cause = Cause.BROKEN_RESUME
    section = "broken_resume"
    Memory = StateAtSave

    def __init__(self, run: MonitoredRun, memory: StateAtSave) -> None:
        super().__init__(run, memory)
        self._loss_at_save = run.trend.level
        self._noise_at_save = run.trend.noise
        self._losses: list[float] = []

    def before_save(self) -> None:
        self.memory.optimized = self._count_parameters_with_state()

    def at_start(self) -> Iterator[Incident]:
        if self.run.is_resumed:
            yield from self._check_optimizer_state()

    def after_step(self, step: TakenStep) -> Iterator[Incident]:
        next_lr = self.run.train_state.highest_lr
        # A schedule goes on while steps are skipped, and may rightly have a milestone at the start of an epoch.
        follows_the_save = self.run.is_resumed and step.count == 1 and step.number == self.memory.next_batch
        if follows_the_save and step.batch_in_epoch > 0:
            yield from self._check_learning_rate(next_lr)
        self.memory.lrs = [*self.memory.lrs[-1:], next_lr]
        self.memory.next_batch = step.number + 1

        if self.run.is_resumed and step.count <= _STEPS_COMPARED:
            self._losses.append(step.terms["total"])
            if step.count == _STEPS_COMPARED:
                yield from self._check_loss()

    def _check_optimizer_state(self) -> Iterator[Incident]:
        """Compare the number of parameters that have optimizer state with the number at the save."""
        count = self._count_parameters_with_state()
        saved_count = self.memory.optimized
        if saved_count is None:  # The checkpoint was saved without the guard.
            has_momentum = any(_has_momentum(group) for group in self.run.train_state.groups)
            is_lost = count == 0 and self.run.ranks.total(has_momentum) > 0
            evidence = "though the run has taken steps"
        else:
            is_lost = count < saved_count
            evidence = f"and at the save it had state for {saved_count}"
        if is_lost:
            yield Incident(
                self.cause,
                f"after the load, the optimizer has state for {count} parameters, {evidence}",
                details=[{"part": "optimizer state", "now": count, "before": saved_count}],
                advice="Check load_ignore_keys, and that the optimizer is that of the saved run.",
            )

    def _check_learning_rate(self, own_lr: float) -> Iterator[Incident]:
        """Compare the learning rate with the saved ones. All ranks use rank 0's, so that they report alike."""
        lr, saved_lrs = self.run.ranks.broadcast((own_lr, self.memory.lrs))
        if len(saved_lrs) < 2:
            return
        earlier_lr, saved_lr = saved_lrs
        jump = abs(lr - saved_lr)
        usual_change = abs(saved_lr - earlier_lr)
        if jump > _LR_JUMP * max(lr, saved_lr) and jump > _LR_JUMP_OVER_USUAL * usual_change:
            yield Incident(
                self.cause,
                f"after the load, the learning rate jumped from {saved_lr:.3g} to {lr:.3g}",
                details=[{"part": "learning rate", "now": lr, "before": saved_lr}],
                advice="Check that max_duration and the scheduler are as they were at the save.",
            )

    def _check_loss(self) -> Iterator[Incident]:
        """Compare the median loss of the first steps with the level at the save."""
        loss = median(self._losses)
        loss_unit = self.run.trend.loss_unit(self._loss_at_save)
        allowed_rise = max(_LOSS_RISE * loss_unit, _LOSS_RISE_SIGMAS * self._noise_at_save)
        if loss - self._loss_at_save > allowed_rise:
            yield Incident(
                self.cause,
                f"after the load, the loss is {loss:.4g}, and the run left off at {self._loss_at_save:.4g}",
                details=[{"part": "loss", "now": loss, "before": self._loss_at_save}],
                advice="Check load_ignore_keys, and that the model, tokenizer and data are those of the saved run.",
            )

    def _count_parameters_with_state(self) -> int:
        """Count the parameters whose optimizer state is not all zeros on some rank."""
        states = []
        for optimizer in self.run.train_state.optimizers:
            for group in optimizer.param_groups:
                states += [optimizer.state.get(parameter, {}) for parameter in group["params"]]

        tensors = []
        parameter_indices = []
        for index, state in enumerate(states):
            for key, tensor in tensors_in(state):
                if key != "step":
                    tensors.append(tensor)
                    parameter_indices.append(index)

        with_state = set()
        for index, (low, high) in zip(parameter_indices, bounds(tensors), strict=True):
            if low != 0 or high != 0:
                with_state.add(index)
        with_state_by_rank = self.run.ranks.gather(with_state)
        return len(set().union(*with_state_by_rank))


def _has_momentum(group: dict[str, Any]) -> bool:
    return "betas" in group or bool(group.get("momentum"))
