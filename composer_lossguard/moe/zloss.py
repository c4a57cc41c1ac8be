"""The router z-loss, which llm-foundry takes a weight for and never applies."""

from typing import Any

import torch
from torch import Tensor, nn

from composer_lossguard.errors import LossError
from composer_lossguard.loss.terms import TOTAL, Loss
from composer_lossguard.moe.blocks import Block
from composer_lossguard.moe.routers import RouterWatch, Routing
from composer_lossguard.utils.patching import Patches

ZLOSS = "router_zloss"


class RouterZLoss:
    """Collects the routers' logits during a forward pass, and adds their z-loss to that pass's loss."""

    def __init__(self, model: nn.Module, blocks: list[Block], weight: float, patches: Patches) -> None:
        self._weight = weight
        self._logits: list[tuple[Tensor, Tensor | None]] = []
        """The logits of each call of a router, with its mask of real tokens."""
        self._watch = RouterWatch(model, blocks, self._record)
        self._watch.install(patches)
        self._is_understood = False

    def start_recording(self, microbatch: Any) -> None:
        self._logits = []
        self._watch.start(microbatch)

    def _record(self, routing: Routing) -> None:
        self._logits.append((routing.logits, routing.is_real))

    def stop_recording(self) -> None:
        self._watch.stop()

    def release(self) -> None:
        self._logits = []
        self._watch.stop()

    def add_to(self, loss: Loss) -> Loss:
        recorded = self._logits
        self._logits = []
        self._require_understood_routers()
        if loss.form == "single":
            # Give the model's loss a name. Otherwise the z-loss would be the only term to log, or to blame for a NaN.
            loss = loss.with_terms({"loss": loss.terms[TOTAL]})
        if not recorded:
            return loss.with_terms({ZLOSS: loss.total().new_zeros(())})
        if torch.is_grad_enabled() and not any(logits.requires_grad for logits, _ in recorded):
            raise LossError(
                "loss.router_zloss is set, but the router logits carry no gradient. Either the routers are frozen, "
                "or activation checkpointing is reentrant: set fsdp_config.activation_checkpointing_reentrant: false, "
                "or use_reentrant=False in the model's own checkpointing"
            )
        by_router = [_mean_over_real_tokens(logits, is_real) for logits, is_real in recorded]
        zloss = self._weight * torch.stack(by_router).mean()
        return loss.with_terms({TOTAL: loss.total().mean() + zloss, ZLOSS: zloss})

    def _require_understood_routers(self) -> None:
        if self._is_understood:
            return
        problem = self._watch.problem()
        if problem is not None:
            raise LossError(f"loss.router_zloss {problem}")
        self._is_understood = self._watch.has_seen_every_block


def _mean_over_real_tokens(logits: Tensor, is_real: Tensor | None) -> Tensor:
    squares = logits.float().logsumexp(-1).square()
    if is_real is None:
        return squares.mean()
    return squares.where(is_real, 0).sum() / is_real.sum().clamp(min=1)
