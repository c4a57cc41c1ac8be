"""Finds out whether a row can be left out of a batch.

It cannot if the loss ties rows together, as it does the two halves of a preference pair, or a group of samples.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from composer_lossguard.data.vocabulary import Vocabulary
from composer_lossguard.extra_passes.probe import Probe
from composer_lossguard.libraries.ranks import Ranks
from composer_lossguard.utils.batches import take_rows, token_ids

_ROWS_TRIED = 4
# The loss of rows together may miss the mean of their own losses by this share of the spread among those.
_TOLERANCE = 0.05


def adds_up(together: float, alone: Sequence[float], label_counts: Sequence[int]) -> bool:
    """Return whether the loss of some rows together is the sum of their own losses, or their mean by row or label."""
    weighted_sum = sum(loss * count for loss, count in zip(alone, label_counts, strict=True))
    mean_by_label = weighted_sum / (sum(label_counts) or 1)
    tolerance = _TOLERANCE * (max(alone) - min(alone))
    return any(abs(together - expected) < tolerance for expected in (fmean(alone), sum(alone), mean_by_label))


class RowIndependence:
    """Finds out whether the loss treats each row on its own.

    For a library's own models that is certain. Any other model is tested the first time that a row is bad.
    """

    def __init__(
        self, ranks: Ranks, probe: Probe, vocabulary: Vocabulary, splits_by_row: bool, ignore_index: int
    ) -> None:
        self._ranks = ranks
        self._probe = probe
        self._first_label_position = int(vocabulary.shifts_labels)
        self._ignore_index = ignore_index
        self.is_certain = splits_by_row and vocabulary.indexes_labels_directly
        self.answer: bool | None = None
        """Whether the rows are independent, or None until that is known."""
        if self.is_certain:
            self.answer = True
        elif not splits_by_row:
            self.answer = False

    def holds(self, batch: Any, sound_rows: Sequence[int], microbatch_rows: int) -> bool:
        """Return whether the rows are independent, testing `sound_rows` of the batch if that is not known yet.

        Every rank must call it, and all get the same result.
        """
        if self.answer is not None:
            return self.answer
        ranks_with_several_rows = self._ranks.total(microbatch_rows > 1)
        if not ranks_with_several_rows:
            # The run itself puts each row through the model alone.
            return True
        rows = list(sound_rows[: min(_ROWS_TRIED, microbatch_rows)])
        self.answer = self._test(batch, rows)
        return bool(self.answer)

    def _test(self, batch: Any, rows: list[int]) -> bool | None:
        """Compare the loss of the rows together with their losses alone. Return None if no rank has two rows."""
        # Every rank must make the same number of passes, so one with too few rows fills up with row 0.
        filler = [0] * (_ROWS_TRIED - len(rows))
        microbatches = [take_rows(batch, rows or [0])]
        for row in rows + filler:
            microbatches.append(take_rows(batch, [row]))

        # In eval mode, because dropout would keep the losses from adding up.
        losses = self._probe.losses("try rows on their own", microbatches, in_eval_mode=True)
        if losses is None:
            # A loss that ties rows together may not even accept a single row.
            return False

        together, *alone = losses
        can_vote = len(rows) > 1
        votes_against = can_vote and not adds_up(together, alone[: len(rows)], self._label_counts(batch, rows))
        votes = self._ranks.sum({"cast": can_vote, "against": votes_against})
        if not votes["cast"]:
            return None
        return not votes["against"]

    def _label_counts(self, batch: Any, rows: list[int]) -> list[int]:
        """Return the number of labels that count in each row, or 1 for each if the batch has no token labels."""
        labels = token_ids(batch, "labels")
        if labels is None:
            return [1] * len(rows)
        is_counted = labels[rows, self._first_label_position :] != self._ignore_index
        return is_counted.sum(dim=1).tolist()
