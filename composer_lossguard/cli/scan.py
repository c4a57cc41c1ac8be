"""`lossguard scan`: the training-time spike rule, over a curve from a file."""

import math
from typing import Any

from composer_lossguard.cli.logs.columns import Curve
from composer_lossguard.cli.terminal import say, show_table
from composer_lossguard.options.sections import SpikeOptions
from composer_lossguard.policy.spikes import SpikeRule

_ROWS_SHOWN = 50


def scan(curve: Curve, options: SpikeOptions) -> dict[str, Any]:
    is_norm = "grad" in curve.name.lower() and "norm" in curve.name.lower()
    rule = SpikeRule(options.window, options.threshold, logarithmic=is_norm)
    flagged: list[dict[str, Any]] = []
    for step, value in sorted(curve.values.items()):
        if not math.isfinite(value):
            flagged.append({"step": step, "kind": "nonfinite", "value": str(value)})
        elif spike := rule.observe(value):
            kind = "spike" if spike.new_level is None else "shift"
            score = round(min(spike.score, 1e300), 2)
            flagged.append({"step": step, "kind": kind, "value": value, "expected": spike.expected, "score": score})
    notes = list(curve.notes)
    if len(curve.values) <= rule.warm_up:
        notes.append(f"The rule judges nothing until it has seen {rule.warm_up} steps, and this log is too short.")
    return {
        "column": curve.name,
        "steps": len(curve.values),
        "window": options.window,
        "threshold": options.threshold if math.isfinite(options.threshold) else "inf",
        "flagged": flagged,
        "notes": notes,
    }


def show(result: dict[str, Any]) -> None:
    flagged = result["flagged"]
    settings = f"window {result['window']}, threshold {result['threshold']}"
    say(f"{len(flagged)} of {result['steps']} steps of {result['column']!r} flagged ({settings})", "bold")
    if flagged:
        keys = ("step", "kind", "value", "expected", "score")
        rows = ([row.get(key, "") for key in keys] for row in flagged[:_ROWS_SHOWN])
        show_table(keys, ([f"{cell:.5g}" if isinstance(cell, float) else cell for cell in row] for row in rows))
    if len(flagged) > _ROWS_SHOWN:
        say(f"These are the first {_ROWS_SHOWN}. --json lists all.")
    for note in result["notes"]:
        say(note)
