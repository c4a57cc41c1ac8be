"""Tells a microbatch's real tokens from its padding."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn


def real_tokens(batch: Any, model: nn.Module) -> Tensor | None:
    """Return a flat mask of the tokens that are not padding, or None if that cannot be told."""
    if not isinstance(batch, Mapping):
        return None
    attention_mask = batch.get("attention_mask")
    if isinstance(attention_mask, Tensor):
        return attention_mask.flatten() != 0
    tokenizer = getattr(model, "tokenizer", None)
    pad_token_id = getattr(tokenizer, "pad_token_id", None)
    eos_token_id = getattr(tokenizer, "eos_token_id", None)
    if pad_token_id in (None, eos_token_id) or "input_ids" not in batch:
        return None
    return batch["input_ids"].flatten() != pad_token_id


def mask_for(rows: Tensor, is_real: Tensor | None) -> Tensor:
    """Return the mask of real tokens for a tensor that has one row for each token."""
    # If the number of rows differs, the model has taken the padding out itself.
    if is_real is None or len(is_real) != len(rows):
        return torch.ones(len(rows), dtype=torch.bool, device=rows.device)
    return is_real
