"""JSON Lines, Hugging Face's trainer_state.json, and TensorBoard's JSON download."""

import io
import json
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from composer_lossguard.cli.logs.columns import Curve, Wanted, parse_step, parse_value
from composer_lossguard.errors import InputError

Records = Callable[[], Iterator[Any]]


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


def _records(text: str) -> Records:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        whole_file_error = error
    else:
        if isinstance(document, dict):
            history = (value for key, value in document.items() if key.lower() == "log_history")
            document = next(history, [document])
        return lambda: iter(document if isinstance(document, list) else [])

    def lines() -> Iterator[Any]:
        for line in io.StringIO(text):
            if line := line.strip():
                try:
                    yield json.loads(line)
                except (ValueError, RecursionError):
                    yield None

    # Indented, it is one document with an error in it, though a line of it may parse.
    if text.lstrip().partition("\n")[0].strip() in ("{", "[") or not any(map(_flat, lines())):
        raise InputError(f"is not valid JSON: {whole_file_error}")
    return lines


def read(text: str, wanted: Wanted) -> Curve:
    records = _records(text)
    counts: dict[str, int] = {}
    for record in records():
        for name, value in _flat(record).items():
            if isinstance(value, int | float | str):
                counts[name] = counts.get(name, 0) + 1
    # A key that appears once, such as the closing `train_loss` of Hugging Face, is a summary and no curve.
    curves = [name for name, count in counts.items() if count > 1]
    curve = Curve(wanted.choose_loss(curves if wanted.loss_candidates(curves) else list(counts)))
    wanted.choose_step(list(counts))
    step_key = lru_cache(maxsize=256)(lambda keys: wanted.step_candidates(list(keys)))
    has_steps = bool(wanted.step_candidates(list(counts)))
    for number, record in enumerate(records(), 1):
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
                curve.add(parse_step(str(flat[keys[0]])) if keys else None, value)
        except ValueError:
            raise InputError(f"has a step or {curve.name!r} that is not a number, in record {number}") from None
    return curve
