"""Watches the indices that really reach a table or a loss, in a model whose code the guard does not know."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from composer_lossguard.data.bad_rows import Violations
from composer_lossguard.data.vocabulary import Vocabulary
from composer_lossguard.libraries.torch import is_in_backward, watching_calls
from composer_lossguard.reporting.incidents import Detail
from composer_lossguard.tokens.details import describe_bad_ids
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.tensors import is_plain, numpy_if_on_cpu, tensors_in

_INDEX_DTYPES = (torch.int32, torch.int64)
# If a column has passed with more than this many distinct values that fit no table, the model does not index with it.
_MAX_OUTLIERS = 32

_Check = Callable[[Any, int, int | None], Any]
"""Takes indices, their limit and a loss's `ignore_index`. Returns the indices with stand-ins for the bad ones."""


class _ColumnHistory:
    """The values and lengths that one column of the batch has held in passes without a bad index."""

    def __init__(self) -> None:
        self._max_value = -1
        self._max_length = -1
        self._outliers: set[int] = set()
        """The values that are negative or beyond every table, such as the -100 of labels."""

    def covers(self, values: np.ndarray) -> bool:
        """Return whether the values are sure to pass, because values like them have passed before."""
        if len(self._outliers) > _MAX_OUTLIERS:
            return True
        if values.ndim > 1 and values.shape[-1] > self._max_length:
            return False
        is_outside = (values < 0) | (values > self._max_value)
        return self._outliers.issuperset(np.unique(values[is_outside]).tolist())

    def add(self, values: np.ndarray, ceiling: int) -> None:
        """Record values that have passed. `ceiling` is the size of the largest table."""
        is_outlier = (values < 0) | (values >= ceiling)
        if len(self._outliers) <= _MAX_OUTLIERS:
            outliers = np.unique(values[is_outlier])
            self._outliers.update(outliers[: _MAX_OUTLIERS + 1].tolist())
        largest = int(values[~is_outlier].max(initial=-1))
        self._max_value = max(self._max_value, largest)
        if values.ndim > 1:
            self._max_length = max(self._max_length, values.shape[-1])


