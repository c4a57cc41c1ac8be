"""JSON Lines, Hugging Face's trainer_state.json, and TensorBoard's JSON download."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

from composer_lossguard.cli.logs.columns import Wanted, companions, optional_value, parse_step, parse_value
from composer_lossguard.cli.logs.curve import Curve
from composer_lossguard.cli.logs.source import Source
from composer_lossguard.errors import InputError

_ARRAY = re.compile(r'\A\s*\[(?=\s*[\[{\]])|"log_history"\s*:\s*\[', re.IGNORECASE)
_BETWEEN = re.compile(r"[\s,]*")
_CHUNK = 1 << 20
_RECORDS_SAMPLED = 20_000


def recognises(head: str) -> bool:
    return re.search(r"""\A\s*(\[\s*[\[{\]]|\{\s*["}])|^\s*\{\s*".*\}\s*$""", head[:4096], re.MULTILINE) is not None


def _flat(record: Any, prefix: str = "") -> dict[str, Any]:
    if isinstance(record, list) and len(record) == 3 and not prefix:
        return {"step": record[1], "value": record[2]}  # TensorBoard: wall time, step, value
    if not isinstance(record, dict):
        return {}
    if not prefix and dict not in map(type, record.values()):
        return record
    flat: dict[str, Any] = {}
    for key, value in record.items():
        flat.update(_flat(value, f"{prefix}{key}/") if isinstance(value, dict) else {prefix + key: value})
    return flat


def _array_items(source: Source) -> Iterator[Any]:
    """One at a time, from a document that is an array or holds `log_history`."""
    decoder = json.JSONDecoder()
    with source.text() as text:
        buffer = text.read(_CHUNK)
        at = found.end() if (found := _ARRAY.search(buffer)) else 0
        while True:
            if len(buffer) - at < _CHUNK // 2 and (more := text.read(_CHUNK)):
                buffer, at = buffer[at:] + more, 0
            at = between.end() if (between := _BETWEEN.match(buffer, at)) else at
            if buffer.startswith("]", at):
                return
            try:
                item, at = decoder.raw_decode(buffer, at)
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"is not valid JSON: {getattr(error, 'msg', error)}, near {buffer[at : at + 40]!r}"
                ) from None
            yield item


def _records(source: Source) -> Iterator[Any]:
    """None for a line that is not JSON."""
    if _ARRAY.search(source.head):
        yield from _array_items(source)
        return
    for line in filter(str.strip, source.lines()):
        try:
            yield json.loads(line)
        except (ValueError, RecursionError):
            yield None


def read(source: Source, wanted: Wanted) -> Curve:
    counts: dict[str, int] = {}
    for record in islice(_records(source), _RECORDS_SAMPLED):
        for name, value in _flat(record).items():
            if isinstance(value, int | float | str):
                counts[name] = counts.get(name, 0) + 1
    if not counts:
        raise InputError("is not valid JSON Lines, or holds no log_history")
    # A key that appears once, such as the closing `train_loss` of Hugging Face, is a summary and no curve.
    curves = [name for name, count in counts.items() if count > 1]
    curve = Curve(wanted.choose_loss(curves if wanted.loss_candidates(curves) else list(counts)))
    wanted.choose_step(list(counts))
    others = companions(curve.name, list(counts))
    step_key = lru_cache(maxsize=256)(lambda keys: wanted.step_candidates(list(keys)))
    has_steps = bool(wanted.step_candidates(list(counts)))
    for number, record in enumerate(_records(source), 1):
        curve.unreadable += record is None
        flat = _flat(record)
        if (cell := flat.get(curve.name)) is None:
            continue
        keys = step_key(tuple(flat))
        if has_steps and (not keys or flat[keys[0]] is None):
            curve.unreadable += 1
            continue
        try:
            if (value := parse_value(str(cell))) is not None:
                step = parse_step(str(flat[keys[0]])) if keys else None
                curve.add(step, value, *(optional_value(flat.get(name or "")) for name in others))
        except ValueError:
            raise InputError(f"has a step or {curve.name!r} that is not a number, in record {number}") from None
    return curve
