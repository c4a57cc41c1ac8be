"""Finds the routers of an MoE model, and reads their logits and choices."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from composer_lossguard.hosts import foundry, megablocks, transformers
from composer_lossguard.hosts.torch import clean_name
from composer_lossguard.utils.patching import UncopiedHook


@dataclass(frozen=True)
class Router:
    name: str
    experts: int
    top_k: int
    gate: nn.Module
    """The layer whose output is the logits."""
    chooser: nn.Module | None
    """The module that returns scores, weights and chosen experts, if there is one."""

    def on_logits(self, receive: Callable[[Tensor], None]) -> RemovableHandle:
        return self.gate.register_forward_hook(UncopiedHook(lambda module, inputs, logits: receive(logits)))

    def on_choices(self, receive: Callable[[Tensor, Tensor], None]) -> RemovableHandle:
        """`receive` gets one row per token: its scores, and the experts that it goes to."""

        def from_chooser(module: nn.Module, inputs: Any, output: tuple[Tensor, Tensor, Tensor]) -> None:
            receive(output[0].detach().reshape(-1, self.experts), output[2].reshape(-1, self.top_k))

        def from_logits(logits: Tensor) -> None:
            scores = logits.detach().reshape(-1, self.experts).softmax(-1, dtype=torch.float32)
            receive(scores, scores.topk(self.top_k).indices)

        return (
            self.on_logits(from_logits)
            if self.chooser is None
            else self.chooser.register_forward_hook(UncopiedHook(from_chooser))
        )


def find_routers(model: nn.Module) -> list[Router]:
    routers = []
    module: Any
    for path, module in model.named_modules():
        name = clean_name(path)
        if megablocks.is_router(module):
            routers.append(Router(name, module.args.moe_num_experts, module.args.moe_top_k, module.layer, module))
        elif foundry.is_foundry(module, "LearnedRouter"):
            routers.append(Router(name, module.moe_num_experts, module.moe_top_k, module.layer, module))
        elif transformers.is_sparse_block(module):
            routers.append(Router(name, module.num_experts, module.top_k, module.gate, None))
    return routers
