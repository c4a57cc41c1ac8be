"""`bad_labels`: the end token is never a label, the labels are shifted twice, or padding is trained on."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from composer_lossguard.health.base import Monitor, MonitoredRun, TakenStep
from composer_lossguard.health.setup_rules import Mistake, unlabelled_end_token
from composer_lossguard.libraries.transformers import end_token_ids
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.utils.batches import token_ids
from composer_lossguard.utils.tensors import numpy_if_on_cpu

_COUNTED = ("labels", "as_input", "as_next_input", "on_padding", "endings", "labelled_endings")
_ENOUGH_LABELS, _PADDING_SHARE = 32, 0.02


class BadLabels(Monitor):
    """Counts over the first batches of a causal language model whose own loss shifts the labels."""

    cause = Cause.BAD_LABELS
    section = "bad_labels"

    def __init__(self, run: MonitoredRun, memory: Any) -> None:
        super().__init__(run, memory)
        vocabulary = run.vocabulary
        # A loss of the user's own may shift and mask as it likes.
        self._applies = vocabulary.indexes_directly and vocabulary.shifts_labels and not vocabulary.is_encoder_decoder
        self._ends = end_token_ids(run.train_state.model)
        padding = getattr(vocabulary.tokenizer, "pad_token_id", None)
        self._padding = None if padding in self._ends else padding
        self._counts: Counter[str] = Counter(dict.fromkeys(_COUNTED, 0))

    def after_step(self, step: TakenStep) -> Iterator[Incident]:
        if step.count > self.run.window:
            return
        # A rank that does not count still joins the sum: a hook of the user's may be on one rank alone.
        ids, labels, mask = (token_ids(step.batch, key) for key in ("input_ids", "labels", "attention_mask"))
        if self._applies and ids is not None and labels is not None and "shift_labels" not in step.batch:
            mask = mask if mask is not None and mask.shape == ids.shape else torch.ones_like(ids)
            if ids.shape == labels.shape and ids.device == labels.device == mask.device:
                self._counts.update(self._count(*map(numpy_if_on_cpu, (ids, labels, mask))))
        if step.is_due and step.count > 1:
            yield from map(self.incident, self._mistakes(self.run.ranks.sum(self._counts)))

    def _count(self, ids: Any, labels: Any, mask: Any) -> dict[str, Any]:
        is_label, is_real = labels != self.run.options.tokens.ignore_index, mask != 0
        is_padding = ~is_real if self._padding is None else ~is_real | (ids == self._padding)
        follows_label = is_real[:, 1:] & is_label[:, :-1]
        return {
            "labels": is_label[:, :-1].sum(),
            "as_input": (labels == ids)[:, :-1].sum(),
            "as_next_input": (labels[:, :-1] == ids[:, 1:]).sum(),
            # One labelled token after the text is a way to teach the model to stop.
            "on_padding": (is_label[:, 1:] & is_padding[:, 1:] & is_padding[:, :-1]).sum(),
            "endings": sum(((ids[:, 1:] == end) & follows_label).sum() for end in self._ends),
            "labelled_endings": sum((labels[:, 1:] == end).sum() for end in self._ends),
        }

    def _mistakes(self, counts: dict[str, float]) -> Iterator[Mistake]:
        labels = counts["labels"]
        if labels < _ENOUGH_LABELS:
            return
        if counts["as_next_input"] > 0.9 * labels and counts["as_input"] < 0.5 * labels:
            yield Mistake(
                "shifted twice",
                "the loader has shifted the labels by one and the model shifts them again, so it learns to predict "
                "the token after next",
                "Give the model labels that line up with input_ids.",
            )
        if counts["on_padding"] > _PADDING_SHARE * labels:
            yield Mistake(
                "padding",
                f"{counts['on_padding'] / labels:.0%} of the labels are padding, which makes the loss look too low",
                f"Set the labels of padding to {self.run.options.tokens.ignore_index}.",
            )
        if mistake := unlabelled_end_token(int(counts["endings"]), int(counts["labelled_endings"])):
            yield mistake
