"""Watches the indices that really reach a table or a loss, in a model whose code the guard does not know.

It does not see an index that goes to `gather`, `one_hot`, a fused loss or a compiled function, nor one that the model
computes from floats. Too long a sequence is caught only if it overruns a position table.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from composer_lossguard.data.token_details import Column, describe_bad_ids
from composer_lossguard.data.vocabulary import Vocabulary
from composer_lossguard.libraries.call_watch import watching_calls
from composer_lossguard.libraries.torch import is_in_backward
from composer_lossguard.reporting.incidents import Detail
from composer_lossguard.step.bad_rows import Violations
from composer_lossguard.step.containment import Containment
from composer_lossguard.utils.batches import row_count
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.tensors import is_integer, is_plain, numpy_if_on_cpu, tensors_in

_LOOKUPS = (functional.embedding, functional.cross_entropy, functional.nll_loss)
_INDEX_DTYPES = (torch.int32, torch.int64)
# If a column has passed with more than this many distinct values that fit no table, the model does not index with it.
_MAX_OUTLIERS = 32

_Check = Callable[[Any, int, int | None], Any]
"""Takes indices, their limit and a loss's `ignore_index`. Returns the indices with stand-ins for the bad ones."""


class Source(NamedTuple):
    """Where the indices of a pass come from."""

    microbatch: Callable[[], Any]
    """Returns the microbatch as the model gets it."""
    rows: Sequence[int] = ()
    """The index in `batch` of each of its rows, or nothing if that is not known."""
    batch: Any = None
    """This rank's whole batch."""


class _ColumnHistory:
    """The values and lengths that one column of the batch has held in passes without a bad index."""

    def __init__(self) -> None:
        self._max_value = -1
        self._max_length = -1
        self._outliers: set[int] = set()
        """The values that are negative or beyond every table, such as the -100 of labels."""

    def covers(self, values: np.ndarray) -> bool:
        """Return whether the values are sure to pass, because values like them have passed before."""
        if len(self._outliers) > _MAX_OUTLIERS or values.size == 0:
            return True
        if values.ndim > 1 and values.shape[-1] > self._max_length:
            return False
        if values.min() >= 0 and values.max() <= self._max_value:  # On images, this is much quicker than a mask.
            return True
        is_outside = (values < 0) | (values > self._max_value)
        return self._outliers.issuperset(np.unique(values[is_outside]).tolist())

    def add(self, values: np.ndarray, ceiling: int) -> None:
        """Record values that have passed. `ceiling` is the size of the largest table."""
        is_outlier = (values < 0) | (values >= ceiling)
        if len(self._outliers) <= _MAX_OUTLIERS:
            outliers = np.unique(values[is_outlier])
            self._outliers.update(outliers[: _MAX_OUTLIERS + 1].tolist())
        if not is_outlier.all():
            self._max_value = max(self._max_value, int(values[~is_outlier].max()))
        if values.ndim > 1:
            self._max_length = max(self._max_length, values.shape[-1])


