"""Describes a bad id: where it sits, the text around it, and what its value suggests."""

from typing import Any

import torch
from torch import Tensor

from composer_lossguard.data.vocabulary import Vocabulary, decode_tokens
from composer_lossguard.reporting.incidents import MAX_DETAILS

# On each side of a bad id, this many tokens are decoded, and this many characters of them are shown.
_CONTEXT_TOKENS = 8
_CONTEXT_CHARACTERS = 80
_INT16_MIN = -(2**15)
_UINT16_RANGE = 2**16


def describe_bad_ids(
    key: str, ids: Tensor, bad: Tensor, limit: int, dtype: torch.dtype, vocabulary: Vocabulary
) -> list[dict[str, Any]]:
    """Return a detail for the first bad id of each row. The first few details also get the text and a hint.

    `bad` is a mask of the bad ids, and `dtype` is the one that the ids had in the batch.
    """
    length = ids.shape[-1] if ids.ndim > 1 else 1
    ids = ids.cpu().reshape(-1, length)
    bad = bad.cpu().reshape(ids.shape)
    bad_rows = bad.any(1).nonzero().flatten().tolist()

    details: list[dict[str, Any]] = []
    for row in bad_rows:
        position = int(bad[row].nonzero()[0])
        detail = {"key": key, "row": row, "position": position, "id": int(ids[row, position]), "limit": limit}
        if len(details) < MAX_DETAILS:
            detail.update(_explain(key, ids[row].tolist(), position, limit, dtype, vocabulary))
        details.append(detail)
    return details


def likely_cause(key: str, value: int, limit: int, is_int16: bool, tokenizer: Any) -> str | None:
    """Return the usual explanation of this bad token id, or None if its value suggests none."""
    if value == -100 and key != "labels":
        return "-100 marks an ignored label, so labels were copied into the inputs or masked in place"
    if value == -1 and key == "labels":
        return "the loss ignores -100, not -1; if this model does ignore -1, set tokens.ignore_index"
    if value == -1:
        return "-1 is the usual id of a padding token that was never set"

    as_uint16 = value + _UINT16_RANGE
    if _INT16_MIN <= value < 0 and (is_int16 or as_uint16 < limit):
        return f"it is {as_uint16} stored in a signed 16-bit integer; write the dataset as uint16 or int32"
    if key == "labels" and value == _UINT16_RANGE - 100:
        return "it is -100 stored in an unsigned 16-bit integer; keep labels in a signed type"

    size = None
    if hasattr(tokenizer, "__len__"):
        size = len(tokenizer)
    if value == getattr(tokenizer, "pad_token_id", None):
        return "it is the tokenizer's padding token, added after the embedding was sized; resize the embedding"
    if size is not None and limit <= value < size:
        return f"the tokenizer has {size} tokens and the model only {limit}; resize the embedding"
    for bits in (16, 32):
        high_id, low_id = divmod(value, 2**bits)
        if 0 < high_id < limit and low_id < limit:
            return f"it looks like two {bits}-bit ids read as one; the dataset is read with the wrong dtype"
    if value == limit:
        return "it is one past the last row: a token was added without resizing the embedding, or ids start at 1"
    if size is not None and value >= size:
        return "the tokenizer has no such id either, so the data was probably made with another tokenizer"
    return None


def _explain(
    key: str, row: list[int], position: int, limit: int, dtype: torch.dtype, vocabulary: Vocabulary
) -> dict[str, str]:
    """Return the `text` around a bad id and a `hint` at its cause, as far as they are known."""
    value = row[position]
    is_text = key.endswith("input_ids") or (key == "labels" and vocabulary.classes is None)
    if is_text:
        text = _text_around(row, position, vocabulary)
        hint = likely_cause(key, value, limit, dtype == torch.int16, vocabulary.tokenizer)
    else:
        text = None
        hint = _likely_cause_outside_text(key, value, limit)

    explanation = {}
    if text is not None:
        explanation["text"] = text
    if hint is not None:
        explanation["hint"] = hint
    return explanation


def _text_around(row: list[int], position: int, vocabulary: Vocabulary) -> str | None:
    """Return the text on both sides of a bad id, with the id marked in between, or None if it cannot be decoded."""
    start = max(0, position - _CONTEXT_TOKENS)
    end = position + 1 + _CONTEXT_TOKENS
    before = decode_tokens(row[start:position], vocabulary)
    after = decode_tokens(row[position + 1 : end], vocabulary)
    if before is None or after is None:
        return None
    return f"{before[-_CONTEXT_CHARACTERS:]} <<{row[position]}>> {after[:_CONTEXT_CHARACTERS]}".strip()


def _likely_cause_outside_text(key: str, value: int, limit: int) -> str | None:
    """Return the usual explanation of a bad class label, position or token type."""
    if key == "labels" and value >= limit:
        return "classes are numbered from 0; check num_labels"
    if key == "position_ids":
        return "positions run past the model's position table; restart them for each packed sequence"
    if key == "token_type_ids":
        return f"the model has {limit} token types"
    return None
