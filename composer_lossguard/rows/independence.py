"""Whether a row can be left out of a batch. The two halves of a preference pair, or a group of samples, cannot."""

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
    """Whether the loss of some rows is the sum or a mean of their own losses."""
    by_label = sum(x * count for x, count in zip(alone, label_counts, strict=True)) / (sum(label_counts) or 1)
    allowed = _TOLERANCE * (max(alone) - min(alone))
    return any(abs(together - combined) < allowed for combined in (fmean(alone), sum(alone), by_label))


class RowIndependence:
    """It is known for a library's own models. Any other is tried once, the first time that a row is bad."""

    def __init__(
        self, ranks: Ranks, probe: Probe, vocabulary: Vocabulary, splits_by_row: bool, ignore_index: int
    ) -> None:
        self._ranks, self._probe = ranks, probe
        self._first_label, self._ignore_index = int(vocabulary.shifts_labels), ignore_index
        self.is_certain = splits_by_row and vocabulary.indexes_labels_directly
        self.answer = self.is_certain or (None if splits_by_row else False)
        """None until it is known."""

    def holds(self, batch: Any, sound_rows: Sequence[int], microbatch_rows: int) -> bool:
        """The same on every rank. A rank with fewer than two sound rows makes the same calls, and has no say."""
        if self.answer is not None:
            return self.answer
        if not self._ranks.total(microbatch_rows > 1):  # the run itself puts each row through alone
            return True
        rows = list(sound_rows[: min(_ROWS_TRIED, microbatch_rows)])
        tried = [rows or [0], *([row] for row in [*rows, *[0] * _ROWS_TRIED][:_ROWS_TRIED])]
        # In eval mode, because dropout would hide the sum.
        losses = self._probe.losses("try rows on their own", [take_rows(batch, x) for x in tried], in_eval_mode=True)
        if losses is None:
            self.answer = False  # Such a loss may not even accept a single row.
            return False
        has_a_say = len(rows) > 1
        does_not = has_a_say and not adds_up(losses[0], losses[1 : 1 + len(rows)], self._label_counts(batch, rows))
        votes = self._ranks.sum({"cast": has_a_say, "against": does_not})
        if votes["cast"]:
            self.answer = not votes["against"]
        return bool(self.answer)

    def _label_counts(self, batch: Any, rows: list[int]) -> list[int]:
        labels = token_ids(batch, "labels")
        if labels is None:
            return [1] * len(rows)
        return (labels[rows, self._first_label :] != self._ignore_index).sum(1).tolist()
