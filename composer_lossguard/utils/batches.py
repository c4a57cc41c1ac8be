"""Reads, selects and copies the rows of a batch, which may be a tensor or nested mappings, lists and tuples."""

import copy
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from composer_lossguard.utils.tensors import is_plain, sampling_stride, tensors_in

# Smaller batches can be equal by chance, so they get no checksum.
_MIN_CHECKSUM_BYTES = 32
_CHECKSUM_FLOATS_PER_ROW = 1024


def with_values(batch: Mapping[str, Any], changed: Mapping[str, Any]) -> Any:
    """Return a shallow copy of the batch with these values changed. It keeps its type, if that type is mutable."""
    new: Any
    if hasattr(batch, "update"):
        new = copy.copy(batch)
    else:
        new = dict(batch)
    new.update(changed)
    return new


def token_ids(batch: Any, key: str = "input_ids") -> Tensor | None:
    """Return the batch's value under `key` if it is a matrix of whole numbers, and otherwise None."""
    if not isinstance(batch, Mapping):
        return None
    ids = batch.get(key)
    if is_plain(ids) and ids.ndim == 2 and not ids.is_floating_point():
        return ids
    return None


def row_count(batch: Any) -> int:
    """Return the length of the batch's token ids, or else of its first tensor that is not a scalar."""
    ids = token_ids(batch)
    if ids is not None:
        return len(ids)
    for _, tensor in tensors_in(batch):
        if tensor.ndim > 0:
            return len(tensor)
    return 0


def map_columns(batch: Any, change: Callable[[Any], Any]) -> Any:
    """Return a batch of the same structure, with `change` applied to each column.

    A column is a tensor, or a list or tuple inside the batch. Those are what Composer slices to split a batch.
    """
    if isinstance(batch, Tensor):
        return change(batch)
    if isinstance(batch, Mapping):
        changed = {key: _map_member(member, change) for key, member in batch.items()}
        return with_values(batch, changed)
    if type(batch) in (list, tuple):
        return type(batch)(_map_member(member, change) for member in batch)
    return batch


def _map_member(member: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to a list or tuple as a whole, and to the columns of anything else."""
    if isinstance(member, list | tuple):
        return change(member)
    return map_columns(member, change)


def has_rows(batch: Any) -> bool:
    """Return whether every column has one entry per row. The images of a multimodal batch, for one, may not."""
    columns: list[Any] = []
    map_columns(batch, columns.append)
    lengths = set()
    for column in columns:
        if isinstance(column, Tensor) and not _is_sliceable(column):
            return False
        lengths.add(len(column))
    return lengths == {row_count(batch)}


def _is_sliceable(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.ndim > 0


def take_rows(batch: Any, rows: Sequence[int]) -> Any:
    """Return a batch of only these rows, in this order."""

    def take(column: Any) -> Any:
        if isinstance(column, Tensor):
            return column[list(rows)]
        return [column[row] for row in rows]

    return map_columns(batch, take)


def copy_to_host(batch: Any) -> Any:
    """Return a copy of the batch's columns in CPU memory, outside autograd."""
    return map_columns(batch, _copy_column_to_cpu)


def _copy_column_to_cpu(column: Any) -> Any:
    if isinstance(column, Tensor):
        return column.detach().to("cpu", copy=True)
    return copy.deepcopy(column)


def checksum(batch: Any) -> int:
    """Return the sum of the rows' checksums, or 0 if the batch is tiny or reading it would need a host sync.

    Summed over the ranks, it does not depend on which rank got which row.
    """
    rows = row_count(batch)
    columns = []
    size = 0
    for _, tensor in tensors_in(batch):
        if _is_sliceable(tensor) and len(tensor) == rows and tensor.numel() > 0:
            if not tensor.is_cpu:
                return 0
            columns.append(tensor)
            size += tensor.nbytes
    if size < _MIN_CHECKSUM_BYTES:
        return 0

    row_checksums = [0] * rows
    for column in columns:
        values = column.detach().reshape(rows, -1)
        if values.is_floating_point():  # Images are large and differ all over, so a sample will do.
            stride = sampling_stride(values.shape[1], _CHECKSUM_FLOATS_PER_ROW)
            values = values[:, ::stride].float()
        array = np.ascontiguousarray(values.numpy())
        # Each row's checksum so far is the starting value of its CRC over this column.
        row_checksums = list(map(zlib.crc32, array, row_checksums))
    return sum(row_checksums)


def deep_copy(batch: Any) -> Any:
    """Return a deep copy of the batch. The usual dict of tensors is cloned, since `copy.deepcopy` is slow for it."""
    if type(batch) is dict and all(is_plain(value) and not value.requires_grad for value in batch.values()):
        return {key: tensor.clone() for key, tensor in batch.items()}
    return copy.deepcopy(batch)
