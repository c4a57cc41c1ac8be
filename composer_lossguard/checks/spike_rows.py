"""Names the ranks and the rows with the highest loss in a spike."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from composer_lossguard.checks.curves import CurveTracker
from composer_lossguard.checks.noisy_batches import NoisyBatches
from composer_lossguard.checks.spike_rule import Spike
from composer_lossguard.data.naming import RowNames
from composer_lossguard.data.vocabulary import Vocabulary
from composer_lossguard.libraries.composer import TOTAL_KEY
from composer_lossguard.libraries.model_heads import guessing_loss, logits_of
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import MAX_DETAILS, Detail, Incident, describe_sample
from composer_lossguard.step.check import Check
from composer_lossguard.step.feature import Run
from composer_lossguard.step.probe import Probe
from composer_lossguard.step.records import Step
from composer_lossguard.step.verdict import Verdict
from composer_lossguard.utils.batches import integers, token_ids
from composer_lossguard.utils.text import named_ranks

_ROWS_NAMED = 3
_CHARACTERS_SHOWN = 80
_POSITIONS_AT_ONCE = 256
# The label that torch's cross_entropy ignores.
_IGNORED = -100
# Each step that is searched costs a probe and a look into the dataset.
_MOST_STEPS_TRACED = 200


def row_losses(microbatch: Any, outputs: Any, shifts_labels: bool) -> list[float]:
    """Return each row's loss, from the logits of a language model or a classifier, or nothing for any other model.

    The model's own `loss()` is not used, because it may need all rows together.
    """
    logits = logits_of(outputs)
    labels = integers(microbatch, "labels")
    if logits is None or labels is None or logits.shape[:-1] != labels.shape or logits.numel() == 0:
        return []

    if labels.ndim == 1:  # A classifier has one position in each row.
        logits = logits[:, None]
        labels = labels[:, None]
    elif shifts_labels:
        logits = logits[..., :-1, :]
        labels = labels[..., 1:]
    labels = labels.to(logits.device).long()
    is_valid = (labels >= 0) & (labels < logits.shape[-1])
    labels = labels.where(is_valid, _IGNORED)
    losses = [_mean_loss(row_logits, row_labels) for row_logits, row_labels in zip(logits, labels, strict=True)]
    return torch.stack(losses).tolist()


def _mean_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return one row's cross-entropy. It works in pieces, because a float32 copy of the logits might not fit."""
    logits = logits.flatten(0, -2)
    labels = labels.flatten()
    sums = []
    for start in range(0, max(len(labels), 1), _POSITIONS_AT_ONCE):
        piece = slice(start, start + _POSITIONS_AT_ONCE)
        sums.append(functional.cross_entropy(logits[piece].float(), labels[piece], reduction="sum"))
    label_count = (labels != _IGNORED).sum().clamp(min=1)
    return torch.stack(sums).sum() / label_count


