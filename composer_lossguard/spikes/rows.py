"""Names the ranks and the rows with the highest loss in a spike."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from composer_lossguard.core import messages
from composer_lossguard.core.guarded_step import StepExtension
from composer_lossguard.core.records import Step
from composer_lossguard.curves.spike_rule import Spike
from composer_lossguard.curves.trend import Curves
from composer_lossguard.extra_passes.probe import Probe
from composer_lossguard.libraries.composer import TOTAL_KEY
from composer_lossguard.libraries.ranks import Ranks
from composer_lossguard.libraries.transformers import logits_of
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import MAX_DETAILS, Detail, Incident
from composer_lossguard.spikes.noisy_batches import NoisyBatches
from composer_lossguard.utils.batches import token_ids

_ROWS_NAMED, _POSITIONS_AT_ONCE = 3, 256
# Each traced step costs a probe and a look into the dataset.
_MOST_STEPS_TRACED = 200


def row_losses(microbatch: Any, outputs: Any, shifted: bool) -> list[float]:
    """From the logits of a language model or a classifier. The model's own `loss()` may need all rows together."""
    logits, labels = logits_of(outputs), microbatch.get("labels") if hasattr(microbatch, "get") else None
    if logits is None or not isinstance(labels, Tensor) or labels.is_floating_point():
        return []
    if logits.shape[:-1] != labels.shape:
        return []
    if labels.ndim == 1:
        logits, labels = logits[:, None], labels[:, None]
    elif shifted:
        logits, labels = logits[:, :-1], labels[:, 1:]
    labels = labels.to(logits.device).long()
    labels = labels.where((labels >= 0) & (labels < logits.shape[-1]), -100)
    return torch.stack([_mean_loss(*row) for row in zip(logits, labels, strict=True)]).tolist()


def _mean_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """In pieces, because a float32 copy of a row's logits might not fit."""
    pieces = zip(logits.split(_POSITIONS_AT_ONCE), labels.split(_POSITIONS_AT_ONCE), strict=True)
    total = torch.stack([functional.cross_entropy(x.float(), y, reduction="sum") for x, y in pieces]).sum()
    return total / (labels != -100).sum().clamp(min=1)


