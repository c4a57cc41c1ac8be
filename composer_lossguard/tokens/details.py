"""Where a bad id sits, the text around it, and what its value suggests."""

from typing import Any

import torch
from torch import Tensor

from composer_lossguard.data.vocabulary import Vocabulary
from composer_lossguard.reporting.incidents import MAX_DETAILS

_CONTEXT = 8


def describe_bad_ids(
    key: str, ids: Tensor, bad: Tensor, limit: int, dtype: torch.dtype, vocabulary: Vocabulary
) -> list[dict[str, Any]]:
    rows = ids.cpu().reshape(-1, ids.shape[-1] if ids.ndim > 1 else 1)
    details = []
    bad = bad.cpu().reshape(rows.shape)
    for row in bad.any(1).nonzero().flatten().tolist():
        position = int(bad[row].nonzero()[0])
        value = int(rows[row, position])
        detail: dict[str, Any] = {"key": key, "row": row, "position": position, "id": value, "limit": limit}
        details.append(detail)
        if len(details) > MAX_DETAILS:
            continue
        is_text = key.endswith("input_ids") or (key == "labels" and vocabulary.classes is None)
        if is_text and (text := _text_around(rows[row].tolist(), position, vocabulary)) is not None:
            detail["text"] = text
        hint = likely_cause(key, value, limit, dtype == torch.int16, vocabulary.tokenizer)
        if hint := hint if is_text else _other_cause(key, value, limit):
            detail["hint"] = hint
    return details


def decoded(tokens: list[int], vocabulary: Vocabulary) -> str | None:
    size = vocabulary.tokenizer_size
    try:
        return None if size is None else vocabulary.tokenizer.decode([token for token in tokens if 0 <= token < size])
    except Exception:  # a tokenizer that fails here must not take one rank out of the step
        return None


def _text_around(row: list[int], position: int, vocabulary: Vocabulary) -> str | None:
    sides = row[max(0, position - _CONTEXT) : position], row[position + 1 : position + 1 + _CONTEXT]
    before, after = (decoded(side, vocabulary) for side in sides)
    return None if before is None or after is None else f"{before[-80:]} <<{row[position]}>> {after[:80]}".strip()


def likely_cause(key: str, value: int, limit: int, is_int16: bool, tokenizer: Any) -> str | None:
    size = len(tokenizer) if hasattr(tokenizer, "__len__") else None
    if value == -100 and key != "labels":
        return "-100 marks an ignored label, so labels were copied into the inputs or masked in place"
    if value == -1:
        if key == "labels":
            return "the loss ignores -100, not -1; if this model does ignore -1, set tokens.ignore_index"
        return "-1 is the usual id of a padding token that was never set"
    if -(1 << 15) <= value < 0 and (is_int16 or value + (1 << 16) < limit):
        return f"it is {value + (1 << 16)} stored in a signed 16-bit integer; write the dataset as uint16 or int32"
    if key == "labels" and value == (1 << 16) - 100:
        return "it is -100 stored in an unsigned 16-bit integer; keep labels in a signed type"
    if value == getattr(tokenizer, "pad_token_id", None):
        return "it is the tokenizer's padding token, added after the embedding was sized; resize the embedding"
    if size is not None and limit <= value < size:
        return f"the tokenizer has {size} tokens and the model only {limit}; resize the embedding"
    for bits in (16, 32):
        if value >= 1 << bits and 0 < value >> bits < limit and value % (1 << bits) < limit:
            return f"it looks like two {bits}-bit ids read as one; the dataset is read with the wrong dtype"
    if value == limit:
        return "it is one past the last row: a token was added without resizing the embedding, or ids start at 1"
    if size is not None and value >= size:
        return "the tokenizer has no such id either, so the data was probably made with another tokenizer"
    return None


def _other_cause(key: str, value: int, limit: int) -> str | None:
    if key == "labels":
        return "classes are numbered from 0; check num_labels" if value >= limit else None
    if key == "position_ids":
        return "positions run past the model's position table; restart them for each packed sequence"
    return f"the model has {limit} token types" if key == "token_type_ids" else None
