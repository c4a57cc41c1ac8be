"""Ids and labels that the model cannot index. Only what would really fail is a fault."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from composer_lossguard.core.rank_report import Violations
from composer_lossguard.data.vocabulary import is_known, read_vocabulary
from composer_lossguard.options.sections import TokenOptions
from composer_lossguard.tokens.known import KnownInputs
from composer_lossguard.tokens.lookups import Lookups


class TokenCheck:
    """Checks the batch beforehand where its use is certain, and otherwise watches what the model does with it."""

    def __init__(self, model: nn.Module, options: TokenOptions, is_transformed: bool, is_compiled: bool) -> None:
        self._model, self._options, self.vocabulary = model, options, read_vocabulary(model, options)
        self._known = self.lookups = None
        self.is_blind = False
        if options.action == "ignore":
            return
        if options.vocab_size is not None or (is_known(model) and not is_transformed):
            self._known = KnownInputs(self.vocabulary, options)
        elif is_compiled:  # watching would compile the model anew, and might change its rounding
            self.is_blind = self.vocabulary.inputs > 0
        else:
            self.lookups = Lookups(model, self.vocabulary)

    def replace_bad_ids(self, batch: Any) -> tuple[Any, Violations]:
        if self._known is None:
            return batch, Violations()
        checked, found = self._known.replace_bad_ids(batch)
        if isinstance(found.count, int) and found.count:  # a callback may have resized the embedding
            now = read_vocabulary(self._model, self._options)
            if now.indexes_directly and now != self.vocabulary:
                self.vocabulary, self._known = now, KnownInputs(now, self._options)
                return self._known.replace_bad_ids(batch)
        return checked, found

    def watching(
        self, batch: Callable[[], Any], rows: Sequence[int], found: Violations
    ) -> AbstractContextManager[None]:
        return self.lookups.watching(batch, rows, found) if self.lookups else nullcontext()
