"""`bad_labels`: the end token is never a label, the labels are shifted twice, or padding is trained on."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from composer_lossguard.checks.health.base import Monitor, MonitoredRun, TakenStep
from composer_lossguard.checks.health.setup_rules import Mistake, unlabelled_end_token
from composer_lossguard.libraries.model_heads import end_token_ids
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.utils.batches import token_ids
from composer_lossguard.utils.tensors import numpy_if_on_cpu

_COUNT_NAMES = ("labels", "as_input", "as_next_input", "on_padding", "endings", "labelled_endings")
# Fewer labels than this prove nothing.
_MIN_LABELS = 32
# The labels are already shifted if more than this share of them equal the next position's input,
_SHARE_AS_NEXT_INPUT = 0.9
# and less than this share equal the input at their own position.
_SHARE_AS_INPUT = 0.5
# Padding is trained on if it is more than this share of the labels.
_MAX_PADDING_SHARE = 0.02


class BadLabels(Monitor):
    """Compares labels with inputs in the first batches of a causal language model whose own loss shifts the labels."""

    cause = Cause.BAD_LABELS
    section = "bad_labels"

    def __init__(self, run: MonitoredRun, memory: Any) -> None:
        super().__init__(run, memory)
        vocabulary = run.vocabulary
        # A loss of the user's own may shift and mask as it likes.
        self._is_stock_causal_lm = (
            vocabulary.indexes_directly and vocabulary.shifts_labels and not vocabulary.is_encoder_decoder
        )
        self._end_ids = end_token_ids(run.train_state.model)
        self._padding_id = getattr(vocabulary.tokenizer, "pad_token_id", None)
        if self._padding_id in self._end_ids:
            # The id cannot tell padding from the end of a text, so only the attention mask does.
            self._padding_id = None
        self._counts: Counter[str] = Counter(dict.fromkeys(_COUNT_NAMES, 0))

    def after_step(self, step: TakenStep) -> Iterator[Incident]:
        if step.count > self.run.window:
            return
        if self._is_stock_causal_lm:
            self._add_batch(step.batch)
        # Every rank joins the sum, because a user's hook on one rank can keep that rank from counting.
        if step.is_due and step.count > 1:
            counts = self.run.ranks.sum(self._counts)
            yield from map(self.incident, self._find_mistakes(counts))

    def _add_batch(self, batch: Any) -> None:
        """Add a batch to the counts, if it has one label for each input and leaves the shift to the model."""
        ids = token_ids(batch, "input_ids")
        labels = token_ids(batch, "labels")
        if ids is None or labels is None or "shift_labels" in batch:
            return
        mask = token_ids(batch, "attention_mask")
        if mask is None or mask.shape != ids.shape:
            mask = torch.ones_like(ids)
        if ids.shape == labels.shape and ids.device == labels.device == mask.device:
            counts = self._count(numpy_if_on_cpu(ids), numpy_if_on_cpu(labels), numpy_if_on_cpu(mask))
            self._counts.update(counts)

    def _count(self, ids: Any, labels: Any, mask: Any) -> dict[str, Any]:
        """Return the counts of one batch. The arguments are all numpy arrays, or all tensors on a GPU."""
        is_label = labels != self.run.options.tokens.ignore_index
        is_attended = mask != 0
        is_padding = ~is_attended
        if self._padding_id is not None:
            is_padding |= ids == self._padding_id

        # These two masks have no column for the first position, which nothing precedes.
        follows_label = is_attended[:, 1:] & is_label[:, :-1]
        # The first padding token does not count: labelling it is a way to teach the model to stop.
        is_later_padding = is_padding[:, 1:] & is_padding[:, :-1]

        endings = 0
        labelled_endings = 0
        for end_id in self._end_ids:
            endings += ((ids[:, 1:] == end_id) & follows_label).sum()
            labelled_endings += (labels[:, 1:] == end_id).sum()
        return {
            "labels": is_label[:, :-1].sum(),
            "as_input": (labels == ids)[:, :-1].sum(),
            "as_next_input": (labels[:, :-1] == ids[:, 1:]).sum(),
            "on_padding": (is_label[:, 1:] & is_later_padding).sum(),
            "endings": endings,
            "labelled_endings": labelled_endings,
        }

    def _find_mistakes(self, counts: dict[str, float]) -> Iterator[Mistake]:
        """Yield the mistakes that the counts of all ranks show."""
        labels = counts["labels"]
        if labels < _MIN_LABELS:
            return

        match_next_input = counts["as_next_input"] > _SHARE_AS_NEXT_INPUT * labels
        differ_from_own_input = counts["as_input"] < _SHARE_AS_INPUT * labels
        if match_next_input and differ_from_own_input:
            yield Mistake(
                "shifted twice",
                "the labels are already shifted by one and the model shifts them again, so it learns to predict the "
                "token after next",
                "Give the model labels that line up with input_ids.",
            )

        if counts["on_padding"] > _MAX_PADDING_SHARE * labels:
            yield Mistake(
                "padding",
                f"{counts['on_padding'] / labels:.0%} of the labels are padding",
                f"Set the labels of padding to {self.run.options.tokens.ignore_index}.",
            )

        mistake = unlabelled_end_token(int(counts["endings"]), int(counts["labelled_endings"]))
        if mistake is not None:
            yield mistake
