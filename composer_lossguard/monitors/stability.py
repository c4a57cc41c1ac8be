"""`instability`: looks at the early signs when it is time, logs them, and reports those that have grown alarming."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from composer import Trainer

from composer_lossguard.hosts.composer import between_events
from composer_lossguard.hosts.ranks import Ranks
from composer_lossguard.hosts.torch import is_compiled
from composer_lossguard.hosts.train_state import TrainState
from composer_lossguard.monitors.signs import Readings, Sign, Signs
from composer_lossguard.monitors.stability_metrics import StabilityMetrics
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.reporting.reporter import IncidentReporter
from composer_lossguard.step.attempt import Step
from composer_lossguard.step.curves import Curves
from composer_lossguard.step.step import StepExtension
from composer_lossguard.utils.patching import Patches


class Stability(StepExtension):
    """It is a part of the step, unlike the other monitors, because it reads the weights before and after it."""

    def __init__(
        self,
        trainer: Trainer,
        train_state: TrainState,
        ranks: Ranks,
        curves: Curves,
        signs: Signs,
        interval: int,
        reporter: IncidentReporter,
    ) -> None:
        self._trainer, self._model, self._curves, self._signs = trainer, train_state.model, curves, signs
        self._interval, self._reporter = interval, reporter
        self._metrics = StabilityMetrics(train_state, ranks)
        self._can_watch = not is_compiled(train_state.wrapper)
        self._is_looking = self._has_looked = self._wants_forward = False

    def before_step(self, step: Step, until_it_ends: Patches) -> None:
        self._is_looking = self._curves.age >= self._signs.look_at
        if self._is_looking:
            self._metrics.before_step()
            self._wants_forward = self._can_watch
            between_events(until_it_ends, self._trainer, self._watch_first_forward)

    def _watch_first_forward(self, patches: Patches) -> None:
        def forward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            self._wants_forward = False
            with self._metrics.attention.watching():
                return original(*args, **kwargs)

        if self._wants_forward:
            patches.wrap(self._model, "forward", forward)

    def after_step(self, step: Step, incidents: list[Incident]) -> list[Incident]:
        if not (self._is_looking and step.decision.is_taken):
            return incidents
        readings = self._metrics.after_step(getattr(self._trainer.state, "outputs", None))
        self._log(step.number, readings)
        # A small net without attention may rightly grow its weights from 0 to any size.
        has_attention = self._metrics.attention.has_attention
        self._signs.weight_unit = self._metrics.sample.width**-0.5 if has_attention else math.inf
        alarms = self._signs.observe(self._curves.age, readings, self._interval)
        found = partial(Incident, Cause.INSTABILITY, batch=step.number)
        return [*(found(str(alarm), details=[alarm.detail()], advice=alarm.remedy) for alarm in alarms), *incidents]

    def _log(self, batch: int, readings: Readings) -> None:
        for sign, by_layer in readings.items():
            # The layer comes first, because MLflow's file store cannot hold one name beneath another.
            each = {f"stability/{layer or 'model'}/{sign}": x for layer, x in by_layer.items() if len(by_layer) > 1}
            self._reporter.metrics({f"stability/{sign}": by_layer[sign.reported_layer(by_layer)], **each})
            self._reporter.measure(batch, sign.value, by_layer)
        if not self._has_looked and self._metrics.attention.has_attention and Sign.ATTENTION_LOGIT not in readings:
            self._reporter.note(
                "this model hides its attention logits, as a compiled one does. The other early signs are watched"
            )
        self._has_looked = True
