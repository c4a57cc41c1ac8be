"""`broken_resume`: a load that lost the optimizer's state, the weights, or the place in the schedule."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median

from composer_lossguard.monitors.base import Monitor, MonitoredRun, TakenStep
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.reporting.stored_state import Stored
from composer_lossguard.utils.tensors import bounds, tensors_in

_STEPS_COMPARED = 5
_HIGHER_BY, _SIGMAS = 0.25, 4
# The learning rate has jumped if it changes by this share, and by this many times its last change before the save.
_LR_JUMP, _LR_STEPS = 0.25, 5


@dataclass
class LeftOff(Stored):
    """How the run stood at its last save."""

    optimized: int | None = None
    """How many parameters had optimizer state."""
    lrs: list[float] = field(default_factory=list)
    """The schedule's latest two values. The last is for the step after the save."""


class BrokenResume(Monitor):
    """Compares the first steps after a resume with the last ones before it."""

    cause, Memory = Cause.BROKEN_RESUME, LeftOff

    def __init__(self, run: MonitoredRun, memory: LeftOff) -> None:
        super().__init__(run, memory)
        self._level, self._noise = run.trend.level, run.trend.noise
        self._losses: list[float] = []

    def before_save(self) -> None:
        self.memory.optimized = self._count_optimized()

    def at_start(self) -> Iterator[Incident]:
        if not self.run.is_resumed:
            return
        now, saved = self._count_optimized(), self.memory.optimized
        keeps_state = any("betas" in group or group.get("momentum") for group in self.run.train_state.groups)
        if now < saved if saved is not None else keeps_state and not now:
            before = "though the run has taken steps" if saved is None else f"and at the save it had state for {saved}"
            yield Incident(
                self.cause,
                f"after the load, the optimizer has state for {now} parameters, {before}",
                details=[{"part": "optimizer state", "now": now, "before": saved}],
                advice="Check load_ignore_keys, and that the optimizer is that of the saved run.",
            )

    def after_step(self, step: TakenStep) -> Iterator[Incident]:
        lr = max((float(group.get("lr") or 0) for group in self.run.train_state.groups), default=0.0)
        # Schedules may rightly have a milestone at the start of an epoch.
        if self.run.is_resumed and step.count == 1 and step.batch_in_epoch and len(self.memory.lrs) == 2:
            yield from self._jump_to(lr)
        self.memory.lrs = [*self.memory.lrs[-1:], lr]
        if not self.run.is_resumed or step.count > _STEPS_COMPARED:
            return
        self._losses.append(step.terms["total"])
        now = median(self._losses)
        allowed = max(_HIGHER_BY * self.run.trend.loss_unit(self._level), _SIGMAS * self._noise)
        if step.count == _STEPS_COMPARED and now - self._level > allowed:
            yield Incident(
                self.cause,
                f"after the load, the loss is {now:.4g}, and the run left off at {self._level:.4g}",
                details=[{"part": "loss", "now": now, "before": self._level}],
                advice="Check load_ignore_keys, and that the model and the tokenizer are those of the saved run.",
            )

    def _jump_to(self, lr: float) -> Iterator[Incident]:
        earlier, saved = self.memory.lrs
        if abs(lr - saved) > max(_LR_JUMP * max(lr, saved), _LR_STEPS * abs(saved - earlier)):
            yield Incident(
                self.cause,
                f"after the load, the learning rate jumped from {saved:.3g} to {lr:.3g}",
                details=[{"part": "learning rate", "now": lr, "before": saved}],
                advice="A schedule is stretched to max_duration, so check that it and the scheduler are as they were.",
            )

    def _count_optimized(self) -> int:
        """Parameters whose optimizer state is not all zeros on some rank."""
        optimizers = self.run.train_state.optimizers
        states = [x.state.get(p, {}) for x in optimizers for group in x.param_groups for p in group["params"]]
        found = [(at, tensor) for at, state in enumerate(states) for key, tensor in tensors_in(state) if key != "step"]
        extremes = bounds([tensor for _, tensor in found])
        own = {at for (at, _), pair in zip(found, extremes, strict=True) if any(pair)}
        return len(set().union(*self.run.ranks.gather(own)))
