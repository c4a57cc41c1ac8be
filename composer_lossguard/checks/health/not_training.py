"""`not_training`: a trainable weight that is not in the optimizer, gets no gradient, or does not move."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from composer_lossguard.checks.health.base import Monitor, MonitoredRun, TakenStep
from composer_lossguard.checks.health.weight_progress import ProgressTracker, WeightProgress
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.utils.text import listed

_NOT_IN_OPTIMIZER = "not in the optimizer"
_NO_GRADIENT = "no gradient"
_ROUNDED_AWAY = "an update that its type rounds away"
_NO_UPDATE = "no update"
_ZERO_LR = "no update, because the learning rate is 0"
_ADVICE = {
    _NOT_IN_OPTIMIZER: "Add these weights to the optimizer, or freeze them. Build it after any change to the model.",
    _NO_GRADIENT: "Look for a detach and for reentrant activation checkpointing, or freeze these weights.",
    _ROUNDED_AWAY: "Keep the trained weights in float32, and use precision: amp_bf16.",
    _NO_UPDATE: "Check that the optimizer steps these weights, and that no callback writes them back.",
    _ZERO_LR: "Check optimizer.lr and the scheduler.",
}
# A low-precision weight loses its updates if no more than this share of the values that have a gradient has moved.
_MIN_MOVED_SHARE = 0.1


class NotTraining(Monitor):
    """Each rank follows its own share of the weights. Only the weights that some rank suspects are gathered."""

    cause = Cause.NOT_TRAINING
    section = "not_training"

    def __init__(self, run: MonitoredRun, memory: Any) -> None:
        super().__init__(run, memory)
        self._tracker = ProgressTracker(run.train_state)
        self._patience = 3 * run.window // 4
        """The number of steps without a gradient after which a weight has stopped training."""
        self._has_checked_updates = False

    def after_step(self, step: TakenStep) -> Iterator[Incident]:
        self._tracker.after_step()
        if not step.is_due:
            return
        local_progress = self._local_progress(step)
        if local_progress is None:
            return
        for reason, names in self._untrained_weights(local_progress, step).items():
            yield self._incident(reason, names)

    def _local_progress(self, step: TakenStep) -> dict[str, WeightProgress] | None:
        """Return the progress of this rank's weights, or None on every rank if there is nothing to judge.

        Whether the weights have moved is measured once, when the first window and the warm-up are both over.
        Apart from that, they are judged after the window only if one of them has stopped getting gradients.
        """
        window = self.run.window
        if not self._has_checked_updates and step.count >= window and not step.is_warming_up:
            self._has_checked_updates = True
            return self._tracker.final_report()
        if step.count <= window:
            return self._tracker.report()
        has_stopped_weight = self._tracker.most_steps_without_gradient >= self._patience
        if self.run.ranks.total(has_stopped_weight):
            return self._tracker.report()
        return None

    def _untrained_weights(self, local_progress: dict[str, WeightProgress], step: TakenStep) -> dict[str, list[str]]:
        """Return the names of the weights that do not train, by reason. The result is the same on every rank."""
        ranks = self.run.ranks
        local_suspects = set()
        for name, progress in local_progress.items():
            if self._reason(name, [progress], step) is not None and not self.run.ignores(name):
                local_suspects.add(name)
        suspects_by_rank = ranks.gather(local_suspects)
        suspects = sorted(set().union(*suspects_by_rank))
        if not suspects:
            return {}

        progress_of_suspects = {name: local_progress[name] for name in suspects if name in local_progress}
        progress_by_rank = ranks.gather(progress_of_suspects)
        names_by_reason = defaultdict(list)
        for name in suspects:
            shards = [rank_progress[name] for rank_progress in progress_by_rank if name in rank_progress]
            reason = self._reason(name, shards, step)
            if reason is not None:
                names_by_reason[reason].append(name)
        return names_by_reason

    def _reason(self, name: str, shards: Sequence[WeightProgress], step: TakenStep) -> str | None:
        """Return why a weight does not train, or None if it does. `shards` has an entry for each rank that holds it."""
        had_gradient = any(shard.had_gradient for shard in shards)
        if not any(shard.is_in_optimizer for shard in shards):
            if had_gradient:
                return _NOT_IN_OPTIMIZER
            # A weight with no gradient either, such as a teacher's, was left out on purpose.
            return None

        never_had_gradient = step.count >= self.run.window and not had_gradient
        has_lost_gradient = all(shard.steps_without_gradient >= self._patience for shard in shards)
        if never_had_gradient or has_lost_gradient:
            if self._may_be_unused(name) or not shards[0].has_lr:
                return None
            return _NO_GRADIENT

        if step.is_warming_up:
            return None
        return _reason_for_no_update(shards)

    def _may_be_unused(self, name: str) -> bool:
        """Return whether the weight may rightly have no gradient: it is an expert's, or DDP is set to allow that."""
        allows_unused = getattr(self.run.train_state.wrapper, "find_unused_parameters", False)
        return allows_unused or "expert" in name.lower()

    def _incident(self, reason: str, names: list[str]) -> Incident:
        """Return one incident for all the weights. Those whose names differ only in a layer number share a detail."""
        names_by_pattern = defaultdict(list)
        for name in names:
            pattern = re.sub(r"\.\d+\.", ".*.", name)
            names_by_pattern[pattern].append(name)

        labels = []
        details = []
        for pattern, matching in names_by_pattern.items():
            label = matching[0] if len(matching) == 1 else pattern
            labels.append(label)
            details.append({"parameter": label, "count": len(matching), "reason": reason})
        text = f"{len(names)} parameters do not train ({reason}): {listed(labels)}"
        return Incident(self.cause, text, details=details, advice=_ADVICE[reason])


def _reason_for_no_update(shards: Sequence[WeightProgress]) -> str | None:
    """Return why a weight that gets gradients stays where it began, or None if it moves."""
    with_gradient = sum(shard.values_with_gradient for shard in shards)
    moved = sum(shard.values_moved for shard in shards)
    if with_gradient == 0:
        return None

    has_lr = shards[0].has_lr
    if shards[0].is_low_precision and has_lr:
        if moved <= _MIN_MOVED_SHARE * with_gradient:
            return _ROUNDED_AWAY
        return None
    if moved > 0:
        return None
    if has_lr:
        return _NO_UPDATE
    return _ZERO_LR
