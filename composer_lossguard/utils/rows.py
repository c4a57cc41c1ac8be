"""Selects, copies and compares the rows of a batch. A row is an index along dimension 0."""

import copy
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from composer_lossguard.utils.batches import row_count
from composer_lossguard.utils.tensors import is_integer, is_plain, sampling_stride, tensors_in

# Smaller batches can be equal by chance, so they get no checksum.
_MIN_CHECKSUM_BYTES = 32
_SAMPLED_VALUES_PER_ROW = 1024


def _map_columns(batch: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to each column, and return the results in the containers that Composer's own split makes.

    A column is a tensor, or a list or tuple inside the batch. Those are what Composer slices to split a batch.
    """
    if isinstance(batch, Tensor):
        return change(batch)
    if isinstance(batch, Mapping):
        return {key: _map_member(member, change) for key, member in batch.items()}
    if isinstance(batch, list | tuple):
        return tuple(_map_member(member, change) for member in batch)
    return batch


def _map_member(member: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to a list or tuple as a whole, and to the columns of anything else."""
    if isinstance(member, list | tuple):
        return change(member)
    return _map_columns(member, change)


def has_rows(batch: Any) -> bool:
    """Return whether every column has one entry per row. The images of a multimodal batch, for one, may not."""
    columns: list[Any] = []
    _map_columns(batch, columns.append)
    lengths = set()
    for column in columns:
        if isinstance(column, Tensor) and (not is_plain(column) or column.ndim == 0):
            return False
        lengths.add(len(column))
    return lengths == {row_count(batch)}


def take_rows(batch: Any, rows: Sequence[int]) -> Any:
    """Return a batch of only these rows, in this order."""

    def take(column: Any) -> Any:
        if isinstance(column, Tensor):  # Some dtypes, such as uint16, cannot be indexed with a list.
            return torch.cat([column[row : row + 1] for row in rows])
        return [column[row] for row in rows]

    return _map_columns(batch, take)


def find_rows(part: Any, batch: Any) -> list[int]:
    """Return the index in the batch of each row of `part`, going by their values, or nothing unless all are there."""
    row_by_checksum = {value: row for row, value in enumerate(_row_checksums(copy_to_host(batch)))}
    wanted = _row_checksums(copy_to_host(part))
    if not row_by_checksum.keys() >= set(wanted):
        return []
    return [row_by_checksum[value] for value in wanted]


def deep_copy(batch: Any) -> Any:
    """Return a copy that the model cannot write to. Mappings become dicts, as they do before the model gets them."""
    return _copy(batch, Tensor.clone)


def copy_to_host(batch: Any) -> Any:
    """Return a `deep_copy` of the batch whose dense tensors are in CPU memory."""
    return _copy(batch, lambda tensor: tensor.to("cpu", copy=True))


def _copy(value: Any, copy_tensor: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Mapping):
        return {key: _copy(member, copy_tensor) for key, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copy(member, copy_tensor) for member in value)
    try:
        if is_plain(value) and not value.requires_grad:
            return copy_tensor(value)
        return copy.deepcopy(value)
    except Exception:  # What cannot be copied, such as an open file, is shared.
        return value


def checksum(batch: Any) -> int:
    """Return the sum of the rows' checksums, or 0 if they have none.

    Summed over the ranks, it does not depend on which rank got which row.
    """
    return sum(_row_checksums(batch))


def _row_checksums(batch: Any) -> list[int]:
    """Return a checksum for each row, or nothing if the batch is tiny or has a tensor that cannot be read cheaply."""
    rows = row_count(batch)
    columns = []
    for _, tensor in tensors_in(batch):
        if not _is_readable(tensor):
            return []
        if tensor.shape[:1] == (rows,) and tensor.numel() > 0:
            columns.append(tensor)
    if sum(column.nbytes for column in columns) < _MIN_CHECKSUM_BYTES:
        return []

    checksums = [0] * rows
    for column in columns:
        # Each row's checksum so far is the starting value of its CRC over this column.
        checksums = list(map(zlib.crc32, _values_to_compare(column), checksums))
    return checksums


def _is_readable(tensor: Tensor) -> bool:
    """Return whether the tensor holds ordinary numbers, which can be read without a host sync."""
    holds_numbers = is_integer(tensor) or tensor.is_floating_point() or tensor.is_complex()
    return holds_numbers and is_plain(tensor) and tensor.is_cpu


def _values_to_compare(column: Tensor) -> np.ndarray:
    """Return a matrix with each row's values. Images are large and differ all over, so a sample of those will do."""
    if column.ndim == 2 and is_integer(column):
        return np.ascontiguousarray(column.numpy())
    values = column.detach().reshape(len(column), -1).real
    if values.is_floating_point() or column.ndim > 2:
        stride = sampling_stride(values.shape[1], _SAMPLED_VALUES_PER_ROW)
        values = values[:, ::stride].float()
    return np.ascontiguousarray(values.numpy(force=True))
