"""Describes a bad id: where it sits, the text around it, and what its value suggests."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from composer_lossguard.data.vocabulary import Vocabulary, quote_tokens
from composer_lossguard.reporting.incidents import MAX_DETAILS, Detail

# On each side of a bad id, this many tokens are decoded, and this many characters of them are shown.
_CONTEXT_TOKENS = 8
_CONTEXT_CHARACTERS = 80
_INT16_MIN = -(2**15)
_UINT16_RANGE = 2**16


class Column(NamedTuple):
    """A tensor of the batch, and what the model indexes with it."""

    key: str
    ids: Tensor
    limit: int
    is_label: bool


def describe_bad_ids(column: Column, bad: Tensor, rows: Sequence[int], vocabulary: Vocabulary) -> list[Detail]:
    """Return a detail for the first bad id of each row. The first few details also get the text and a hint.

    `bad` is a mask of the bad ids. `rows` gives the index in this rank's batch of each row of the column. If it has
    another length, the details name no row.
    """
    ids = torch.atleast_1d(column.ids).long().cpu()
    bad = torch.atleast_1d(bad).cpu()
    holds_tokens = _holds_tokens(column, vocabulary)

    details: list[Detail] = []
    for row in bad.nonzero()[:, 0].unique().tolist():
        position = bad[row].nonzero()[0].tolist()
        value = int(ids[(row, *position)])
        detail: Detail = {"key": column.key}
        if len(rows) == len(ids):
            detail["row"] = rows[row]
            if position:
                detail["position"] = position[0] if len(position) == 1 else position
        detail.update(id=value, limit=column.limit)
        if not holds_tokens:
            detail["is_token"] = False

        if len(details) < MAX_DETAILS:
            if holds_tokens:
                explanation = _explain_token(column, ids, (row, *position), vocabulary)
            else:
                explanation = {"hint": _likely_cause_outside_text(column, value)}
            detail.update({key: words for key, words in explanation.items() if words is not None})
        details.append(detail)
    return details


def _holds_tokens(column: Column, vocabulary: Vocabulary) -> bool:
    """Return whether the column holds text, and not classes, positions or other indices."""
    if column.key.endswith("input_ids"):
        return True
    if column.key in ("position_ids", "token_type_ids") or (column.is_label and vocabulary.classes):
        return False
    return column.ids.ndim > 1 and column.limit in (vocabulary.inputs, vocabulary.outputs)


def likely_cause(key: str, value: int, limit: int, is_int16: bool, tokenizer: Any) -> str | None:
    """Return the usual explanation of this bad token id, or None if its value suggests none."""
    if value == -100 and key != "labels":
        return "-100 marks an ignored label; check that labels are not copied into the inputs or masked in place"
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
        return "the tokenizer has no such id either; check whether the data was made with another tokenizer"
    return None


def _explain_token(
    column: Column, ids: Tensor, index: tuple[int, ...], vocabulary: Vocabulary
) -> dict[str, str | None]:
    """Return the `text` around the bad token at this index, and a `hint` at its cause. Either may be None."""
    sequence = ids[index[:-1]].tolist()
    position = index[-1]
    role = "labels" if column.is_label else "input_ids"
    is_int16 = column.ids.dtype == torch.int16
    return {
        "text": _text_around(sequence, position, vocabulary),
        "hint": likely_cause(role, sequence[position], column.limit, is_int16, vocabulary.tokenizer),
    }


def _text_around(row: list[int], position: int, vocabulary: Vocabulary) -> str | None:
    """Return the text on both sides of a bad id, with the id marked in between, or None if it cannot be decoded."""
    start = max(0, position - _CONTEXT_TOKENS)
    end = position + 1 + _CONTEXT_TOKENS
    before = quote_tokens(row[start:position], vocabulary)
    after = quote_tokens(row[position + 1 : end], vocabulary)
    if before is None or after is None:
        return None
    return f"{before[-_CONTEXT_CHARACTERS:]} <<{row[position]}>> {after[:_CONTEXT_CHARACTERS]}".strip()


def _likely_cause_outside_text(column: Column, value: int) -> str | None:
    """Return the usual explanation of a bad class label, position or token type."""
    if column.is_label and value == column.limit:
        return "classes are numbered from 0; check num_labels"
    if column.is_label:
        return f"the model has {column.limit} classes; if {value} marks a label to leave out, make it the ignore_index"
    if column.key == "position_ids":
        return "positions run past the model's position table; restart them for each packed sequence"
    if column.key == "token_type_ids":
        return f"the model has {column.limit} token types"
    return None
