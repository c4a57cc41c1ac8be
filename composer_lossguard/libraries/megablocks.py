"""Reads MegaBlocks' routers and global state. It never imports MegaBlocks: a model that uses it has done that."""

import sys
from typing import Any

from torch import Tensor, nn

_ROUTER = "megablocks.layers.router"
_MOE = "megablocks.layers.moe"


def is_router(module: nn.Module) -> bool:
    """Return whether the module is one of MegaBlocks' routers."""
    return _ROUTER in sys.modules and isinstance(module, sys.modules[_ROUTER].LearnedRouter)


def _routers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if is_router(module)]


def configured_zloss_weight(model: nn.Module) -> float:
    """Return the largest `moe_zloss_weight` of the model's routers, or 0 if it has none."""
    weights = [getattr(router.args, "moe_zloss_weight", 0) for router in _routers(model)]
    return max(weights, default=0)


def expert_parallel_routers(model: nn.Module) -> list[Any]:
    """Return the routers whose experts are spread over several ranks."""
    return [router for router in _routers(model) if router.args.moe_expert_model_parallelism]


def saved_scores() -> list[Tensor]:
    """Return the router scores that each layer of the latest forward pass has saved for the balancing loss."""
    return [scores for _, scores in sys.modules[_MOE].get_load_balancing_loss()]


def clear_router_logits() -> None:
    """Empty the list that grows on every forward pass when `moe_zloss_weight` is set."""
    clear = getattr(sys.modules.get(_ROUTER), "clear_router_zloss", None)
    if clear is not None:
        clear()


def clear_routing_counts() -> None:
    """Empty the list of counts and scores that the layers save for the balancing loss."""
    if _MOE in sys.modules:
        sys.modules[_MOE].clear_load_balancing_loss()
