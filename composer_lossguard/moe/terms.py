"""Gives the loss repair two MoE terms: the z-loss that llm-foundry leaves out, and Hugging Face's aux loss."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from composer import State
from torch import Tensor, nn

from composer_lossguard.libraries import megablocks
from composer_lossguard.libraries.algorithms import has_balancer
from composer_lossguard.libraries.composer import composer_model
from composer_lossguard.libraries.torch import is_compiled
from composer_lossguard.loss.repair import ExtraTerms
from composer_lossguard.loss.terms import Loss
from composer_lossguard.moe.aux_loss import AuxLoss, find_aux_weight
from composer_lossguard.moe.blocks import find_blocks, find_counted_blocks
from composer_lossguard.options.refusals import Setup, require_allowed
from composer_lossguard.options.sections import LossOptions
from composer_lossguard.utils.patching import Patches

if TYPE_CHECKING:
    from composer_lossguard.moe.zloss import RouterZLoss


def zloss_weight(model: nn.Module, options: LossOptions) -> float:
    """Return the weight that `loss.router_zloss` gives the z-loss."""
    if options.router_zloss == "model":
        return megablocks.configured_zloss_weight(model)
    return float(options.router_zloss)


class MoETerms(ExtraTerms):
    """The extra terms of an MoE model: it adds the router z-loss, and logs Hugging Face's aux loss."""

    def __init__(
        self, state: State, options: LossOptions, patches: Patches, announce: Callable[[str, str], None]
    ) -> None:
        self._model = composer_model(state)
        self._announce = announce
        self._configured_zloss_weight = megablocks.configured_zloss_weight(self._model)
        self._zloss = self._build_zloss(options, patches)

        self._aux_loss = None
        aux_weight = find_aux_weight(self._model)
        if aux_weight is not None:
            keeps_zero_terms = options.zero_terms == "keep"
            blocks = find_counted_blocks(self._model)
            self._aux_loss = AuxLoss(aux_weight, blocks, keeps_zero_terms, has_balancer(state), patches, announce)

    def _build_zloss(self, options: LossOptions, patches: Patches) -> "RouterZLoss | None":
        if options.router_zloss == 0:
            return None
        from composer_lossguard.moe.routers import COMPILE_NOTICE
        from composer_lossguard.moe.zloss import RouterZLoss

        blocks = find_blocks(self._model)
        require_allowed(Setup(loss=options, has_routers=bool(blocks)))
        weight = zloss_weight(self._model, options)
        if weight == 0:
            text = "loss.router_zloss is 'model' and the model's moe_zloss_weight is 0: none is added"
            self._announce("zloss_zero", text)
            return None
        if is_compiled(self._model):
            self._announce("zloss_compiled", f"loss.router_zloss {COMPILE_NOTICE}")
        return RouterZLoss(self._model, blocks, weight, patches)

    def before_forward(self, microbatch: Any) -> None:
        if self._zloss is not None:
            self._zloss.start_recording(microbatch)

    def after_forward(self) -> None:
        if self._zloss is not None:
            self._zloss.stop_recording()

    def release(self) -> None:
        if self._zloss is not None:
            self._zloss.release()

    def add_to(self, loss: Loss) -> Loss:
        if self._zloss is not None:
            return self._zloss.add_to(loss)
        if self._configured_zloss_weight and not any(re.search("z_?loss", name) for name in loss.terms):
            self._announce(
                "zloss_unused",
                f"the model sets moe_zloss_weight: {self._configured_zloss_weight}, but that z-loss is not applied. "
                "Set loss.router_zloss: model to apply it",
            )
        return loss

    def logged_terms(self, outputs: Any) -> dict[str, Tensor]:
        if self._aux_loss is None:
            return {}
        return self._aux_loss.logged_terms(outputs)
