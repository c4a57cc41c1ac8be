"""Looks at the early signs when the policy wants it, and logs them."""

import math
from typing import Any

from composer_lossguard.hosts.ranks import Ranks
from composer_lossguard.hosts.train_state import TrainState
from composer_lossguard.monitors.signs import Sign
from composer_lossguard.monitors.stability_metrics import SignCheck
from composer_lossguard.reporting.causes import Action
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.reporting.reporter import IncidentReporter
from composer_lossguard.step import messages as accounts
from composer_lossguard.step.policy import Policy
from composer_lossguard.utils.patching import Patches


class Stability:
    def __init__(self, train_state: TrainState, ranks: Ranks, policy: Policy, reporter: IncidentReporter) -> None:
        self._ranks, self._policy, self._reporter = ranks, policy, reporter
        self._check = SignCheck(train_state)
        self._is_looking = self._has_looked = False

    def before_step(self, during: Patches) -> None:
        self._is_looking = self._policy.wants_signs
        if self._is_looking:
            self._check.before_step(during)

    def after_step(self, batch: int, is_taken: bool, outputs: Any) -> list[Incident]:
        if not (self._is_looking and is_taken):
            return []
        readings: dict[Sign, dict[str, float]] = {}
        for own in self._ranks.gather(self._check.after_step(outputs)):
            for sign, by_layer in own.items():
                worse = min if sign is Sign.GRAD_OVER_EPS else max
                for layer, value in by_layer.items():
                    if math.isfinite(value):
                        merged = readings.setdefault(sign, {})
                        merged[layer] = worse(value, merged.get(layer, value))
        for sign, by_layer in readings.items():
            # The layer comes first, because MLflow's file store cannot hold one name beneath another.
            figures = {
                f"stability/{layer or 'model'}/{sign}": value for layer, value in by_layer.items() if len(by_layer) > 1
            }
            self._reporter.metrics({f"stability/{sign}": by_layer[sign.worst(by_layer)], **figures})
            self._reporter.measure(batch, sign.value, by_layer)
        if not self._has_looked and self._check.has_attention and Sign.ATTENTION_LOGIT not in readings:
            self._reporter.note(
                "this model hides its attention logits, as a compiled one does. The other early signs are watched"
            )
        self._has_looked = True
        return [accounts.of_alarm(alarm).decided(batch, Action.WARN) for alarm in self._policy.read_signs(readings)]
