"""Answers the state machine's questions about the real weights, with probes."""

import copy
import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from composer_lossguard.data.next_token import label_offset, random_text
from composer_lossguard.extra_passes.probe import Probe
from composer_lossguard.hosts.ranks import Ranks
from composer_lossguard.monitors.signs import thinned
from composer_lossguard.recovery.comparison import Comparison
from composer_lossguard.recovery.replay import Replayer
from composer_lossguard.recovery.snapshots import Snapshots
from composer_lossguard.recovery.states import Blame
from composer_lossguard.recovery.tuning import TUNING
from composer_lossguard.step.attempt import MicrobatchPlan, Step
from composer_lossguard.step.curves import Trend
from composer_lossguard.step.policy import NONFINITE
from composer_lossguard.step.restore_points import RestorePoint

_MOST_BYTES, _BYTES_A_STEP = 1 << 28, 1 << 20
_FEWEST, _MOST = 8, 32
_PURPOSE = "compare the current weights with earlier ones"


@dataclass(frozen=True, eq=False)
class TrainedBatch:
    """The first microbatch of a step, on the host, and its loss in that step."""

    step: int
    microbatch: Any
    loss: Tensor


class ProbeBatches:
    """Many recent ones and ever fewer old ones. Every rank keeps those of the same steps."""

    def __init__(self) -> None:
        self._batches: list[TrainedBatch] = []
        self._capacity, self._stride = _MOST, 1

    def fit_to(self, microbatch_bytes: float) -> None:
        """Images are kept less often, and fewer of them."""
        self._capacity = int(max(_FEWEST, min(_MOST, _MOST_BYTES // max(microbatch_bytes, 1))))
        self._stride = int(min(_MOST, max(1, microbatch_bytes // _BYTES_A_STEP)))

    def is_due(self, step: int) -> bool:
        return step % self._stride == 0

    def add(self, batch: TrainedBatch, pinned_steps: Container[int]) -> None:
        self._batches.append(batch)
        if len(self._batches) > self._capacity + _FEWEST:  # several at once, since thinning takes a while
            kept = thinned(self._batches, lambda x: x.step, self._capacity)
            self._batches = [x for x in self._batches if x in kept or x.step in pinned_steps]

    def between(self, first_step: float, last_step: float) -> list[TrainedBatch]:
        return [batch for batch in self._batches if first_step <= batch.step <= last_step]

    def forget_after(self, step: int) -> None:
        self._batches = self.between(-1, step)


class WeightProbes:
    """The machine's `Probes`, on the real model. Every answer is the same on all ranks."""

    _step: Step

    def __init__(
        self,
        ranks: Ranks,
        probe: Probe,
        replayer: Replayer,
        snapshots: Snapshots,
        trend: Trend,
        split: Callable[[Any], Sequence[Any]],
        ignore_index: int,
    ) -> None:
        self._ranks, self._probe, self._replayer, self._snapshots = ranks, probe, replayer, snapshots
        self._trend, self._ignore_index = trend, ignore_index
        self.batches = ProbeBatches()
        self._current: dict[TrainedBatch, float] = {}
        self._split, self.wants_gap = split, False
        self._loss_before_update: float | None = None

    def before_step(self, step: Step) -> None:
        self._step, self._loss_before_update = step, None
        if self.wants_gap:
            self.wants_gap = False
            self._loss_before_update = (self._losses(self._split(step.batch)[:1]) or [math.nan])[0]

    def gap_before_update(self) -> float | None:
        if self._loss_before_update is None:
            self.wants_gap = True
            return None
        return self._means(self._step.attempt.losses.totals[:1])[0] - self._loss_before_update

    def weights_have_changed(self) -> None:
        self._current.clear()

    def _means(self, values: Sequence[float | Tensor]) -> list[float]:
        sums = self._ranks.sum({str(index): value for index, value in enumerate(values)}) if values else {}
        return [total / self._ranks.count for total in sums.values()]

    def _losses(self, microbatches: Sequence[Any]) -> list[float] | None:
        losses = self._probe.losses(_PURPOSE, microbatches) if microbatches else []
        return None if losses is None else self._means(losses)

    def _earlier_losses(self, point: RestorePoint, microbatches: Sequence[Any]) -> list[float] | None:
        with self._snapshots.borrowed_weights(point) as is_loaded:
            return self._losses(microbatches) if is_loaded else None

    def compare(self, before_step: int, point: RestorePoint | None) -> Comparison | None:
        count = TUNING.microbatches
        old = self.batches.between(-1, before_step - 1)[-count:] or self.batches.between(-1, before_step)[:1]
        new = [x for x in self.batches.between(before_step, math.inf) if x not in old][-count:]
        missing = [batch for batch in old + new if batch not in self._current]
        if not old or (measured := self._losses([batch.microbatch for batch in missing])) is None:
            return None
        self._current.update(zip(missing, measured, strict=True))
        own = self.batches.between(point.step, point.step) if point else []
        trained, current = self._means([x.loss for x in old + new + own]), [self._current[x] for x in old + new]
        at, end = len(old), len(old + new)
        scale = self._trend.loss_unit(sum(trained[:at]) / at) or 1.0
        compared = Comparison(scale, trained[:at], trained[at:end], current[:at], current[at:])
        if point is None:
            return compared
        if (earlier := self._earlier_losses(point, [batch.microbatch for batch in old + new + own])) is None:
            return None
        drift = earlier[-1] - trained[-1] if own and not math.isnan(trained[-1]) else 0.0
        return replace(compared, earlier_old=earlier[:at], earlier_new=earlier[at:end], drift=drift)

    def has_learnt_from(self, first_step: int, last_step: int) -> bool | None:
        batches = [x.microbatch for x in self.batches.between(first_step, last_step - 1)[-TUNING.microbatches :]]
        offsets = [label_offset(batch, self._ignore_index) for batch in batches]
        if self._ranks.total(not batches or None in offsets):
            return None
        pairs = zip(batches, offsets, strict=True)
        shuffled = [random_text(batch, offset or 0, self._ignore_index, seed=0)[0] for batch, offset in pairs]
        if (losses := self._losses(batches + shuffled)) is None:
            return None
        return sum(losses[: len(batches)]) < (1 - TUNING.least_learnt) * sum(losses[len(batches) :])

    def blame_for_nan(self, points: list[RestorePoint]) -> tuple[Blame, RestorePoint | None]:
        step = self._step
        microbatch = step.attempt.plan.microbatches[min(step.attempt.losses.bad_microbatches(), default=0)]
        now = self._losses([microbatch])
        if now and not math.isfinite(now[0]):
            for point in points:
                if (then := self._earlier_losses(point, [microbatch])) and math.isfinite(then[0]):
                    return Blame.WEIGHTS, point
        # Earlier weights fail too, or only the backward pass does. Do these weights get through earlier data?
        if not (trained := self.batches.between(-1, math.inf)):
            return Blame.DATA if now and not math.isfinite(now[0]) and points else Blame.UNKNOWN, None
        earlier = trained[-1].microbatch
        on_earlier = Step(step.number, step.epoch, earlier, earlier, is_scaled=step.is_scaled)
        on_earlier.closure = step.closure
        plan = MicrobatchPlan([copy.deepcopy(earlier)])
        aside = self._replayer.run_aside("tell bad data from bad weights", on_earlier, plan)
        return Blame.DATA if aside and not aside[1].evidence.faults & NONFINITE else Blame.UNKNOWN, None
