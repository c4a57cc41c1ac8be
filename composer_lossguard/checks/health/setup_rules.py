"""Rules about a run's set-up that both the monitors and `lossguard check` apply. They need no torch."""

from typing import NamedTuple

# Above this ratio of decay to learning rate, the decay outweighs the updates. In torch's AdamW the ratio is the
# option `weight_decay` itself, which is usually 0.1.
_MAX_DECAY_OVER_LR = 20
# The decay alone shrinks the weights by exp(-weight_decay * steps). Up to this exponent, that does no harm.
_MAX_TOTAL_DECAY = 0.5
# No learning rate makes up for losing this share of every weight in each step.
_RUINOUS_DECAY = 0.1
# It takes this many end tokens, with none of them a label, to rule out chance.
_MIN_END_TOKENS = 16


class Mistake(NamedTuple):
    """One fault of a set-up."""

    reason: str
    """A short name for the kind of fault. Each kind is reported once."""
    problem: str
    advice: str


def erasing_decay(lr: float, weight_decay: float, steps: float) -> Mistake | None:
    """Return a mistake if a decoupled optimizer's weight decay would erase the weights.

    Unlike torch's AdamW, Composer's and llm-foundry's decoupled optimizers do not multiply the decay by the
    learning rate. So a value that is usual in AdamW is thousands of times too strong in them.
    """
    outweighs_updates = lr > 0 and weight_decay > _MAX_DECAY_OVER_LR * lr
    adds_up = weight_decay * steps > _MAX_TOTAL_DECAY
    erases_weights = weight_decay >= _RUINOUS_DECAY or (outweighs_updates and adds_up)
    if not erases_weights:
        return None

    if lr > 0:
        advice = f"For the effect of that value in torch's AdamW, set optimizer.weight_decay: {weight_decay * lr:.1e}."
    else:
        advice = "Lower optimizer.weight_decay."
    return Mistake(
        "weight decay",
        f"weight_decay is {weight_decay:g} in a decoupled optimizer, so a step at the full learning rate takes "
        f"{100 * weight_decay:g}% off every weight",
        advice,
    )


def unlabelled_end_token(endings: int, labelled: int) -> Mistake | None:
    """Return a mistake if the end token closes many texts and is never a label.

    `endings` counts the end tokens that follow a labelled token, and `labelled` those that are labels themselves.
    """
    if labelled > 0 or endings < _MIN_END_TOKENS:
        return None
    return Mistake(
        "end token",
        f"the end token closes {endings} texts and is never a label, so the model will not learn to stop",
        "If the padding token is the end token, give the tokenizer another, or mask padding by position and not by id.",
    )
