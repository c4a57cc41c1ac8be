"""Checks at the start that the promises can be kept, and adapts the stock callbacks that need it."""

from collections.abc import Callable
from typing import Any

import composer
import torch
from composer import Logger, State
from composer.algorithms import SWA
from composer.callbacks import NaNMonitor
from torch import Tensor

from composer_lossguard.base.patching import Patches
from composer_lossguard.errors import SetupError
from composer_lossguard.host import composer as composer_host
from composer_lossguard.host import foundry, fsdp
from composer_lossguard.host import torch as torch_host
from composer_lossguard.options.sections import GuardOptions


def require_host() -> None:
    if missing := composer_host.missing_names() + torch_host.missing_names() + fsdp.missing_names():
        raise SetupError(
            f"lossguard relies on {', '.join(missing)}, which Composer {composer.__version__} with torch "
            f"{torch.__version__} lacks. Install the versions that composer-lossguard declares"
        )


def require_guardable(state: State, options: GuardOptions) -> None:
    if any(isinstance(callback, NaNMonitor) for callback in state.callbacks):
        raise SetupError(
            "nan_monitor would abort one rank before loss_guard could skip on all. Remove nan_monitor; "
            "loss_guard with action: raise stops every rank on a NaN"
        )
    if state.device.dist_backend == "xla":
        raise SetupError("loss_guard does not support XLA devices")
    if options.rollback.max_rollbacks and any(isinstance(algorithm, SWA) for algorithm in state.algorithms):
        raise SetupError("a rollback cannot rewind SWA's average. Use EMA, or set rollback.max_rollbacks: 0")


def require_routing_counts(state: State) -> None:
    model = composer_host.composer_model(state)
    if foundry.among(state.callbacks, "MegaBlocksMoE_TokPerExpert") and foundry.balancing_loss_is_off(model):
        raise SetupError(
            "mbmoe_tok_per_expert cannot work at moe_loss_weight: 0, where MegaBlocks keeps no routing counts. "
            "Replace it with moe_monitor"
        )


def adapt_kill_loss_spike(patches: Patches, state: State, total: Callable[[], Tensor | None]) -> None:
    """It takes only a tensor, and one NaN blinds it. `total` gives None for a step that it should not see."""

    def batch_end(original: Callable[..., Any], state: State, logger: Logger) -> None:
        if (value := total()) is not None:
            with Patches() as during:
                if not isinstance(state.loss, Tensor):
                    during.set(state, "loss", value)
                original(state, logger)

    for callback in foundry.among(state.callbacks, "KillLossSpike"):
        patches.wrap(callback, "batch_end", batch_end)
