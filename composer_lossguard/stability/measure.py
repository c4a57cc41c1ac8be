"""`instability`: measures the early signs around a step, the same under any sharding, and reports alarming ones."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any, TypeVar

import torch
from composer import Trainer
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from composer_lossguard.core.guarded_step import StepExtension
from composer_lossguard.core.records import Step
from composer_lossguard.curves.trend import Curves
from composer_lossguard.libraries import fsdp
from composer_lossguard.libraries.composer import between_events
from composer_lossguard.libraries.ranks import Ranks
from composer_lossguard.libraries.torch import clean_name, is_compiled, norms
from composer_lossguard.libraries.train_state import TrainState
from composer_lossguard.libraries.transformers import logits_of
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.reporting.reporter import IncidentReporter
from composer_lossguard.stability.attention import AttentionWatch
from composer_lossguard.stability.metrics import Metric, Readings, StabilityMetrics
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.tensors import local_values

T = TypeVar("T")

# The cost must not grow with the model, so its layers, their tensors and those tensors' values are all sampled.
_LAYERS, _TENSORS_A_LAYER, _VALUES = 128, 8, 1024
_POSITIONS = 32
_NO_MATRIX = re.compile(r"bias$|norm|\bln", re.IGNORECASE)


def _layer_of(name: str) -> str:
    """The block that a weight is in, or else its module."""
    block = re.match(r".*?\.\d+(?=\.)", name)
    return block[0] if block else name.rpartition(".")[0] or name


def _spread(items: list[T], count: int) -> list[T]:
    return items[:: -(-len(items) // count) or 1]


def _matrices(model: nn.Module) -> dict[str, list[fsdp.Piece]]:
    by_layer = defaultdict(list)
    for piece in sorted(fsdp.pieces(model), key=lambda piece: clean_name(piece.name)):
        if piece.shape and 0 not in piece.shape and not _NO_MATRIX.search(piece.name):
            by_layer[_layer_of(clean_name(piece.name))].append(piece)
    return by_layer


def _layers_to_watch(model: nn.Module) -> list[str]:
    """Frozen ones too if there is room, as they may thaw. It is chosen once, while all ranks have the same model."""
    by_layer = _matrices(model)
    trained = [layer for layer, pieces in by_layer.items() if any(x.parameter.requires_grad for x in pieces)]
    return [*by_layer] if len(by_layer) <= _LAYERS else _spread(trained, _LAYERS)


class WeightSample:
    """Fixed positions in the whole weights. Each rank reads those that lie in its own shard."""

    def __init__(self, model: nn.Module, layers: list[str], ranks: Ranks) -> None:
        by_layer, self.layers = _matrices(model), layers
        trained = ([piece for piece in by_layer[layer] if piece.parameter.requires_grad] for layer in layers)
        chosen = [_spread(pieces, _TENSORS_A_LAYER) for pieces in trained]
        self.width = median([piece.shape[-1] for x in chosen for piece in x] or [1])
        self._positions: list[tuple[Tensor, Tensor]] = []
        # Weighted so that over all of its replicas, a value counts once.
        membership = torch.zeros(len(chosen), sum(map(len, chosen)), dtype=ranks.sum_dtype)
        for layer, piece in ((layer, piece) for layer, x in enumerate(chosen) for piece in x):
            count, device = math.prod(piece.shape), local_values(piece.parameter).device
            # An odd stride does not fall into step with the width of a matrix.
            if len(positions := piece.local_positions(torch.arange(0, count, -(-count // _VALUES) | 1))):
                membership[layer, len(self._positions)] = piece.shards / ranks.count
                self._positions.append((piece.parameter, positions.to(device, non_blocking=True)))
        self._membership = membership[:, : len(self._positions)].to(ranks.device, non_blocking=True)

    def read(self, pick: Callable[[Tensor], Tensor | None]) -> list[Tensor]:
        """`pick` takes a parameter, and gives its values or its gradient."""
        wholes = ((pick(parameter), positions) for parameter, positions in self._positions)
        taken = (torch.zeros_like(at) if x is None or x.is_sparse else local_values(x).take(at) for x, at in wholes)
        return [values.real.float() for values in taken]

    def squares_by_layer(self, *columns: list[Tensor]) -> Tensor:
        """This rank's part of each column's sum of squares."""
        if not self._positions:
            return self._membership.new_zeros(len(self.layers), len(columns))
        return self._membership @ torch.stack([norms(column) for column in columns], 1).to(self._membership).square()


def _largest_output_logit(outputs: Any) -> Tensor | None:
    """Above the mean of its position, because softmax ignores an offset."""
    if (logits := logits_of(outputs)) is None or not logits.numel():
        return None
    last = (logits[0, -_POSITIONS:] if logits.ndim > 2 else logits[:_POSITIONS]).float()
    last = last.where(last > torch.finfo(logits.dtype).min / 2, torch.nan)  # masked
    return (last - last.nanmean(-1, keepdim=True)).nan_to_num(0, 0, 0).amax()


class StabilityMeter:
    """One look costs two small all-reduces."""

    def __init__(self, train_state: TrainState, ranks: Ranks) -> None:
        self._train_state, self._ranks = train_state, ranks
        self.attention = AttentionWatch(train_state.model)
        self._trained: list[tuple[int, torch.Size]] = []
        self._layers = _layers_to_watch(train_state.model)
        self.sample = self._sample_of_trained()
        self._before: list[Tensor] = []

    def _sample_of_trained(self) -> WeightSample:
        trained = [(id(x), x.shape) for x in self._train_state.parameters() if x.requires_grad and not is_lazy(x)]
        is_the_same, self._trained = trained == self._trained, trained
        if is_the_same and trained:
            return self.sample
        return WeightSample(self._train_state.model, self._layers, self._ranks)

    def before_step(self) -> None:
        fsdp.drop_gathered_weights(self._train_state.model)
        self.sample = self._sample_of_trained()
        self._before, self.attention.peaks = self.sample.read(lambda weight: weight), {}

    def after_step(self, outputs: Any) -> Readings:
        sample, before = self.sample, self._before
        after, gradient = sample.read(lambda weight: weight), sample.read(lambda weight: weight.grad)
        # The gradient's size is over the values that have one: most rows of an embedding have none in a given step.
        ones, signs = [torch.ones_like(x) for x in after], [x.sign() for x in gradient]
        change = [now - then for now, then in zip(after, before, strict=True)]
        squares = self._ranks.sum_in_place(sample.squares_by_layer(ones, after, before, change, signs, gradient))
        count, size, size_before, update, pushed, push = squares.cpu().T
        by_layer = {Metric.WEIGHT_SIZE: size / count, Metric.UPDATE_RATIO: update / size_before}
        if eps := max((x["eps"] for x in self._train_state.groups if isinstance(x.get("eps"), float)), default=0):
            by_layer[Metric.GRAD_OVER_EPS] = push / pushed / eps**2
        readings = {sign: dict(zip(sample.layers, x.sqrt().tolist(), strict=True)) for sign, x in by_layer.items()}
        peaks = map(self.attention.peaks.get, self.attention.names)
        *attention, output = self._highest([*peaks, _largest_output_logit(outputs)])
        readings[Metric.ATTENTION_LOGIT] = dict(zip(self.attention.names, attention, strict=True))
        readings[Metric.OUTPUT_LOGIT] = {"output": output}
        finite = {
            sign: {layer: x for layer, x in values.items() if math.isfinite(x)} for sign, values in readings.items()
        }
        return {sign: values for sign, values in finite.items() if values}

    def _highest(self, peaks: list[Tensor | None]) -> list[float]:
        missing = torch.full((), -math.inf, device=self._ranks.device)
        own = torch.stack([missing if peak is None else peak.to(missing) for peak in peaks])
        return self._ranks.highest(own.nan_to_num(-math.inf, -math.inf, -math.inf))


class Stability(StepExtension):
    """It is a part of the step, unlike the other monitors, because it reads the weights before and after it."""

    def __init__(
        self,
        trainer: Trainer,
        train_state: TrainState,
        ranks: Ranks,
        curves: Curves,
        signs: StabilityMetrics,
        interval: int,
        reporter: IncidentReporter,
    ) -> None:
        self._trainer, self._model, self._curves, self._signs = trainer, train_state.model, curves, signs
        self._interval, self._reporter = interval, reporter
        self._metrics = StabilityMeter(train_state, ranks)
        self._can_watch = not is_compiled(train_state.wrapper)
        self._is_measuring = self._has_measured = self._wants_forward = False

    def before_step(self, step: Step, until_it_ends: Patches) -> None:
        self._is_measuring = self._curves.age >= self._signs.look_at
        if self._is_measuring:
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
        if not (self._is_measuring and step.decision.is_taken):
            return incidents
        readings = self._metrics.after_step(getattr(self._trainer.state, "outputs", None))
        self._log(step.number, readings)
        # A small net without attention may rightly grow its weights from 0 to any size.
        has_attention = self._metrics.attention.has_attention
        self._signs.weight_unit = self._metrics.sample.width**-0.5 if has_attention else math.inf
        self._signs.observe_loss(self._curves.age, self._curves.trend.level)
        alarms = self._signs.observe(self._curves.age, readings, self._interval)
        found = partial(Incident, Cause.INSTABILITY, batch=step.number)
        return [*(found(str(alarm), details=[alarm.detail()], advice=alarm.remedy) for alarm in alarms), *incidents]

    def _log(self, batch: int, readings: Readings) -> None:
        for sign, by_layer in readings.items():
            # The layer comes first, because MLflow's file store cannot hold one name beneath another.
            each = {f"stability/{layer or 'model'}/{sign}": x for layer, x in by_layer.items() if len(by_layer) > 1}
            self._reporter.metrics({f"stability/{sign}": by_layer[sign.reported_layer(by_layer)], **each})
            self._reporter.measure(batch, sign.value, by_layer)
        if not self._has_measured and self._metrics.attention.has_attention and Metric.ATTENTION_LOGIT not in readings:
            self._reporter.note(
                "this model hides its attention logits, as a compiled one does. The other early signs are watched"
            )
        self._has_measured = True
