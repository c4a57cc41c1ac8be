"""Rows that must not be trained on though the model could, and the loss of each row."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from composer_lossguard.data.fingerprints import real_tokens, row_fingerprints
from composer_lossguard.data.repetition import longest_repeat
from composer_lossguard.hosts.transformers import logits_of
from composer_lossguard.reporting.incidents import Detail
from composer_lossguard.step.violations import Violations
from composer_lossguard.utils.batches import has_rows, row_count, take_rows, token_ids

_POSITIONS_AT_ONCE = 256


def unwanted_rows(batch: Any, quarantined: Container[str], repetition: bool, padding: int | None) -> Violations:
    details: list[Detail] = []
    for row in range(row_count(batch) if token_ids(batch) is not None else 0):
        if quarantined and (listed := [x for x in row_fingerprints(batch, row, padding) if x in quarantined]):
            details.append({"row": row, "problem": "it is in quarantine", "fingerprint": listed[0]})
        elif repetition and (repeat := longest_repeat(real_tokens(batch, row), padding)):
            details.append({"row": row, "problem": f"it {repeat}", "position": repeat.position})
    return Violations(len(details), [lambda: details])


def row_losses(model: Any, microbatch: Any, outputs: Any, ignore_index: int, shifted: bool) -> list[float]:
    """From the logits of a language model, or else from the model's own loss on each row. Empty if neither works."""
    logits, labels, rows = logits_of(outputs), token_ids(microbatch, "labels"), row_count(microbatch)
    if logits is not None and labels is not None and logits.shape[:-1] == labels.shape:
        logits, labels = (logits[:, :-1], labels[:, 1:]) if shifted else (logits, labels)
        labels = labels.long().where((labels >= 0) & (labels < logits.shape[-1]), ignore_index)
        return [_mean_loss(logits[row], labels[row], ignore_index) for row in range(rows)]
    if (
        logits is not None
        and logits.ndim == 2
        and isinstance(outputs, dict)
        and (classes := microbatch.get("labels")) is not None
    ):
        return (
            functional.cross_entropy(logits.float(), classes, reduction="none").tolist()
            if classes.dtype == torch.int64
            else []
        )
    if has_rows(outputs) and has_rows(microbatch) and row_count(outputs) == rows:
        losses = (model.loss(take_rows(outputs, [row]), take_rows(microbatch, [row])) for row in range(rows))
        totals = (x.get("total", sum(x.values())) if isinstance(x, dict) else x for x in losses)
        return [float(total.mean()) for total in totals]
    return []


def _mean_loss(logits: Tensor, labels: Tensor, ignore_index: int) -> float:
    pieces = zip(logits.split(_POSITIONS_AT_ONCE), labels.split(_POSITIONS_AT_ONCE), strict=True)
    total = sum(functional.cross_entropy(x.float(), y, ignore_index=ignore_index, reduction="sum") for x, y in pieces)
    return float(total / (labels != ignore_index).sum().clamp(min=1))