class Lookups:
    """Checks the indices of each embedding and cross-entropy while the model runs.

    Watching slows every operation down, so it is only for a batch with a value or a length not seen before.
    """

    def __init__(self, model: nn.Module, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
        self._histories: dict[str, _ColumnHistory] = {}
        self.ceiling = 0
        """The largest table or count of classes that has been indexed."""

    def is_new(self, batch: Any) -> bool:
        """Return whether the batch must be watched. One on a GPU always must, because reading it would be a sync."""
        for key, column in _integer_columns(batch).items():
            history = self._histories.get(key)
            if not column.is_cpu or history is None or not history.covers(column.numpy()):
                return True
        return False

    def remember_as_valid(self, batch: Any) -> None:
        """Record that the batch was watched and had no bad index, so that batches like it need no watching."""
        for key, column in _integer_columns(batch).items():
            if column.is_cpu:
                history = self._histories.setdefault(key, _ColumnHistory())
                history.add(column.numpy(), self.ceiling)

    @contextmanager
    def watching(self, batch: Callable[[], Any], rows: Sequence[int], found: Violations) -> Iterator[None]:
        """Replace bad indices with stand-ins in the passes that run meanwhile, and add them to `found`.

        `batch()` returns the microbatch, and `rows` gives the index of each of its rows in this rank's batch.
        """
        check = partial(self._check_indices, batch, rows, found)
        check_call = partial(_check_call, check)

        def run_embedding(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not is_in_backward():
                return forward(*args, **kwargs)
            # Activation checkpointing runs it again in the backward pass, which the outer watch does not reach.
            with watching_calls(check_call):
                return forward(*args, **kwargs)

        with Patches() as patches, watching_calls(check_call):
            for embedding in self._embeddings:
                patches.wrap(embedding, "forward", run_embedding)
            yield

    def _check_indices(
        self,
        batch: Callable[[], Any],
        rows: Sequence[int],
        found: Violations,
        indices: Any,
        limit: int,
        ignore_index: int | None,
    ) -> Any:
        """Return the indices with stand-ins for the bad ones. `ignore_index` is None for an embedding."""
        if not is_plain(indices) or indices.dtype not in _INDEX_DTYPES:
            return indices
        self.ceiling = max(self.ceiling, limit)

        values = numpy_if_on_cpu(indices)
        is_bad = (values < 0) | (values >= limit)
        if ignore_index is not None:
            is_bad &= values != ignore_index
        # On a GPU, asking whether any index is bad would be a sync. So there they are always counted and replaced.
        if indices.is_cpu and not is_bad.any():
            return indices

        mask = torch.as_tensor(is_bad)
        # A recomputed pass repeats what the forward pass has counted.
        if not is_in_backward():
            count: int | Tensor
            if indices.is_cpu:
                count = int(is_bad.sum())
            else:
                count = mask.sum()
            columns = _integer_columns(batch())
            is_label = ignore_index is not None
            found.add(count, partial(self._describe, columns, rows, indices, mask, limit, is_label))

        if ignore_index is not None:
            return indices.masked_fill(mask, ignore_index)
        return indices.masked_fill(mask, self._vocabulary.stand_in % limit)

    def _describe(
        self,
        columns: Mapping[str, Tensor],
        rows: Sequence[int],
        indices: Tensor,
        is_bad: Tensor,
        limit: int,
        is_label: bool,
    ) -> list[Detail]:
        """Return details that locate the bad indices in the batch. The model may have sliced or flattened them."""
        bad_values = indices[is_bad].unique()
        if len(bad_values) == 0:
            return []

        # An embedding's indices come from a column only if it holds all of them. Otherwise the model has computed
        # them, as it does positions. For labels, it is enough that the column holds the bad values.
        required_values = bad_values if is_label else indices.unique()
        key = _source_column(columns, required_values, is_label)
        if key is None:
            hint = "no column of the batch holds it; if it is a position, the sequence is too long"
            value = int(bad_values[0])
            return [{"key": "an index that the model computes", "value": value, "limit": limit, "hint": hint}]

        column = columns[key]
        ids = column.long()
        details = describe_bad_ids(key, ids, torch.isin(ids, bad_values), limit, column.dtype, self._vocabulary)
        if len(rows) == len(ids):
            for detail in details:
                detail["row"] = rows[detail["row"]]
        return details


def _integer_columns(batch: Any) -> dict[str, Tensor]:
    """Return the batch's dense tensors of integers or booleans, by their dotted paths."""
    columns = {}
    for key, tensor in tensors_in(batch):
        if is_plain(tensor) and not tensor.is_floating_point() and not tensor.is_complex():
            columns[key] = tensor
    return columns


def _source_column(columns: Mapping[str, Tensor], values: Tensor, is_label: bool) -> str | None:
    """Return the key of a column that holds all the values, or None. Prefer one whose name fits their use."""
    candidates = [key for key, column in columns.items() if torch.isin(values, column.long()).all()]
    if not candidates:
        return None
    for key in candidates:
        is_named_as_label = "label" in key
        if is_named_as_label == is_label:
            return key
    return candidates[0]


def _check_call(check: _Check, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Return the arguments of a torch call. If it is an embedding or a loss, its bad indices are replaced."""
    if function is functional.embedding:
        indices, weight = args[:2]
        checked_indices = check(indices, weight.shape[0], None)
        return (checked_indices, *args[1:])
    if function is functional.cross_entropy or function is functional.nll_loss:
        logits, labels = args[:2]
        # The classes are in dimension 1, or in dimension 0 if the logits are those of a single sample.
        class_dim = min(1, logits.ndim - 1)
        checked_labels = check(labels, logits.shape[class_dim], kwargs.get("ignore_index", -100))
        return (logits, checked_labels, *args[2:])
    return args
