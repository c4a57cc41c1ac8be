"""Rules that the monitors and `lossguard check` share. They are plain Python, and give a problem and its remedy."""

from typing import NamedTuple

# The same decay in torch's AdamW would be weight_decay: 20, where 0.1 is usual.
_MOST_DECAY_OVER_LR = 20
# Over the whole run, weights shrink to exp(-this) unless the updates make up for it.
_MOST_TOTAL_DECAY = 0.5
# No learning rate makes up for this share of every weight in each step.
_RUINOUS_DECAY = 0.1
# So many unlabelled end tokens, and no labelled one, are no accident.
_ENOUGH_ENDINGS = 16


class Mistake(NamedTuple):
    """One fault of a set-up."""

    reason: str
    problem: str
    advice: str


def erasing_decay(lr: float, weight_decay: float, steps: float) -> Mistake | None:
    """For Composer's and llm-foundry's decoupled optimizers, which do not multiply the decay by the learning rate."""
    outweighs_updates = weight_decay > _MOST_DECAY_OVER_LR * lr > 0 and weight_decay * steps > _MOST_TOTAL_DECAY
    if not outweighs_updates and weight_decay < _RUINOUS_DECAY:
        return None
    advice = "Lower optimizer.weight_decay."
    if lr > 0:
        advice = f"For the effect of that value in torch's AdamW, set optimizer.weight_decay: {weight_decay * lr:.1e}."
    return Mistake(
        "weight decay",
        f"weight_decay is {weight_decay:g} in a decoupled optimizer, so each step takes {100 * weight_decay:g}% off "
        "every weight, which the updates cannot make up for",
        advice,
    )


def unlabelled_end_token(endings: int, labelled: int) -> Mistake | None:
    """`endings` counts the end tokens that follow a labelled token, and `labelled` those that are labels."""
    if labelled or endings < _ENOUGH_ENDINGS:
        return None
    return Mistake(
        "end token",
        f"the end token closes {endings} texts and is never a label, so the model will not learn to stop",
        "Give the tokenizer a padding token that is not its end token, or mask padding by position and not by id.",
    )
