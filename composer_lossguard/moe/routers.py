"""Finds the routers of an MoE model, and reads their logits and choices."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from composer_lossguard.hosts import foundry, megablocks, transformers
from composer_lossguard.hosts.torch import clean_name, outside_dispatch_modes
from composer_lossguard.utils.patching import UncopiedHook


@dataclass(frozen=True)
class Router:
    """One layer's router."""

    name: str
    experts: int
    top_k: int
    gate: nn.Module
    """The layer whose output is the logits."""
    owner: nn.Module
    """The module that calls the gate and chooses the experts."""
    normalizes_weights: bool
    returns_choice: bool = True
    """Whether the owner returns scores, weights and chosen experts."""

    @property
    def gate_name(self) -> str:
        return f"{self.name}.{'layer' if self.returns_choice else 'gate'}"

    def on_logits(self, receive: Callable[[Tensor], None]) -> RemovableHandle:
        return self.gate.register_forward_hook(UncopiedHook(lambda module, inputs, logits: receive(logits)))

    def on_choices(self, receive: Callable[[Tensor, Tensor], None]) -> RemovableHandle:
        """`receive` gets one row per token: its scores, and the experts that it goes to."""

        def from_chooser(module: nn.Module, inputs: Any, output: tuple[Tensor, Tensor, Tensor]) -> None:
            with outside_dispatch_modes():
                receive(output[0].detach().reshape(-1, self.experts), output[2].reshape(-1, self.top_k))

        def from_logits(logits: Tensor) -> None:
            with outside_dispatch_modes():
                scores = logits.detach().reshape(-1, self.experts).softmax(-1, dtype=torch.float32)
                receive(scores, scores.topk(self.top_k).indices)

        if self.returns_choice:
            return self.owner.register_forward_hook(UncopiedHook(from_chooser))
        return self.on_logits(from_logits)  # the balancer answers this top-k as it does the router's


def find_routers(model: nn.Module) -> list[Router]:
    routers = []
    module: Any
    for path, module in model.named_modules():
        name = clean_name(path)
        if megablocks.is_router(module) or foundry.is_foundry(module, "LearnedRouter"):
            settings = module.args if megablocks.is_router(module) else module
            normalizes = bool(settings.moe_normalize_expert_weights)
            routers.append(Router(name, settings.moe_num_experts, settings.moe_top_k, module.layer, module, normalizes))
        elif transformers.is_sparse_block(module):
            normalizes = getattr(module, "norm_topk_prob", True)  # Mixtral always does
            routers.append(Router(name, module.num_experts, module.top_k, module.gate, module, normalizes, False))
    return routers


def real_tokens(batch: Any, model: nn.Module) -> Tensor | None:
    """Which of the microbatch's tokens are not padding, if that can be told."""
    if not isinstance(batch, Mapping):
        return None
    if isinstance(mask := batch.get("attention_mask"), Tensor):
        return mask.flatten() != 0
    tokenizer = getattr(model, "tokenizer", None)
    padding = getattr(tokenizer, "pad_token_id", None)
    if padding in (None, getattr(tokenizer, "eos_token_id", None)) or "input_ids" not in batch:
        return None
    return batch["input_ids"].flatten() != padding


def tokens_to_count(scores: Tensor, is_real: Tensor | None) -> Tensor:
    counted = scores.isfinite().all(-1)  # a choice among NaNs says nothing about the router
    # With another number of rows, the model has taken the padding out itself.
    return counted & is_real if is_real is not None and len(is_real) == len(scores) else counted
