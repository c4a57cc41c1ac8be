"""`label_leak`: a language model that can see the tokens that it is asked to predict."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.nn import functional

from composer_lossguard.data.next_token import label_offset, random_text
from composer_lossguard.health.base import Monitor, TakenStep
from composer_lossguard.libraries.transformers import is_encoder_decoder, logits_of
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.reporting.stored_state import Stored
from composer_lossguard.utils.batches import copy_to_host, token_ids

# By chance, one trial on a small batch can look like a leak.
_TRIALS = 8
_POSITIONS = 256
# Without logits to look at, a loss below this share of its start is the suspicion.
_SUSPICIOUS_SHARE = 0.25


@dataclass
class LastTest(Stored):
    """The loss at the last probe. The next waits until it has fallen a good deal further."""

    tested_at: float = math.inf


def _has_no_unlikely_token(microbatch: Any, outputs: Any) -> bool | None:
    """Real text always has some token that a model finds less likely than a guess among the batch's tokens."""
    logits, labels = logits_of(outputs), token_ids(microbatch, "labels")
    if logits is None or labels is None or logits.shape[:-1] != labels.shape:
        return None
    labels = labels.to(logits.device).long()
    labels = labels.where((labels >= 0) & (labels < logits.shape[-1]), -100)
    rows, length = max(1, _POSITIONS // labels.shape[1]), min(_POSITIONS, labels.shape[1]) - 1
    logits, chance = logits[:rows, -length - 1 : -1].float().mT, math.log(len(labels.unique()))
    alignments = labels[:rows, -length:], labels[:rows, -length - 1 : -1]  # the model may shift them, or not
    return length > 0 and any(
        0 < functional.cross_entropy(logits, x, reduction="none").max() < chance for x in alignments
    )


class LabelLeak(Monitor):
    """The step's own logits raise the suspicion, and a probe on random text settles it."""

    cause, Memory = Cause.LABEL_LEAK, LastTest
    section = "label_leak"

    def after_step(self, step: TakenStep) -> Iterator[Incident]:
        run, level, start = self.run, self.run.trend.level, self.run.trend.start or 0
        has_fallen = level < 0.97 * start and level < 0.7 * self.memory.tested_at and self.memory.tested_at > 0.01
        is_time = step.is_due and step.count >= run.window // 2
        if not (is_time and has_fallen) or is_encoder_decoder(run.train_state.model):
            return
        microbatch, ignore_index = copy_to_host(step.last_microbatch), run.options.tokens.ignore_index
        offset, is_suspect = label_offset(microbatch, ignore_index), _has_no_unlikely_token(microbatch, step.outputs)
        is_suspect = level < _SUSPICIOUS_SHARE * start if is_suspect is None else is_suspect
        if run.ranks.total(offset is None or not is_suspect) or offset is None:
            return
        self.memory.tested_at = level
        for trial in range(_TRIALS):
            losses = run.probe.losses("test for leaked labels", random_text(microbatch, offset, ignore_index, trial))
            if losses is None:
                return
            own, other = (x / run.ranks.count for x in run.ranks.sum({"own": losses[0], "other": losses[1]}).values())
            if not own < 0.9 * other:
                return
        yield Incident(
            self.cause,
            f"the model can see its labels: on random text, which nothing can predict, its loss is {own:.3g}, "
            f"against {other:.3g} with other random labels",
            details=[{"experiment": "random text", "own_labels": own, "other_labels": other}],
            advice="Check that the attention mask is causal, and that labels are shifted exactly once.",
        )