class SpikeRows(StepExtension):
    """Names the worst rows of each spike, and goes on tracing rows for as long as the batches look like noise.

    It reads the step's own logits. They are the last microbatch's, so a probe runs only if another is worse.
    """

    def __init__(
        self,
        ranks: Ranks,
        curves: Curves,
        probe: Probe,
        shifts_labels: bool,
        last_outputs: Callable[[], Any],
        name_rows: Callable[[Step, Sequence[Detail]], list[Detail]],
    ) -> None:
        self._ranks, self._curves, self._probe = ranks, curves, probe
        self._shifts_labels, self._last_outputs, self._name_rows = shifts_labels, last_outputs, name_rows
        self._noisy: NoisyBatches | None = None
        self._ordinary: list[Any] = []
        """The last microbatch of the latest ordinary step, if it held tokens."""

    def after_step(self, step: Step, incidents: list[Incident]) -> list[Incident]:
        decision = step.decision
        if decision.cause is Cause.SPIKE and decision.loss_spike is not None:
            spike = self._with_rows(step, incidents[-1], decision.loss_spike)
            incidents = [*incidents[:-1], spike]
        elif self._noisy is not None:
            if decision.is_taken and step.findings.evidence.loss > self._noisy.high_loss:
                self._trace(step, self._noisy.usual_loss, is_spiking=False)
        elif decision.cause is None and token_ids(step.batch) is not None:
            self._ordinary = list(step.attempt.plan.microbatches[-1:])
        return [*self._sum_up_noise(step), *incidents]

    def _with_rows(self, step: Step, incident: Incident, spike: Spike) -> Incident:
        """Add the ranks and the rows with the highest loss to the spike's incident."""
        loss = float(step.attempt.logged_losses[TOTAL_KEY])
        halfway = (spike.expected + spike.value) / 2
        worst = self._trace(step, spike.expected, is_spiking=loss > halfway)
        losses = self._ranks.gather((self._ranks.hostname, loss))
        spiking = [rank for rank, (_, loss) in enumerate(losses) if loss > halfway]
        return messages.with_spiking_rows(incident, spiking, losses, worst[:_ROWS_NAMED])

    def _trace(self, step: Step, usual_loss: float, is_spiking: bool) -> list[Detail]:
        """Return the worst rows of all ranks with their samples, and count the step as noisy if they are noise."""
        ranks = self._ranks
        gathered = ranks.gather((self._loss_of_guessing(), self._worst_rows(step, is_spiking)))
        worst = _highest([row for _, rows in gathered for row in rows])
        if not worst:
            return []
        # Reading the dataset is left to the ranks whose rows these are.
        named = ranks.gather(self._name_rows(step, [row for row in worst if row["rank"] == ranks.rank]))
        worst = _highest([row for rows in named for row in rows])

        # A language model does worse than a uniform guess on noise, and hardly ever on text, unless it is damaged.
        chance = min(chance for chance, _ in gathered)
        at_chance = [row for row in worst if row["loss"] >= chance]
        high_loss = (usual_loss + chance) / 2
        if at_chance and self._does_well_on_ordinary_data(high_loss):
            for row in at_chance:
                row["is_at_chance"] = True
            self._noisy = self._noisy or NoisyBatches(step.number, step.number, usual_loss, high_loss)
        if at_chance and self._noisy is not None:
            self._noisy.last = step.number
            self._noisy.rows += worst
        return worst

    def _sum_up_noise(self, step: Step) -> list[Incident]:
        """Return the record of the noisy batches once they have ended. A single one has its spike's record."""
        noisy = self._noisy
        if noisy is None or (noisy.last == step.number and noisy.last - noisy.first < _MOST_STEPS_TRACED):
            return []
        self._noisy = None
        return [noisy.as_incident(step.number)] if noisy.last > noisy.first else []

    def _loss_of_guessing(self) -> float:
        logits = logits_of(self._last_outputs())
        return math.log(logits.shape[-1]) if logits is not None and logits.ndim == 3 else math.inf

    def _does_well_on_ordinary_data(self, high_loss: float) -> bool:
        """Probe the weights on a microbatch from before the spike. All ranks get the same answer."""
        if self._ranks.total(not self._ordinary):
            return False
        own = self._probe_rows("tell noise from damaged weights", self._ordinary[0])
        losses = [loss for rows in self._ranks.gather(own) for loss in rows]
        return bool(losses) and fmean(losses) < high_loss

    def _probe_rows(self, purpose: str, microbatch: Any) -> list[float]:
        read = self._probe.read(purpose, [microbatch], partial(row_losses, shifted=self._shifts_labels))
        return read[0] if read else []

    def _worst_rows(self, step: Step, is_spiking: bool) -> list[Detail]:
        plan, outputs, ranks = step.attempt.plan, self._last_outputs(), self._ranks
        index, last = int(torch.stack(step.attempt.losses.totals).argmax()), len(plan.microbatches) - 1
        has_logits = logits_of(outputs) is not None and token_ids(step.batch) is not None
        if ranks.total(is_spiking and has_logits and index != last):
            losses = self._probe_rows("find the rows of a spike", plan.microbatches[index])
        else:
            index, losses = last, self._from_outputs(plan.microbatches[last], outputs)
        place = {"rank": ranks.rank, "host": ranks.hostname}
        rows = dict(zip(plan.rows_of(index), losses, strict=False))
        return _highest([{**place, "row": row, "loss": loss} for row, loss in rows.items() if math.isfinite(loss)])

    def _from_outputs(self, microbatch: Any, outputs: Any) -> list[float]:
        try:
            return row_losses(microbatch, outputs, self._shifts_labels)
        except torch.OutOfMemoryError:
            return []


def _highest(rows: list[Detail]) -> list[Detail]:
    return sorted(rows, key=lambda row: -row["loss"])[:MAX_DETAILS]
