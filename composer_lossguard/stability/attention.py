"""The largest attention logit of each layer, from a few queries of a forward pass that runs anyway."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from composer_lossguard.libraries import foundry
from composer_lossguard.libraries.torch import (
    clean_name,
    flash_attention_inputs,
    outside_dispatch_modes,
    watching_calls,
)
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.tensors import is_plain

_ROWS, _QUERIES, _KEYS = 2, 16, 512
_MASKED = -1e4
_UNNAMED = 64


def _spread(length: int, count: int, device: torch.device) -> Tensor:
    """Positions, from the last one back."""
    return torch.arange(length - 1, -1, -max(2, -(-length // count)), device=device)


def _peak(logits: Tensor, is_seen: Tensor) -> Tensor:
    """Above the mean of the keys that a query sees, because softmax ignores an offset."""
    mean = logits.where(is_seen, 0).sum(-1, keepdim=True) / is_seen.sum(-1, keepdim=True).clamp(min=1)
    return (logits - mean).where(is_seen, 0).amax()


def _of_vectors(query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    """Both are (row, head, position, width). Only earlier keys count: nothing trains the logits that a mask hides."""
    query_at = _spread(query.shape[-2], _QUERIES, query.device)
    key_at = torch.arange(0, key.shape[-2], -(-key.shape[-2] // _KEYS), device=key.device)
    queries, keys = query[:_ROWS, :, query_at].float(), key[:_ROWS, :, key_at].float()
    logits = queries.unflatten(1, (keys.shape[1], -1)) @ keys[:, :, None].mT * (scale or query.shape[-1] ** -0.5)
    return _peak(logits, key_at <= query_at[:, None] + max(0, key.shape[-2] - query.shape[-2]))


def _of_matrix(logits: Tensor) -> Tensor:
    """Eager attention has built it already, with its mask added."""
    logits = logits[:_ROWS][..., _spread(logits.shape[-2], _QUERIES, logits.device), :].float()
    # A mask adds a huge negative number. Where the logits are huge themselves, they are so on both sides of 0.
    return _peak(logits, logits > (-100 * logits.amax().clamp(min=0)).clamp(max=_MASKED / 2))


def _heads(values: Tensor, count: int) -> Tensor:
    """From (row, position, all widths)."""
    return values[:_ROWS].unflatten(-1, (count, -1)).transpose(1, 2)


class AttentionWatch:
    """Sees torch's and flash-attn's fused attention, a softmax in an attention module, and each kind of MPT's."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = {
            clean_name(name): module
            for name, module in model.named_modules()
            if any(word in type(module).__name__.lower() for word in ("attention", "attn"))
        }
        self.has_attention = bool(self._modules)
        self.names = list(self._modules) or [f"attention {index}" for index in range(_UNNAMED)]
        """The same on every rank."""
        self._inside: list[str] = []
        self._is_in_mpt = False
        self.peaks: dict[str, Tensor] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Measure the forward pass that runs meanwhile.

        Watching slows every call down, so a model with attention modules is watched only inside those.
        """
        with Patches() as patches:
            if not self.has_attention:
                patches.enter_context(watching_calls(self._look_at_call))
            for name, module in self._modules.items():
                patches.wrap(module, "forward", partial(self._enter, name))
                if foundry.is_foundry(module, "GroupedQueryAttention"):
                    patches.wrap(module, "attn_fn", self._mpt_attention)
            yield

    def _enter(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        with Patches() as inside:
            if not self._inside:
                inside.enter_context(watching_calls(self._look_at_call))
            self._inside.append(name)
            inside.callback(self._inside.pop)
            return forward(*args, **kwargs)

    def _mpt_attention(self, attend: Callable[..., Any], query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return attend(query, key, *args, **kwargs)
        heads = kwargs["n_heads"]
        key_heads = kwargs["kv_n_heads"]
        scale = kwargs.get("softmax_scale")
        self._note(lambda: _of_vectors(_heads(query, heads), _heads(key, key_heads), scale), query)
        self._is_in_mpt = True
        try:
            return attend(query, key, *args, **kwargs)
        finally:
            self._is_in_mpt = False

    def _note(self, measure: Callable[[], Tensor], like: Any) -> None:
        if self._is_in_mpt or not is_plain(like) or not like.numel():
            return
        name = self._inside[-1] if self._inside else f"attention {len(self.peaks)}"
        try:
            with torch.no_grad(), torch.autocast(like.device.type, enabled=False), outside_dispatch_modes():
                peak = measure()
                self.peaks[name] = torch.maximum(peak, self.peaks.get(name, peak))
        except (IndexError, ValueError, RuntimeError):
            pass  # a layout that it does not know must not stop one rank

    def _look_at_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Measure the call if it is one of attention, and return its arguments as they are."""
        name = getattr(function, "__name__", "")
        if function is functional.scaled_dot_product_attention:
            given = (*args, *(kwargs[x] for x in ("query", "key")[len(args) :]))
            query, key = (x[:, None] if is_plain(x) and x.ndim == 3 else x for x in given[:2])
            self._note(lambda: _of_vectors(query, key, kwargs.get("scale")), query)
        elif name == "softmax" and args and (args[0].ndim == 4 or (args[0].ndim == 3 and self._inside)):
            if self._inside or args[0].shape[-1] == args[0].shape[-2]:
                self._note(lambda: _of_matrix(args[0]), args[0])
        elif function is functional.multi_head_attention_forward and args[5] is not None and args[0].ndim == 3:
            self._note(partial(_of_torch_layer, *args[:7]), args[0])
        elif inputs := flash_attention_inputs(name, args):
            self._note(lambda: _of_vectors(inputs[0].transpose(1, 2), inputs[1].transpose(1, 2), None), inputs[0])
        return args


def _of_torch_layer(query: Tensor, key: Tensor, _: Tensor, width: int, heads: int, weight: Tensor, bias: Any) -> Tensor:
    """torch.nn.MultiheadAttention, which projects its inputs itself."""
    biases = [None, None] if bias is None else bias.float().split(width)
    projected = (
        functional.linear(x[:, :_ROWS].transpose(0, 1).float(), matrix.float(), offset)
        for x, matrix, offset in zip((query, key), weight.split(width), biases, strict=False)
    )
    queries, keys = (_heads(x, heads) for x in projected)
    return _of_vectors(queries, keys, 1 / math.sqrt(width / heads))
