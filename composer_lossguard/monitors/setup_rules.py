"""Rules that the monitors and `lossguard check` share. They are plain Python, and give a problem and its remedy."""

from typing import NamedTuple

# The same decay in torch's AdamW would be weight_decay: 20, where 0.1 is usual.
_MOST_DECAY_OVER_LR = 20
# Over the whole run, weights shrink to exp(-this) unless the updates make up for it.
_MOST_TOTAL_DECAY = 0.5
# So many unlabelled end tokens, and no labelled one, are no accident.
_ENOUGH_ENDINGS = 16


class Mistake(NamedTuple):
    """One fault of a set-up."""

    reason: str
    problem: str
    advice: str


def erasing_decay(lr: float, weight_decay: float, steps: float) -> Mistake | None:
    """For Composer's and llm-foundry's decoupled optimizers, which do not multiply the decay by the learning rate."""
    if not (weight_decay > _MOST_DECAY_OVER_LR * lr > 0 and weight_decay * steps > _MOST_TOTAL_DECAY):
        return None
    return Mistake(
        "weight decay",
        f"weight_decay is {weight_decay:g} in a decoupled optimizer, so each step takes {100 * weight_decay:g}% off "
        f"every weight, which updates at a learning rate of {lr:g} cannot make up for",
        f"For the effect of that value in torch's AdamW, set optimizer.weight_decay: {weight_decay * lr:.1e}.",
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