class Lookups:
    """Checks the indices of each embedding and cross-entropy while the model runs.

    Watching slows every operation down, so it is only for a batch with a value or a length not seen before.
    """

    def __init__(self, model: nn.Module, vocabulary: Vocabulary, containment: Containment) -> None:
        self._vocabulary = vocabulary
        self._containment = containment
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
    def watching(self, source: Source, found: Violations) -> Iterator[None]:
        """Replace bad indices with stand-ins in the passes that run meanwhile, and add them to `found`."""
        check = partial(self._check_indices, source, found)

        def check_call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
            if function not in _LOOKUPS:
                return args
            return self._containment.call(_check_call, check, function, args, kwargs, default=args)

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
        self, source: Source, found: Violations, indices: Any, limit: int, ignore_index: int | None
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
            columns = _integer_columns(source.microbatch())
            is_label = ignore_index is not None
            found.add(count, partial(self._describe, columns, source, indices, mask, limit, is_label))

        if ignore_index is not None:
            return indices.masked_fill(mask, ignore_index)
        return indices.masked_fill(mask, self._vocabulary.stand_in % limit)

    def _describe(
        self, columns: Mapping[str, Tensor], source: Source, indices: Tensor, is_bad: Tensor, limit: int, is_label: bool
    ) -> list[Detail]:
        """Return details that locate the bad indices in the batch. The model may have sliced or flattened them."""
        bad_values = indices[is_bad].unique()
        if len(bad_values) == 0:
            return []

        # An embedding's indices come from a column only if it holds all of them. Otherwise the model has computed
        # them, as it does positions. For labels, it is enough that the column holds the bad values.
        required_values = bad_values if is_label else indices.unique()
        key = _source_column(columns, required_values, indices, is_label)
        if key is None:
            return [self._describe_computed(int(bad_values[0]), limit, is_label)]

        ids = columns[key]
        rows = source.rows
        # A split, a transform or a callback may have rearranged the rows. Then the whole batch tells where they are.
        whole = _integer_columns(source.batch).get(key)
        if ids.shape[:1] != (len(rows),) and whole is not None and _holds_all(whole, bad_values):
            ids = whole
            rows = range(row_count(source.batch))
        column = Column(_column_name(key), ids, limit, is_label)
        return describe_bad_ids(column, torch.isin(ids.long(), bad_values.to(ids.device)), rows, self._vocabulary)

    def _describe_computed(self, value: int, limit: int, is_label: bool) -> Detail:
        """Return the detail of a bad index that no column of integers holds."""
        if is_label:
            detail: Detail = {"key": "a label that the model computes", "value": value, "limit": limit}
        else:
            hint = "no column of the batch holds it; if it is a position, the sequence is too long"
            detail = {"key": "an index that the model computes", "value": value, "limit": limit, "hint": hint}
        if limit != self._vocabulary.inputs:
            detail["is_token"] = False
        return detail


def _integer_columns(batch: Any) -> dict[str, Tensor]:
    """Return the batch's dense tensors of integers or booleans, by their dotted paths."""
    return {key: tensor for key, tensor in tensors_in(batch) if is_integer(tensor)}


def _column_name(path: str) -> str:
    """Return a column's dotted path, or a name such as `batch[1]` if the batch is no mapping."""
    if not path:
        return "the batch"
    first, dot, rest = path.partition(".")
    if first.isdigit():
        return f"batch[{first}]{dot}{rest}"
    return path


def _holds_all(column: Tensor, values: Tensor) -> bool:
    return bool(torch.isin(values.to(column.device), column.long()).all())


def _source_column(columns: Mapping[str, Tensor], values: Tensor, indices: Tensor, is_label: bool) -> str | None:
    """Return the key of the column that the indices come from, or None if none holds all these values of theirs.

    Pixels hold every small number. So prefer a column that equals the indices, then a fitting name, then their size.
    """

    def misfit(key: str) -> tuple[bool, bool, int]:
        column = columns[key].long().flatten()
        is_equal = torch.equal(column, indices.long().flatten().to(column.device))
        return not is_equal, ("label" in key) != is_label, abs(len(column) - indices.numel())

    candidates = [key for key, column in columns.items() if _holds_all(column, values)]
    return min(candidates, key=misfit, default=None)


def _check_call(check: _Check, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Return the arguments of a call of an embedding or a loss, with its bad indices replaced."""
    if function is functional.embedding:
        indices, weight = args[:2]
        checked_indices = check(indices, weight.shape[0], None)
        return (checked_indices, *args[1:])
    logits, labels = args[:2]
    # The classes are in dimension 1, or in dimension 0 if the logits are those of a single sample.
    class_dim = min(1, logits.ndim - 1)
    checked_labels = check(labels, logits.shape[class_dim], kwargs.get("ignore_index", -100))
    return (logits, checked_labels, *args[2:])
