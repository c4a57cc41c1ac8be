"""Tells a microbatch's real tokens from its padding."""

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from composer_lossguard.moe.blocks import Block, lineage, modules_by_name
from composer_lossguard.utils.patching import Patches, UncopiedHook


class Padding:
    """Knows the padding of the tokens that are going through the model.

    A model may build rows of its own from the batch, as DPO does. So the `attention_mask` that a module above the
    routers is called with takes precedence over the batch's.
    """

    def __init__(self, model: nn.Module, blocks: list[Block]) -> None:
        tokenizer = getattr(model, "tokenizer", None)
        self._pad_token_id = getattr(tokenizer, "pad_token_id", None)
        if self._pad_token_id == getattr(tokenizer, "eos_token_id", None):
            self._pad_token_id = None
        self._mask_takers = _mask_takers(model, blocks)
        self._in_batch: Tensor | None = None
        self._use(None)

    def _use(self, is_real: Tensor | None) -> None:
        self._is_real = is_real
        self._flat_masks: dict[bool, Tensor] = {}

    def install(self, patches: Patches) -> None:
        for module, parameter_names in self._mask_takers.items():
            hook = UncopiedHook(partial(self._before_call, parameter_names))
            patches.hook(module.register_forward_pre_hook(hook, with_kwargs=True))

    def begin(self, microbatch: Any) -> None:
        self._in_batch = self._real_tokens(microbatch)
        self._use(self._in_batch)

    def mask_for(self, tokens: int, input_shape: Sequence[int]) -> Tensor | None:
        """Return which of a router's tokens are real, or None if it got another number than the mask holds."""
        is_real = self._is_real
        if is_real is None or is_real.numel() != tokens:
            return None
        is_sequence_first = is_real.shape != input_shape[:2] and is_real.shape[::-1] == input_shape[:2]
        if is_sequence_first not in self._flat_masks:
            self._flat_masks[is_sequence_first] = (is_real.T if is_sequence_first else is_real).flatten()
        return self._flat_masks[is_sequence_first]

    @torch.compiler.disable
    def _before_call(self, names: list[str], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        is_real = self._real_tokens(dict(zip(names, args, strict=False)) | kwargs)
        self._use(self._in_batch if is_real is None else is_real)

    def _real_tokens(self, inputs: Any) -> Tensor | None:
        """Return a mask of the tokens that are not padding, or None if that cannot be told."""
        if not isinstance(inputs, Mapping):
            return None
        attention_mask = inputs.get("attention_mask")
        if isinstance(attention_mask, Tensor) and attention_mask.ndim < 4:
            return attention_mask != 0
        ids = inputs.get("input_ids")
        if isinstance(ids, Tensor) and self._pad_token_id is not None:
            return ids != self._pad_token_id
        return None


def _mask_takers(model: nn.Module, blocks: list[Block]) -> dict[nn.Module, list[str]]:
    """Return the modules above the list of layers that take an `attention_mask`, each with its parameters' names."""
    modules = modules_by_name(model)
    takers = {}
    for block in blocks:
        for name in reversed(list(lineage(block.name))):
            module = modules[name]
            if isinstance(module, nn.ModuleList):
                break
            if module not in takers:
                takers[module] = list(inspect.signature(module.forward).parameters)
    return {module: names for module, names in takers.items() if "attention_mask" in names}


def is_counted(scores: Tensor, is_real: Tensor | None) -> Tensor:
    """Return which tokens say something about the router: those that are real, and whose best score is finite."""
    is_finite = scores.amax(-1).isfinite()
    if is_real is None:
        return is_finite
    return is_finite & is_real
