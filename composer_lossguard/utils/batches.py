"""Rows of a batch, whatever its containers."""

import copy
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from composer_lossguard.utils.tensors import is_plain, tensors_in

# Batches with less than this are alike by chance.
_LEAST_BYTES = 32
_FLOATS_A_ROW = 1024


def with_values(batch: Mapping[str, Any], changed: Mapping[str, Any]) -> Any:
    """A shallow copy of the same type. The dataset's own batch is never written to."""
    new: Any = copy.copy(batch) if hasattr(batch, "update") else dict(batch)
    new.update(changed)
    return new


def token_ids(batch: Any, key: str = "input_ids") -> Tensor | None:
    """The batch's rows of whole numbers under that key, if it has them."""
    ids = batch.get(key) if isinstance(batch, Mapping) else None
    return ids if is_plain(ids) and ids.ndim == 2 and not ids.is_floating_point() else None


def row_count(batch: Any) -> int:
    ids = token_ids(batch)
    return len(ids) if ids is not None else next((len(x) for _, x in tensors_in(batch) if x.ndim), 0)


def map_columns(batch: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to each tensor, and to each list that a mapping holds, as Composer does to split a batch."""
    if isinstance(batch, Tensor):
        return change(batch)
    if isinstance(batch, Mapping):
        changed = {k: change(x) if isinstance(x, list | tuple) else map_columns(x, change) for k, x in batch.items()}
        return with_values(batch, changed)
    if type(batch) in (list, tuple):
        return type(batch)(change(x) if isinstance(x, list | tuple) else map_columns(x, change) for x in batch)
    return batch


def has_rows(batch: Any) -> bool:
    """Whether every column has one entry per row. The images of a multimodal batch, for one, may not."""
    columns: list[Any] = []
    map_columns(batch, columns.append)
    lengths = {len(x) if not isinstance(x, Tensor) or (is_plain(x) and x.ndim) else -1 for x in columns}
    return lengths == {row_count(batch)}


def take_rows(batch: Any, rows: Sequence[int]) -> Any:
    return map_columns(batch, lambda x: x[list(rows)] if isinstance(x, Tensor) else [x[row] for row in rows])


def copy_to_host(batch: Any) -> Any:
    return map_columns(batch, lambda x: x.detach().to("cpu", copy=True) if isinstance(x, Tensor) else copy.deepcopy(x))


def checksum(batch: Any) -> int:
    """The sum of its rows' checksums, however they are dealt to the ranks. 0 if it cannot be read cheaply."""
    rows = row_count(batch)
    columns = [x for _, x in tensors_in(batch) if is_plain(x) and x.ndim and len(x) == rows and x.numel()]
    if not all(x.is_cpu for x in columns) or sum(x.nbytes for x in columns) < _LEAST_BYTES:
        return 0
    sums = [0] * rows
    for column in columns:
        values = column.detach().reshape(rows, -1)
        if values.is_floating_point():  # images are large, and differ all over
            values = values[:, :: -(-values.shape[1] // _FLOATS_A_ROW) | 1].float()
        sums = list(map(zlib.crc32, np.ascontiguousarray(values.numpy()), sums))
    return sum(sums)


def deep_copy(batch: Any) -> Any:
    """`copy.deepcopy`, which is slow for tensors, with a short cut for the usual dict of them."""
    if type(batch) is dict and all(is_plain(x) and not x.requires_grad for x in batch.values()):
        return {key: x.clone() for key, x in batch.items()}
    return copy.deepcopy(batch)
