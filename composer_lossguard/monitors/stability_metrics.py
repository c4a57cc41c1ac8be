"""Measures the early signs of instability around one step, layer by layer. It only reads."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from composer_lossguard.hosts import fsdp
from composer_lossguard.hosts.torch import clean_name, is_compiled, norms
from composer_lossguard.hosts.train_state import TrainState
from composer_lossguard.hosts.transformers import logits_of
from composer_lossguard.monitors.attention import AttentionWatch
from composer_lossguard.monitors.signs import Sign
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.tensors import local_values, sample

_VALUES, _POSITIONS = 1024, 32
_LAYERS, _TENSORS_A_LAYER = 128, 8


def _layer_of(name: str) -> str:
    """The block that a weight is in, or else its module."""
    block = re.match(r".*?\.\d+(?=\.)", name)
    return block[0] if block else name.rpartition(".")[0] or name


def _spread(items: list[Any], count: int) -> list[Any]:
    return items[:: -(-len(items) // count) or 1]


class SignCheck:
    def __init__(self, train_state: TrainState) -> None:
        self._train_state = train_state
        self._attention = AttentionWatch(train_state.model)
        self._can_watch = not is_compiled(train_state.wrapper)
        self._before: dict[str, Tensor] = {}
        # The cost must not grow with the number of tensors, so a model that has thousands is sampled.
        layers = defaultdict(list)
        for name, parameter in train_state.model.named_parameters():
            for piece, _ in fsdp.named_pieces(name, parameter, local_values(parameter)):
                if parameter.requires_grad and not re.search(r"bias$|norm|\bln", piece, re.IGNORECASE):
                    layers[_layer_of(clean_name(piece))].append((name, parameter, piece))
        self._layers = {layer: _spread(x, _TENSORS_A_LAYER) for layer, x in _spread([*layers.items()], _LAYERS)}

    @property
    def has_attention(self) -> bool:
        return self._attention.has_attention

    def _samples(self, pick: Callable[[Tensor], Tensor | None]) -> Iterator[tuple[str, Tensor]]:
        for layer, members in self._layers.items():
            parts = []
            for name, parameter, piece in members:
                if (whole := pick(parameter)) is not None:
                    values = dict(fsdp.named_pieces(name, parameter, local_values(whole))).get(piece)
                    parts += [sample(values, _VALUES)] if values is not None and values.numel() else []
            if parts:
                yield layer, torch.cat(parts)

    def before_step(self, patches: Patches) -> None:
        """Until `patches` closes, the step's first forward pass is watched."""
        model, first_pass = self._train_state.model, patches.enter_context(Patches())
        fsdp.drop_gathered_weights(model)
        self._before = dict(self._samples(lambda parameter: parameter))

        def forward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            first_pass.close()
            with self._attention.watching():
                return original(*args, **kwargs)

        if self._can_watch:
            first_pass.wrap(model, "forward", forward)

    def after_step(self, outputs: Any) -> dict[Sign, dict[str, float]]:
        before, self._before = self._before, {}
        after = {layer: x for layer, x in self._samples(lambda parameter: parameter) if layer in before}
        readings = {Sign.ATTENTION_LOGIT: self._attention.peaks, Sign.OUTPUT_LOGIT: {}}
        if (logits := logits_of(outputs)) is not None and logits.numel():
            last = logits[0, -_POSITIONS:] if logits.ndim > 2 else logits[:_POSITIONS]
            readings[Sign.OUTPUT_LOGIT] = {"output": last.nan_to_num(0, 0, 0).clamp(min=0).amax()}
        if self.has_attention:  # a small net without it may rightly grow its weights from 0 to any size
            readings[Sign.WEIGHT_SIZE] = {layer: x.square().mean().sqrt() for layer, x in after.items()}
        if changes := [after[layer] - before[layer] for layer in after if after[layer].shape == before[layer].shape]:
            readings[Sign.UPDATE_RATIO] = dict(
                zip(after, norms(changes) / norms([before[x] for x in after]), strict=False)
            )
        if eps := max(
            (group["eps"] for group in self._train_state.groups if isinstance(group.get("eps"), float)), default=0
        ):
            gradients = self._samples(lambda parameter: parameter.grad)
            # Over the values that have one: most rows of an embedding have none in a given step.
            readings[Sign.GRAD_OVER_EPS] = {layer: x.norm() / x.count_nonzero().sqrt() / eps for layer, x in gradients}
        values = [value.float() for by_layer in readings.values() for value in by_layer.values()]
        read = iter(torch.stack([value.to(values[0].device) for value in values]).tolist() if values else [])
        return {sign: {layer: next(read) for layer in by_layer} for sign, by_layer in readings.items()}
