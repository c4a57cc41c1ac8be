"""Guards one evaluator's pass. The ranks compare notes once, at its end."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from composer import State
from torch import Tensor
from torchmetrics import Metric

from composer_lossguard.core import messages
from composer_lossguard.core.loss_repair import is_supervised
from composer_lossguard.core.rank_report import RankReport, Violations
from composer_lossguard.libraries.composer import composer_model, transforms_microbatches
from composer_lossguard.libraries.ranks import Ranks
from composer_lossguard.libraries.torch import is_compiled
from composer_lossguard.options.sections import GuardOptions
from composer_lossguard.reporting.causes import Action, Cause
from composer_lossguard.reporting.incidents import MAX_DETAILS, Incident
from composer_lossguard.reporting.reporter import IncidentReporter
from composer_lossguard.tokens.check import TokenCheck
from composer_lossguard.utils.batches import row_count
from composer_lossguard.utils.patching import Patches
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


class GuardedEvaluation:
    """Keeps bad token ids from the model, and looks for non-finite outputs and metrics."""

    def __init__(self, state: State, ranks: Ranks, options: GuardOptions, reporter: IncidentReporter) -> None:
        self._state, self._ranks, self._options, self._reporter = state, ranks, options, reporter
        self._model = composer_model(state)
        is_transformed = any(
            transforms_microbatches(x.dataloader) for x in state.evaluators if x.label == state.dataloader_label
        )
        self._tokens = TokenCheck(self._model, options.tokens, is_transformed, is_compiled(state.model))
        self._bad_tokens = Violations()
        self._is_watched = False
        is_on = options.eval.action != "ignore"
        self._check = EvalCheck(options.tokens.ignore_index, self._tokens.vocabulary.shifts_labels) if is_on else None

    def _watch(self, method: str, until_next_event: Patches) -> None:
        if self._is_watched:
            until_next_event.wrap(self._model, method, self._watched)

    def _watched(self, method: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        found = Violations()
        columns = dict(batch) if isinstance(batch, dict) else batch  # a model may take the labels out
        with self._tokens.watching(lambda: columns, range(row_count(batch)), found):
            result = method(batch, *args, **kwargs)
        self._keep(found)
        return result

    def _keep(self, found: Violations) -> None:
        self._bad_tokens.count += found.count
        self._bad_tokens.describers += found.describers[: MAX_DETAILS - len(self._bad_tokens.describers)]

    def begin_batch(self) -> None:
        self._state.batch, found = self._tokens.replace_bad_ids(self._state.batch)
        self._keep(found)
        self._is_watched = self._tokens.lookups is not None and self._tokens.lookups.is_new(self._state.batch)

    def before_forward(self, until_next_event: Patches) -> None:
        self._watch("eval_forward", until_next_event)
        if self._check:
            self._check.before_forward(self._state.batch)

    def after_forward(self, until_next_event: Patches) -> None:
        self._watch("update_metric", until_next_event)
        if self._check:
            self._check.after_forward(self._state.outputs)

    def end(self) -> list[Incident]:
        state, ranks, options, label = self._state, self._ranks, self._options, str(self._state.dataloader_label)
        batch = int(state.timestamp.batch)
        values = {name: float(x) for name, x in tensors_in(state.eval_metric_values) if x.numel() == 1}
        self._reporter.measure(batch, "eval", {f"{label}/{name}": x for name, x in values.items()})
        if not self._check and options.tokens.action == "ignore":
            return []
        count = int(self._bad_tokens.count)
        # On a GPU it is not known in time which batches to keep for their details.
        details = self._bad_tokens.details() or ([{"key": "a batch", "count": count}] if count else [])
        tokens = [{**detail, "evaluator": label} for detail in details]
        metrics = state.eval_metrics.get(label, {}), state.eval_metric_values
        own = RankReport(ranks.rank, ranks.hostname, tokens=tokens, token_count=count)
        gathered = ranks.gather((own, self._check and self._check.report(*metrics, ranks.rank, ranks.hostname)))
        incidents = []
        if any(report.tokens for report, _ in gathered):
            found = messages.of_tokens([report for report, _ in gathered])
            found = replace(found, text=f"in evaluator {label!r}, {found.text}")
            incidents.append(found.answered(batch, options.tokens.action, options.dry_run, Action.REPLACE))
        checked = [report for _, report in gathered if report]
        for name in empty_metrics(checked):
            self._reporter.note(f"metric {name!r} of evaluator {label!r} is empty: it saw no samples")
        if nonfinite := incident_of(label, checked):
            incidents.append(nonfinite.answered(batch, options.eval.action, options.dry_run))
        return incidents
