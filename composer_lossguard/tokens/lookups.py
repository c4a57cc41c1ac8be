"""Watches the indices that really reach a table or a loss, in a model whose code the guard does not know."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from composer_lossguard.core.rank_report import Violations
from composer_lossguard.data.vocabulary import Vocabulary
from composer_lossguard.libraries.torch import is_in_backward, watching_calls
from composer_lossguard.reporting.incidents import Detail
from composer_lossguard.tokens.details import describe_bad_ids
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.tensors import is_plain, numpy_if_on_cpu, tensors_in

_INDEX_TYPES = (torch.int32, torch.int64)
# A column with more values than this outside every table indexes nothing.
_MAX_ODD = 32


class _Passed:
    """What one column of the batch has held without failing."""

    def __init__(self) -> None:
        self.top = self.width = -1
        self.odd: set[int] = set()

    def covers(self, values: np.ndarray) -> bool:
        if len(self.odd) > _MAX_ODD:
            return True
        if values.ndim > 1 and values.shape[-1] > self.width:
            return False
        return self.odd.issuperset(np.unique(values[(values < 0) | (values > self.top)]).tolist())

    def add(self, values: np.ndarray, ceiling: int) -> None:
        is_odd = (values < 0) | (values >= ceiling)
        self.odd.update(np.unique(values[is_odd])[: _MAX_ODD + 1].tolist() if len(self.odd) <= _MAX_ODD else ())
        self.top = max(self.top, int(values[~is_odd].max(initial=-1)))
        self.width = max(self.width, values.shape[-1] if values.ndim > 1 else -1)


def _columns(batch: Any) -> dict[str, Tensor]:
    return {key: x for key, x in tensors_in(batch) if is_plain(x) and not x.is_floating_point() and not x.is_complex()}


class Lookups:
    """Watching slows every operation down, so it is done only for a batch with a value or a length not seen before."""

    def __init__(self, model: nn.Module, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
        self._passed: dict[str, _Passed] = {}
        self.ceiling = 0
        """The largest table or count of classes that has been indexed."""

    def is_new(self, batch: Any) -> bool:
        return any(
            not (column.is_cpu and key in self._passed and self._passed[key].covers(column.numpy()))
            for key, column in _columns(batch).items()
        )

    def has_passed(self, batch: Any) -> None:
        for key, column in _columns(batch).items():
            if column.is_cpu:
                self._passed.setdefault(key, _Passed()).add(column.numpy(), self.ceiling)

    @contextmanager
    def watching(self, batch: Callable[[], Any], rows: Sequence[int], found: Violations) -> Iterator[None]:
        """Bad indices get stand-ins. `rows` are those of the rank's batch that `batch()` holds."""

        def recover(indices: Any, limit: int, ignored: int | None) -> Any:
            if not is_plain(indices) or indices.dtype not in _INDEX_TYPES:
                return indices
            self.ceiling = max(self.ceiling, limit)
            values = numpy_if_on_cpu(indices)
            bad = (values < 0) | (values >= limit)
            bad = bad if ignored is None else bad & (values != ignored)
            if indices.is_cpu and not bad.any():
                return indices
            mask = torch.as_tensor(bad)
            if not is_in_backward():
                describe = partial(self._describe, _columns(batch()), rows, indices, mask, limit, ignored is not None)
                found.add(int(bad.sum()) if indices.is_cpu else mask.sum(), describe)
            return indices.masked_fill(mask, self._vocabulary.stand_in % limit if ignored is None else ignored)

        replace_indices = partial(_replace_indices, recover)

        def recompute(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not is_in_backward():
                return forward(*args, **kwargs)
            with watching_calls(replace_indices):  # a mode does not reach into the backward pass
                return forward(*args, **kwargs)

        with Patches() as patches, watching_calls(replace_indices):
            for table in self._tables:
                patches.wrap(table, "forward", recompute)
            yield

    def _describe(
        self,
        columns: Mapping[str, Tensor],
        rows: Sequence[int],
        indices: Tensor,
        bad: Tensor,
        limit: int,
        is_label: bool,
    ) -> list[Detail]:
        """By the column of the batch that the indices came from, perhaps sliced, shifted or flattened."""
        values = indices[bad].unique()
        if not len(values):
            return []
        # A slice of a column holds nothing that the column lacks. Positions that a model counts off itself would.
        needed = values if is_label else indices.unique()
        sources = [key for key, x in columns.items() if torch.isin(needed, x.long()).all()]
        key = max(sources, key=lambda key: ("label" in key) == is_label, default=None)
        if key is None:
            hint = "no column of the batch holds it; if it is a position, the sequence is too long"
            return [{"key": "an index that the model computes", "value": int(values[0]), "limit": limit, "hint": hint}]
        ids = columns[key].long()
        details = describe_bad_ids(key, ids, torch.isin(ids, values), limit, columns[key].dtype, self._vocabulary)
        return [{**x, "row": rows[x["row"]]} if len(rows) == len(ids) else x for x in details]


def _replace_indices(
    recover: Callable[[Any, int, int | None], Any], function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, ...]:
    """Return the arguments of a call, with bad indices replaced if it is one of an embedding or a loss."""
    if function is functional.embedding:
        return (recover(args[0], args[1].shape[0], None), *args[1:])
    if function is functional.cross_entropy or function is functional.nll_loss:
        classes = args[0].shape[min(1, args[0].ndim - 1)]
        return (args[0], recover(args[1], classes, kwargs.get("ignore_index", -100)), *args[2:])
    return args
