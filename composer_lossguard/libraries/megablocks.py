"""What the guard knows of MegaBlocks. It is never imported here: a model that uses it has done that."""

import sys
from typing import Any

from torch import Tensor, nn

_ROUTER = "megablocks.layers.router"
_MOE = "megablocks.layers.moe"


def is_router(module: nn.Module) -> bool:
    return _ROUTER in sys.modules and isinstance(module, sys.modules[_ROUTER].LearnedRouter)


def configured_zloss_weight(model: nn.Module) -> float:
    routers = (module for module in model.modules() if is_router(module))
    return max((getattr(router.args, "moe_zloss_weight", 0) for router in routers), default=0)


def expert_parallel_routers(model: nn.Module) -> list[Any]:
    routers: list[Any] = [module for module in model.modules() if is_router(module)]
    return [router for router in routers if router.args.moe_expert_model_parallelism]


def saved_scores() -> list[Tensor]:
    """Return the router scores that each layer of the latest forward pass has saved for the balancing loss."""
    return [scores for _, scores in sys.modules[_MOE].get_load_balancing_loss()]


def clear_router_logits() -> None:
    """Empty the list that grows on every forward pass when `moe_zloss_weight` is set."""
    if clear := getattr(sys.modules.get(_ROUTER), "clear_router_zloss", None):
        clear()


def clear_routing_counts() -> None:
    if _MOE in sys.modules:
        sys.modules[_MOE].clear_load_balancing_loss()
