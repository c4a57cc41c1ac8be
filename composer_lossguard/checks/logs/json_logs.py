"""Reads JSON Lines, Hugging Face's trainer_state.json, and TensorBoard's JSON download."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

from composer_lossguard.checks.logs.cells import optional_value, parse_step, parse_value
from composer_lossguard.checks.logs.columns import Wanted, find_companions
from composer_lossguard.checks.logs.curve import Curve
from composer_lossguard.checks.logs.source import Source
from composer_lossguard.errors import InputError

_LOOKS_LIKE_JSON = re.compile(
    r"""
      \A\s* \[ \s* [\[{\]]      # The file begins with an array of arrays or objects,
    | \A\s* \{ \s* ["}]         # or with an object,
    | ^\s* \{ \s* ".* \} \s*$   # or any line holds a whole object,
    | ^\s* "log_history" \s*:   # or any line begins the history of a trainer_state.json.
    """,
    re.MULTILINE | re.VERBOSE,
)
_ARRAY_START = re.compile(r'\A\s*\[(?=\s*[\[{\]])|"log_history"\s*:\s*\[', re.IGNORECASE)
_NEXT_ITEM = re.compile(r"[^\s,]")
_CHUNK_LENGTH = 1 << 20
_MAX_DEPTH = 30
_RECORDS_SAMPLED = 20_000


def recognises(head: str) -> bool:
    """Return whether a file that begins with this text is JSON or JSON Lines."""
    return _LOOKS_LIKE_JSON.search(head[:4096]) is not None


def read(source: Source, wanted: Wanted) -> Curve:
    """Read the curve from the records. Those without the loss, such as an evaluation's, are passed over."""
    counts = _count_keys(source)
    if not counts:
        raise InputError("is not valid JSON Lines, or holds no log_history")
    curve = Curve(_choose_loss(counts, wanted))
    has_steps = wanted.choose_step(list(counts)) is not None
    companions = find_companions(curve.name, list(counts))

    for number, record in enumerate(_records(source), start=1):
        if record is None:
            curve.unreadable += 1
            continue
        fields = _fields_of(record)
        if curve.name not in fields:
            continue
        step_key = _step_key(wanted, tuple(fields))
        step_cell = _field(fields, step_key)
        if has_steps and step_cell is None:
            curve.unreadable += 1
            continue

        try:
            loss = parse_value(str(fields[curve.name]))
            if loss is None:
                curve.unreadable += 1  # JSON has no NaN, so many programs write null for it.
                continue
            step = None
            if step_key is not None:
                step = parse_step(str(step_cell))
            norm, rate, epoch = [optional_value(_field(fields, key)) for key in companions]
            curve.add(step, loss, norm, rate, epoch)
        except ValueError:
            raise InputError(f"has a step or {curve.name!r} that is not a number, in record {number}") from None
    return curve


def _count_keys(source: Source) -> Counter[str]:
    """Count how many of the first records hold a number or text under each key."""
    counts: Counter[str] = Counter()
    for record in islice(_records(source), _RECORDS_SAMPLED):
        for key, value in _fields_of(record).items():
            if isinstance(value, int | float | str):
                counts[key] += 1
    return counts


def _choose_loss(counts: Counter[str], wanted: Wanted) -> str:
    """Return the key of the loss. One that appears once, like Hugging Face's closing `train_loss`, is a last resort."""
    repeated_keys = [key for key, count in counts.items() if count > 1]
    if wanted.loss_candidates(repeated_keys):
        return wanted.choose_loss(repeated_keys)
    return wanted.choose_loss(list(counts))


@lru_cache(maxsize=256)
def _step_key(wanted: Wanted, keys: tuple[str, ...]) -> str | None:
    """Return which of a record's keys holds the step, or None. The records of one log need not agree on it."""
    candidates = wanted.step_candidates(list(keys))
    if not candidates:
        return None
    return candidates[0]


def _field(fields: dict[str, Any], key: str | None) -> Any:
    if key is None:
        return None
    return fields.get(key)


def _fields_of(record: Any) -> dict[str, Any]:
    """Return a record as a flat dict, which is empty if the record has no known form."""
    if isinstance(record, list) and len(record) == 3:
        _wall_time, step, value = record  # This is TensorBoard's download.
        return {"step": step, "value": value}
    if not isinstance(record, dict):
        return {}
    is_nested = dict in map(type, record.values())
    if is_nested:
        return _flatten(record)
    return record


def _flatten(nested: dict[str, Any], prefix: str = "", depth: int = 1) -> dict[str, Any]:
    """Join nested keys with slashes, so that {"train": {"loss": 2}} becomes {"train/loss": 2}."""
    if depth > _MAX_DEPTH:
        raise InputError(f"has a record that is nested more than {_MAX_DEPTH} deep")
    flat = {}
    for key, value in nested.items():
        if isinstance(value, dict):
            flat.update(_flatten(value, f"{prefix}{key}/", depth + 1))
        else:
            flat[prefix + key] = value
    return flat


def _records(source: Source) -> Iterator[Any]:
    """Yield each record of the log, and None for each line that is not JSON."""
    if _ARRAY_START.search(source.head):
        yield from _array_items(source)
        return
    for line in source.lines():
        if not line.strip():
            continue
        try:
            yield json.loads(line)
        except (ValueError, RecursionError):
            yield None


def _array_items(source: Source) -> Iterator[Any]:
    """Yield the items of a document that is an array or holds `log_history`, without loading it as a whole."""
    decoder = json.JSONDecoder()
    with source.text() as text:
        buffer = text.read(_CHUNK_LENGTH)
        position = 0
        array_start = _ARRAY_START.search(buffer)
        if array_start:
            position = array_start.end()

        while True:
            is_running_low = len(buffer) - position < _CHUNK_LENGTH // 2
            if is_running_low:
                chunk = text.read(_CHUNK_LENGTH)
                if chunk:
                    buffer = buffer[position:] + chunk
                    position = 0

            position = _skip_separators(buffer, position)
            if buffer.startswith("]", position):
                return
            try:
                item, position = decoder.raw_decode(buffer, position)
            except (ValueError, RecursionError) as error:
                problem = getattr(error, "msg", error)
                raise InputError(f"is not valid JSON: {problem}, near {buffer[position : position + 40]!r}") from None
            yield item


def _skip_separators(buffer: str, position: int) -> int:
    """Return the first position, from this one on, that holds neither white space nor a comma."""
    next_item = _NEXT_ITEM.search(buffer, position)
    if next_item is None:
        return len(buffer)
    return next_item.start()
