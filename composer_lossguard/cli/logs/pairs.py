"""Text logs with one line a step, in which names are followed by numbers: `iter 5: loss 2.1, lr=3e-4`."""

import re
from collections import Counter
from functools import lru_cache
from itertools import islice

from composer_lossguard.cli.logs.columns import Wanted, companions, known_ending
from composer_lossguard.cli.logs.curve import Curve
from composer_lossguard.cli.logs.source import Source

_WORD = r"[A-Za-z_][\w/.-]*"
_NUMBER = r"[-+]?(?:\d{1,3}(?:,\d{3})+(?![\d.])|\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|[-+]?(?i:nan|inf)\b"
_PAIR = re.compile(
    rf"""\b({_WORD}(?: (?!(?i:nan|inf)\b){_WORD}){{0,2}})['"]?\s*[:=\s]\s*\[?['"]?(?:tensor\()?({_NUMBER})"""
)
_PROGRESS = re.compile(r"(?<![\d/.])(\d+)/\d+(?![\d/])")
_LINES_SAMPLED = 2000

_name = lru_cache(maxsize=4096)(known_ending)


def _pairs(line: str) -> dict[str, str]:
    return {_name(name): value for name, value in reversed(_PAIR.findall(line))}


def _number(cell: str) -> float:
    return float(cell.replace(",", ""))


def read(source: Source, wanted: Wanted) -> Curve | None:
    """None if no line has a loss."""
    word = "loss|trl" if wanted.loss is None else re.escape(wanted.loss.rpartition(" ")[2])
    marks = re.compile(word, re.IGNORECASE).search
    lines = (pairs for pairs in map(_pairs, filter(marks, source.lines())) if wanted.loss_candidates(list(pairs)))
    sampled = list(islice(lines, _LINES_SAMPLED))
    if len(sampled) < 2:
        return None
    # A loss that is logged now and then, such as an estimate beside the validation loss, is not the curve.
    counts = Counter(name for pairs in sampled for name in pairs)
    most = max(counts[name] for pairs in sampled for name in wanted.loss_candidates(list(pairs)))
    frequent = [name for name, count in counts.items() if 2 * count > most]
    curve = Curve(wanted.choose_loss(frequent), allows_rewrites=True)
    beside = Counter(name for pairs in sampled if curve.name in pairs for name in pairs)
    names = [name for name, count in beside.items() if 2 * count > counts[curve.name]]
    step_name, others = wanted.choose_step(names), companions(curve.name, names)
    cells = ["", ""]
    for line in filter(marks, source.lines()):
        pairs = _pairs(line)
        if curve.name not in pairs:
            continue
        # Hugging Face prints its dict after a progress bar that is not its own line's.
        progress = None if step_name or "{" in line else _PROGRESS.search(line)
        if step_name and step_name not in pairs:
            curve.unreadable += 1
            continue
        step = int(_number(pairs[step_name])) if step_name else int(progress[1]) if progress else None
        curve.add(step, _number(pairs[curve.name]), *(_number(pairs[x]) if x in pairs else None for x in others))
        cells = [cells[1], pairs[curve.name]]
        if source.is_torn and line.rstrip("eE+-").endswith(cells[1]):
            curve.drop_if_torn(cells[1], cells[0])
    return curve