class SpikeRows(Check):
    """Names the worst rows of each spike, and goes on tracing rows for as long as the batches look like noise.

    Composer keeps the logits of a step's last microbatch. A probe runs only if another microbatch had a higher loss.
    """

    def __init__(self, run: Run, tracker: CurveTracker, probe: Probe, names: RowNames, vocabulary: Vocabulary) -> None:
        self._state = run.state
        self._ranks = run.ranks
        self._tracker = tracker
        self._probe = probe
        self._names = names
        self._shifts_labels = vocabulary.shifts_labels
        self._noisy: NoisyBatches | None = None
        self._ordinary_microbatch: Any = None
        """The last microbatch of the latest ordinary step, if it held tokens."""

    def is_due(self, step: Step, verdict: Verdict) -> bool:
        return step.decision.cause is Cause.SPIKE or self._noisy is not None

    def after_step(self, step: Step) -> Iterable[Incident]:
        decision = step.decision
        spike = self._tracker.loss_spike
        if step.incident is not None and decision.cause is Cause.SPIKE and spike is not None:
            step.incident = self._add_rows(step, step.incident, spike)
        elif self._noisy is not None:
            if decision.is_taken and step.verdict.loss > self._noisy.high_loss:
                self._find_worst_rows(step, self._noisy.usual_loss, is_rank_spiking=False)
        elif decision.cause is None and token_ids(step.batch) is not None:
            self._ordinary_microbatch = step.attempt.microbatches[-1].data
        return self._sum_up_noise(step)

    def _add_rows(self, step: Step, incident: Incident, spike: Spike) -> Incident:
        """Return the spike's incident with the ranks and the rows that have the highest loss."""
        own_loss = float(step.attempt.logged_losses[TOTAL_KEY])
        halfway = (spike.expected + spike.value) / 2
        worst_rows = self._find_worst_rows(step, spike.expected, is_rank_spiking=own_loss > halfway)
        own_detail: Detail = {"rank": self._ranks.rank, "host": self._ranks.hostname, "value": own_loss}
        spiking = [detail for detail in self._ranks.gather(own_detail) if detail["value"] > halfway]
        return with_spiking_rows(incident, spiking, self._ranks.count, worst_rows[:_ROWS_NAMED])

    def _find_worst_rows(self, step: Step, usual_loss: float, is_rank_spiking: bool) -> list[Detail]:
        """Return the worst rows of all ranks with their samples, and count the step as noisy if they are noise."""
        ranks = self._ranks
        own_loss_of_guessing = guessing_loss(self._state.outputs)
        own_worst_rows = self._worst_local_rows(step, is_rank_spiking)
        gathered = ranks.gather((own_loss_of_guessing, own_worst_rows))
        worst_rows = _highest(rows for _, rows in gathered)
        if not worst_rows:
            return []
        # Reading the dataset is left to the ranks whose rows these are.
        own_rows = [row for row in worst_rows if row["rank"] == ranks.rank]
        named_rows = self._names.name(step, own_rows, is_fault=False)
        worst_rows = _highest(ranks.gather(named_rows))

        loss_of_guessing = min(loss for loss, _ in gathered)
        self._note_noise(step, worst_rows, usual_loss, loss_of_guessing)
        return worst_rows

    def _note_noise(self, step: Step, worst_rows: list[Detail], usual_loss: float, loss_of_guessing: float) -> None:
        """Mark the rows that are noise, and begin or extend the stretch of noisy batches.

        A row is noise if its loss is no better than a uniform guess's, while the weights do well on ordinary data.
        """
        rows_at_chance = [row for row in worst_rows if row["loss"] >= loss_of_guessing]
        if not rows_at_chance:
            return
        high_loss = (usual_loss + loss_of_guessing) / 2
        if self._does_well_on_ordinary_data(high_loss):
            for row in rows_at_chance:
                row["is_at_chance"] = True
            if self._noisy is None:
                self._noisy = NoisyBatches(step.number, step.number, usual_loss, high_loss)
        if self._noisy is not None:
            self._noisy.last = step.number
            self._noisy.rows += worst_rows

    def _sum_up_noise(self, step: Step) -> list[Incident]:
        """Return the incident of the noisy batches once they have ended, or once too many have been searched."""
        noisy = self._noisy
        if noisy is None:
            return []
        if noisy.last == step.number and noisy.last - noisy.first < _MOST_STEPS_TRACED:
            return []
        self._noisy = None
        if noisy.last == noisy.first:
            return []  # A single batch has its spike's record.
        return [noisy.as_incident(step.number)]

    def _does_well_on_ordinary_data(self, high_loss: float) -> bool:
        """Return whether the loss on a microbatch from before the spike is below `high_loss`. All ranks agree."""
        if self._ranks.total(self._ordinary_microbatch is None) > 0:
            return False
        own_losses = self._probe_rows("tell noise from damaged weights", self._ordinary_microbatch)
        losses = list(chain.from_iterable(self._ranks.gather(own_losses)))
        return bool(losses) and fmean(losses) < high_loss

    def _worst_local_rows(self, step: Step, is_rank_spiking: bool) -> list[Detail]:
        """Return the rows with the highest loss in this rank's worst microbatch, or else in its last."""
        microbatches = step.attempt.microbatches
        worst_index = int(torch.stack(step.attempt.losses.totals).argmax())
        worst = microbatches[worst_index]
        has_logits = logits_of(self._state.outputs) is not None and token_ids(step.batch) is not None
        needs_probe = is_rank_spiking and has_logits and worst is not microbatches[-1]
        if self._ranks.total(needs_probe) > 0:
            microbatch = worst
            losses = self._probe_rows("find the rows of a spike", microbatch.data)
        else:
            microbatch = microbatches[-1]
            losses = self._read_last_outputs(microbatch.data)

        source_rows = self._names.source_rows(step, microbatch)
        if len(source_rows) != len(losses):
            return []  # It is filler, or the losses are not those of the batch's rows.

        details = []
        # A row that the microbatch holds twice counts once.
        loss_by_row = dict(zip(source_rows, losses, strict=True))
        for row, loss in loss_by_row.items():
            if math.isfinite(loss):
                details.append({"rank": self._ranks.rank, "host": self._ranks.hostname, "row": row, "loss": loss})
        return _highest([details])

    def _probe_rows(self, purpose: str, microbatch: Any) -> list[float]:
        results = self._probe.read(purpose, [microbatch], partial(row_losses, shifts_labels=self._shifts_labels))
        if not results:
            return []
        return results[0]

    def _read_last_outputs(self, microbatch: Any) -> list[float]:
        try:
            return row_losses(microbatch, self._state.outputs, self._shifts_labels)
        except torch.OutOfMemoryError:
            return []


def with_spiking_rows(spike: Incident, spiking: Sequence[Detail], rank_count: int, rows: Sequence[Detail]) -> Incident:
    """Return the spike's incident with the ranks whose own loss is high, and the rows with the highest loss."""
    ranks = [detail["rank"] for detail in spiking]
    text = spike.text
    if 0 < len(ranks) < rank_count:
        text += f", mostly on {named_ranks(ranks)}"
    if rows:
        worst = rows[0]
        place = f"row {worst['row']} on rank {worst['rank']}{describe_sample(worst)}"
        text += f"; {place} has the highest loss, {worst['loss']:.4g}"
        if "text" in worst:
            text += f": {worst['text'][:_CHARACTERS_SHOWN]!r}"
    return replace(spike, text=text, ranks=ranks, details=[*spike.details, *rows, *spiking])


def _highest(rows_by_rank: Iterable[list[Detail]]) -> list[Detail]:
    """Return the few rows with the highest loss, the highest first."""
    rows = chain.from_iterable(rows_by_rank)
    return sorted(rows, key=lambda row: -row["loss"])[:MAX_DETAILS]
