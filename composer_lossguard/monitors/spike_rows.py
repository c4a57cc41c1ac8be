"""Names the ranks and the rows with the highest loss in a spike."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from composer_lossguard.hosts.composer import TOTAL_KEY
from composer_lossguard.hosts.ranks import Ranks
from composer_lossguard.hosts.transformers import logits_of
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Detail, Incident
from composer_lossguard.step import messages
from composer_lossguard.step.attempt import Step
from composer_lossguard.step.curves import Curves
from composer_lossguard.step.extra_pass import Probe
from composer_lossguard.step.step import StepExtension
from composer_lossguard.utils.batches import token_ids

_ROWS_NAMED, _POSITIONS_AT_ONCE = 3, 256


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
    """Reads the step's own logits. They are the last microbatch's, so a probe runs only if another is worse."""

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

    def after_step(self, step: Step, incidents: list[Incident]) -> list[Incident]:
        spike, ranks = step.decision.loss_spike, self._ranks
        if step.decision.cause is not Cause.SPIKE or spike is None:
            return incidents
        loss = float(step.attempt.logged_losses[TOTAL_KEY])
        halfway = (spike.expected + spike.value) / 2
        own = self._worst_rows(step, loss > halfway) if self._curves.loss.episode_length == 1 else []
        gathered = ranks.gather(((ranks.hostname, loss), own))
        worst = _highest([row for _, rows in gathered for row in rows])
        if worst:  # reading the dataset is left to the ranks whose rows these are
            named = ranks.gather(self._name_rows(step, [row for row in worst if row["rank"] == ranks.rank]))
            worst = _highest([row for rows in named for row in rows])
        losses = [loss for loss, _ in gathered]
        spiking = [rank for rank, (_, loss) in enumerate(losses) if loss > halfway]
        return [*incidents[:-1], messages.with_spiking_rows(incidents[-1], spiking, losses, worst)]

    def _worst_rows(self, step: Step, is_spiking: bool) -> list[Detail]:
        plan, outputs, ranks = step.attempt.plan, self._last_outputs(), self._ranks
        index, last = int(torch.stack(step.attempt.losses.totals).argmax()), len(plan.microbatches) - 1
        logits = logits_of(outputs)
        has_logits = logits is not None and token_ids(step.batch) is not None
        if ranks.total(is_spiking and has_logits and index != last):
            read = self._probe.read(
                "find the rows of a spike",
                [plan.microbatches[index]],
                lambda microbatch, outputs: row_losses(microbatch, outputs, self._shifts_labels),
            )
            losses = read[0] if read else []
        else:
            index, losses = last, self._from_outputs(plan.microbatches[last], outputs)
        place = {"rank": ranks.rank, "host": ranks.hostname}
        rows = dict(zip(plan.rows_of(index), losses, strict=False))
        worst = _highest([{**place, "row": row, "loss": loss} for row, loss in rows.items() if math.isfinite(loss)])
        # A language model does worse than a uniform guess on noise, and hardly ever on text.
        chance = math.log(logits.shape[-1]) if logits is not None and logits.ndim == 3 else math.inf
        return [{**row, "is_at_chance": True} if row["loss"] >= chance else row for row in worst]

    def _from_outputs(self, microbatch: Any, outputs: Any) -> list[float]:
        try:
            return row_losses(microbatch, outputs, self._shifts_labels)
        except torch.OutOfMemoryError:
            return []


def _highest(rows: list[Detail]) -> list[Detail]:
    return sorted(rows, key=lambda row: -row["loss"])[:_ROWS_NAMED]
