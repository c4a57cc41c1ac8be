"""A fingerprint names a sample by its tokens, wherever and however it is batched."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np


def fingerprint(tokens: Any, padding: int | None) -> str:
    tokens = np.asarray(tokens, dtype=np.int64)
    if len(real := np.flatnonzero(tokens != padding)):
        tokens = tokens[real[0] : real[-1] + 1]
    return hashlib.blake2b(tokens.tobytes(), digest_size=8).hexdigest()


def _column(batch: Mapping[str, Any], key: str, row: int) -> np.ndarray | None:
    values: Any = batch.get(key)
    return values[row].cpu().numpy() if getattr(values, "shape", None) == batch["input_ids"].shape else None


def real_tokens(batch: Mapping[str, Any], row: int) -> np.ndarray:
    tokens, mask = batch["input_ids"][row].cpu().numpy(), _column(batch, "attention_mask", row)
    return tokens if mask is None else tokens[mask != 0]


def row_fingerprints(batch: Mapping[str, Any], row: int, padding: int | None, position: int | None = None) -> list[str]:
    """Of the whole row, and then of each sequence packed into it, or only of the one at `position`."""
    tokens, sequences = batch["input_ids"][row].cpu().numpy(), _column(batch, "sequence_id", row)
    found = [fingerprint(real_tokens(batch, row), padding)]
    if sequences is not None:
        numbers = np.unique(sequences) if position is None else sequences[position : position + 1]
        found += [fingerprint(tokens[sequences == number], padding) for number in numbers if number >= 0]
    return list(dict.fromkeys(found))
