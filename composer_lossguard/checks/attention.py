"""Measures the largest attention logit of each layer, from a few queries of a forward pass that runs anyway."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from composer_lossguard.libraries import foundry
from composer_lossguard.libraries.call_watch import watching_calls
from composer_lossguard.libraries.dispatch import flash_attention_inputs, outside_dispatch_modes
from composer_lossguard.libraries.torch import clean_name
from composer_lossguard.step.containment import Containment
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.tensors import is_plain

# At most this many rows of a microbatch are sampled, and in each this many queries and keys.
_ROWS = 2
_QUERIES = 16
_KEYS = 512
# An additive mask is at least this negative.
_MASK_VALUE = -1e4
# In a model without attention modules, the calls are numbered, up to this many.
_MAX_UNNAMED_LAYERS = 64


class AttentionWatch:
    """Measures attention logits while a forward pass runs.

    It recognises torch's and flash-attn's fused attention, `nn.MultiheadAttention`, a softmax in an attention
    module, and each of MPT's attention functions.
    """

    def __init__(self, model: nn.Module, containment: Containment) -> None:
        self._containment = containment
        self._modules = _attention_modules(model)
        self.has_attention = bool(self._modules)
        self.names = list(self._modules) or [f"attention {index}" for index in range(_MAX_UNNAMED_LAYERS)]
        """The names that may appear in `peaks`. They are the same on every rank."""
        self.peaks: dict[str, Tensor] = {}
        """The largest logit of each layer that has been measured."""
        self._module_stack: list[str] = []
        self._is_in_mpt_attention = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Measure the forward pass that runs meanwhile.

        Watching slows every call down, so a model with attention modules is watched only inside those.
        """
        self.peaks = {}
        with Patches() as patches:
            if not self.has_attention:
                patches.enter_context(watching_calls(self._on_torch_call))
            for name, module in self._modules.items():
                patches.wrap(module, "forward", partial(self._run_module, name))
                if foundry.is_foundry(module, "GroupedQueryAttention"):
                    patches.wrap(module, "attn_fn", self._run_mpt_attention)
            yield

    def _run_module(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run an attention module's forward pass, and watch the torch calls that it makes."""
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        with Patches() as patches:
            if not self._module_stack:
                patches.enter_context(watching_calls(self._on_torch_call))
            self._module_stack.append(name)
            patches.callback(self._module_stack.pop)
            return forward(*args, **kwargs)

    def _run_mpt_attention(
        self, attend: Callable[..., Any], query: Tensor, key: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """Measure the inputs of MPT's attention function, and run it without measuring the calls inside it again."""
        if torch.compiler.is_compiling():
            return attend(query, key, *args, **kwargs)
        self._containment.call(self._measure, _peak_of_mpt, query, key, kwargs)
        self._is_in_mpt_attention = True
        try:
            return attend(query, key, *args, **kwargs)
        finally:
            self._is_in_mpt_attention = False

    def _on_torch_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Measure the call if it computes attention, and return its arguments as they are."""
        name = getattr(function, "__name__", "")
        # This spares most calls the containment. Every attention function has "attention" or "attn" in its name.
        if name == "softmax" or "att" in name:
            self._containment.call(self._measure_call, function, name, args, kwargs)
        return args

    def _measure_call(self, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if function is functional.scaled_dot_product_attention:
            query = args[0] if len(args) > 0 else kwargs["query"]
            key = args[1] if len(args) > 1 else kwargs["key"]
            self._measure(_peak_of_sdpa, query, key, kwargs.get("scale"))
        elif name == "softmax":
            if args and self._are_attention_logits(args[0]):
                self._measure(_peak_of_logits, args[0])
        elif function is functional.multi_head_attention_forward:
            query, key, _, width, heads, weight, bias = args[:7]
            if weight is not None and query.ndim == 3:
                self._measure(_peak_of_multihead_attention, query, key, width, heads, weight, bias)
        else:
            flash_inputs = flash_attention_inputs(name, args)
            if flash_inputs:
                self._measure(_peak_of_flash_attention, *flash_inputs)

    def _are_attention_logits(self, logits: Tensor) -> bool:
        """Return whether the input of a softmax is shaped like attention logits. Outside a module, be stricter."""
        if self._module_stack:
            return logits.ndim in (3, 4)
        return logits.ndim == 4 and logits.shape[-1] == logits.shape[-2]

    def _measure(self, compute_peak: Callable[..., Tensor], tensor: Any, *more: Any) -> None:
        """Record `compute_peak(tensor, *more)` for the current layer, unless it has a higher peak already."""
        if self._is_in_mpt_attention or not is_plain(tensor) or not tensor.numel():
            return
        if self._module_stack:
            name = self._module_stack[-1]
        else:
            name = f"attention {len(self.peaks)}"
        try:
            with torch.no_grad(), torch.autocast(tensor.device.type, enabled=False), outside_dispatch_modes():
                peak = compute_peak(tensor, *more)
                self.peaks[name] = torch.maximum(peak, self.peaks.get(name, peak))
        except (IndexError, ValueError, RuntimeError):
            pass  # An unknown layout goes unmeasured, and does not cost the other metrics.


def _attention_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules whose class is named after attention, by their names in the unwrapped model."""
    modules = {}
    for name, module in model.named_modules():
        class_name = type(module).__name__.lower()
        if "attention" in class_name or "attn" in class_name:
            modules[clean_name(name)] = module
    return modules


def _peak_of_sdpa(query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    """Return the peak for the inputs of `scaled_dot_product_attention`, which may lack the dimension of heads."""
    if query.ndim == 3:
        query = query[:, None]
    if is_plain(key) and key.ndim == 3:
        key = key[:, None]
    return _peak_of_vectors(query, key, scale)


def _peak_of_flash_attention(query: Tensor, key: Tensor, scale: float) -> Tensor:
    """Return the peak for flash-attn's inputs, whose shape is (row, position, head, width)."""
    return _peak_of_vectors(query.transpose(1, 2), key.transpose(1, 2), scale)


def _peak_of_mpt(query: Tensor, key: Tensor, options: dict[str, Any]) -> Tensor:
    """Return the peak for the inputs of MPT's attention functions, whose heads are not yet split."""
    queries = _split_heads(query, options["n_heads"])
    keys = _split_heads(key, options["kv_n_heads"])
    return _peak_of_vectors(queries, keys, options.get("softmax_scale"))


def _peak_of_multihead_attention(
    query: Tensor, key: Tensor, width: int, heads: int, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """Return the peak for the inputs of `nn.MultiheadAttention`, whose shape is (position, row, width).

    That layer projects its inputs itself. `weight` and `bias` hold the projections of queries, keys and values.
    """

    def project(inputs: Tensor, index: int) -> Tensor:
        rows = inputs[:, :_ROWS].transpose(0, 1).float()
        own_weight = weight.split(width)[index].float()
        own_bias = None
        if bias is not None:
            own_bias = bias.split(width)[index].float()
        return _split_heads(functional.linear(rows, own_weight, own_bias), heads)

    return _peak_of_vectors(project(query, 0), project(key, 1), scale=1 / math.sqrt(width / heads))


def _peak_of_vectors(query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    """Return the peak for a sample of queries and keys, whose shape is (row, head, position, width).

    Only the keys up to a query's own position count: nothing trains the logits that a causal mask hides.
    """
    query_length = query.shape[-2]
    key_length = key.shape[-2]
    query_positions = _sample_query_positions(query_length, query.device)
    key_positions = torch.arange(0, key_length, math.ceil(key_length / _KEYS), device=key.device)
    queries = query[:_ROWS, :, query_positions].float()
    keys = key[:_ROWS, :, key_positions].float()

    # Under grouped-query attention, several query heads share one key head.
    key_heads = keys.shape[1]
    grouped_queries = queries.unflatten(1, (key_heads, -1))
    scale = scale or query.shape[-1] ** -0.5
    logits = grouped_queries @ keys[:, :, None].mT * scale

    # If there are more keys than queries, the extra ones come first, as those of a cache do.
    extra_keys = max(0, key_length - query_length)
    is_visible = key_positions <= query_positions[:, None] + extra_keys
    return _centred_peak(logits, is_visible)


def _peak_of_logits(logits: Tensor) -> Tensor:
    """Return the peak for a sample of the logits that eager attention has computed, with its mask added."""
    query_positions = _sample_query_positions(logits.shape[-2], logits.device)
    logits = logits[:_ROWS][..., query_positions, :].float()

    # A mask adds a huge negative number. When real logits blow up, some get very negative too. To keep those from
    # counting as masked, the threshold falls as the largest logit grows.
    largest = logits.amax().clamp(min=0)
    masked_below = (-100 * largest).clamp(max=_MASK_VALUE / 2)
    return _centred_peak(logits, is_visible=logits > masked_below)


def _centred_peak(logits: Tensor, is_visible: Tensor) -> Tensor:
    """Return the most by which a visible logit exceeds the mean for its query. Softmax ignores an offset."""
    visible_count = is_visible.sum(-1, keepdim=True).clamp(min=1)
    mean = logits.where(is_visible, 0).sum(-1, keepdim=True) / visible_count
    return (logits - mean).where(is_visible, 0).amax()


def _sample_query_positions(length: int, device: torch.device) -> Tensor:
    """Return evenly spaced positions, from the last one back."""
    stride = max(2, math.ceil(length / _QUERIES))
    return torch.arange(length - 1, -1, -stride, device=device)


def _split_heads(values: Tensor, heads: int) -> Tensor:
    """Reshape the sampled rows from (row, position, head * width) to (row, head, position, width)."""
    return values[:_ROWS].unflatten(-1, (heads, -1)).transpose(1, 2)
