"""Reads an experiment: did the weights get worse, or did the data change?"""

import math

from composer_lossguard.step.evidence import Blame, Comparison, Suspicion, Symptom

# The share of a rise in the loss that a difference must explain.
_EXPLAINS = 0.3


def _margin(suspicion: Suspicion) -> float:
    if suspicion.symptom is Symptom.STALL:  # with the signs as they are, no progress is proof enough
        return 0.0
    rise = suspicion.level - suspicion.expected
    return _EXPLAINS * min(rise, abs(suspicion.expected) or rise)


def is_worse_on_old_data(suspicion: Suspicion, seen: Comparison) -> bool | None:
    if seen.current_on_old is None or seen.earlier_on_old is None:
        return None
    return not seen.current_on_old - seen.earlier_on_old < _margin(suspicion)


def needs_earlier_weights(suspicion: Suspicion, seen: Comparison) -> bool:
    """Whether it is worth loading them. Weights that still do well on earlier data have not been damaged."""
    if suspicion.symptom is Symptom.STUCK:
        return not math.isfinite(seen.current_on_new or 0.0)
    is_worse = is_worse_on_old_data(suspicion, seen)
    return is_worse is None or (is_worse and suspicion.symptom is not Symptom.STALL)


def would_gain(suspicion: Suspicion, seen: Comparison) -> bool:
    """Whether the earlier weights do better on the current data."""
    if seen.current_on_new is None or seen.earlier_on_new is None or not math.isfinite(seen.earlier_on_new):
        return False
    return not seen.current_on_new - seen.earlier_on_new < _margin(suspicion)


def assign(suspicion: Suspicion, seen: Comparison, earlier_level: float) -> Blame:
    """`earlier_level` is the loss that the earlier weights had in their own time."""
    symptom = suspicion.symptom
    if symptom is Symptom.BROKEN:
        return Blame.WEIGHTS
    if symptom is Symptom.STUCK:
        if seen.earlier_on_new is None:
            return Blame.UNKNOWN
        return Blame.WEIGHTS if math.isfinite(seen.earlier_on_new) else Blame.DATA
    is_worse = is_worse_on_old_data(suspicion, seen)
    if symptom is Symptom.STALL:
        return Blame.WEIGHTS if is_worse or would_gain(suspicion, seen) else Blame.UNKNOWN
    if is_worse is False:
        # The batch itself must show it. A jump that a second look does not find was a glitch, or a callback's doing.
        usual = suspicion.expected if symptom is Symptom.JUMP else seen.current_on_old or 0
        is_shown = (seen.current_on_new or 0) - usual > (1 if symptom is Symptom.JUMP else 2) * _margin(suspicion)
        return Blame.DATA if is_shown else Blame.UNKNOWN
    if would_gain(suspicion, seen) or (is_worse and (symptom is Symptom.JUMP or seen.earlier_on_new is None)):
        return Blame.WEIGHTS
    # Over many steps, weights also forget data that no longer comes. Then the earlier ones find the new data hard too.
    is_harder = seen.earlier_on_new is not None and seen.earlier_on_new - earlier_level > _margin(suspicion)
    return Blame.DATA if is_harder else Blame.UNKNOWN
