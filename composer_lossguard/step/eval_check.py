"""Non-finite losses, outputs and metrics of one evaluator."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import MAX_DETAILS, Incident
from composer_lossguard.step.labels import is_supervised
from composer_lossguard.utils.tensors import local_values, nonfinite, tensors_in
from composer_lossguard.utils.text import named_ranks


@dataclass(frozen=True)
class MetricView:
    """One rank's view of a metric whose value, over all ranks, is not finite."""

    value: str
    saw_samples: bool
    own_state_is_bad: bool


@dataclass(frozen=True)
class EvalReport:
    """What one rank found in an evaluation."""

    rank: int
    hostname: str
    outputs: list[dict[str, Any]]
    metrics: dict[str, MetricView]


class EvalCheck:
    """Keeps one running value per output on the device, and reads them when the evaluator ends."""

    def __init__(self, ignore_index: int, shifted: bool) -> None:
        self._ignore_index, self._shifted = ignore_index, shifted
        self._supervised: bool | Tensor = True
        self._worst: dict[str, Tensor] = {}

    def before_forward(self, batch: Any) -> None:
        # Hugging Face models take the labels out of the batch.
        self._supervised = is_supervised(batch, self._ignore_index, self._shifted)

    def after_forward(self, outputs: Any) -> None:
        for name, output in tensors_in(outputs):
            values = local_values(output)
            if not values.is_floating_point() or not values.numel():
                continue
            if values.ndim == 0 or name.endswith("loss"):
                worst = values.abs().amax().float()
                worst = torch.where(torch.as_tensor(self._supervised), worst, 0.0)  # a mean over nothing
            else:
                worst = values.amax().float().clamp(min=0)  # masked logits are -inf on purpose
            name = name or "output"
            self._worst[name] = torch.maximum(worst, self._worst.get(name, worst))

    def report(self, metrics: Mapping[str, Metric], values: Mapping[str, Any], rank: int, hostname: str) -> EvalReport:
        outputs = [{"output": name, "value": kind} for name, kind in nonfinite([*self._worst.items()])]
        views = {}
        for name, metric in metrics.items():
            if bad := nonfinite([*tensors_in(values.get(name))]):
                own_state = [*tensors_in(_state_of(metric))]
                saw_samples = any(bool(tensor.any()) for _, tensor in own_state) and _was_updated(metric)
                views[name] = MetricView(bad[0][1], saw_samples, bool(nonfinite(own_state)))
        return EvalReport(rank, hostname, outputs[:MAX_DETAILS], views)


def _state_of(metric: Metric) -> list[Any]:
    return [part.metric_state for part in metric.modules() if isinstance(part, Metric)]


def _was_updated(metric: Metric) -> bool:
    return any(part.update_called for part in metric.modules() if isinstance(part, Metric))


def empty_metrics(reports: list[EvalReport]) -> list[str]:
    """Metrics that are not finite only because no rank gave them a sample."""
    views = [(name, view) for report in reports for name, view in report.metrics.items()]
    return sorted({name for name, _ in views} - {name for name, view in views if view.saw_samples})


def incident_of(label: str, reports: list[EvalReport]) -> Incident | None:
    empty = empty_metrics(reports)
    located, unlocated = [], {}
    for report in reports:
        place = {"rank": report.rank, "host": report.hostname, "evaluator": label}
        located += [{**place, **output} for output in report.outputs]
        for name, view in report.metrics.items():
            if name not in empty:
                unlocated[name] = {"evaluator": label, "metric": name, "value": view.value}
                if view.own_state_is_bad or len(reports) == 1:
                    located.append({**place, **unlocated[name]})
    named = {detail.get("metric") for detail in located}
    details = located + [detail for name, detail in unlocated.items() if name not in named]
    if not details:
        return None
    subjects = dict.fromkeys(
        f"{kind} {detail[kind]!r} is {detail['value']}"
        for detail in details
        for kind in ("output", "metric")
        if kind in detail
    )
    ranks = sorted({detail["rank"] for detail in located})
    where = f" on {named_ranks(ranks)}" if ranks else ""
    return Incident(
        Cause.NONFINITE_EVAL, f"in evaluator {label!r}{where}, {', '.join([*subjects][:4])}", ranks, details
    )
