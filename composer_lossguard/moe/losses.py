"""The MoE loss terms that the hosts leave out: the router z-loss, and Hugging Face's hidden aux loss."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from composer_lossguard.errors import LossError, SetupError
from composer_lossguard.hosts import megablocks, transformers
from composer_lossguard.moe.routers import find_routers
from composer_lossguard.options.sections import LossOptions
from composer_lossguard.step.loss_terms import TOTAL, Loss
from composer_lossguard.utils.patching import Patches

ZLOSS = "router_zloss"
AUX_LOSS = "aux_loss"


class MoETerms:
    """Adds the z-loss, from the routers' own logits, and logs the aux loss that Hugging Face folds into its total."""

    def __init__(
        self, model: nn.Module, options: LossOptions, patches: Patches, announce: Callable[[str, str], None]
    ) -> None:
        self._announce, self._keep_zero = announce, options.zero_terms == "keep"
        self._head = transformers.moe_head(model)
        if self._head is not None and self._head.router_aux_loss_coef == 0:
            transformers.cut_off_aux_loss(patches, self._head)
        self._asked_for = megablocks.configured_zloss_weight(model)
        self._weight = self._asked_for if options.router_zloss == "model" else float(options.router_zloss)
        self._logits: list[Tensor] = []
        self._recording = False
        if options.router_zloss == 0:
            return
        routers = find_routers(model)
        if not routers:
            raise SetupError("loss.router_zloss is set, but the model has no MoE router that lossguard knows")
        if not self._weight:
            announce("zloss_zero", "loss.router_zloss is 'model' and the model's moe_zloss_weight is 0: none is added")
            return
        for router in routers:
            patches.hook(router.on_logits(self._record))

    def _record(self, logits: Tensor) -> None:
        if self._recording:
            self._logits.append(logits)

    def before_forward(self) -> None:
        self._logits, self._recording = [], True

    def after_forward(self) -> None:
        """Evaluation and activation recomputation run the routers too, and must not be recorded."""
        self._recording = False

    def release(self) -> None:
        self._logits, self._recording = [], False

    def add_to(self, loss: Loss) -> Loss:
        logits, self._logits = self._logits, []
        if not self._weight:
            if self._asked_for and not any(re.search("z_?loss", name) for name in loss.terms):
                self._announce(
                    "zloss_unused",
                    f"the model sets moe_zloss_weight: {self._asked_for}, but that z-loss is not applied. "
                    "Set loss.router_zloss: model to apply it",
                )
            return loss
        if loss.form == "single":  # or the z-loss would be the only term to show, and to blame for a NaN
            loss = loss.with_terms({"loss": loss.terms[TOTAL]})
        if not logits:
            return loss.with_terms({ZLOSS: loss.total().new_zeros(())})
        if not any(router_logits.requires_grad for router_logits in logits):
            raise LossError(
                "loss.router_zloss is set, but the router logits carry no gradient. Either the routers are frozen, "
                "or activation checkpointing is reentrant: set activation_checkpointing_reentrant: false"
            )
        zloss = self._weight * torch.stack([x.float().logsumexp(-1).square().mean() for x in logits]).mean()
        return loss.with_terms({TOTAL: loss.total().mean() + zloss, ZLOSS: zloss})

    def logged_terms(self, outputs: Any) -> dict[str, Tensor]:
        if self._head is None or not transformers.is_model_output(outputs):
            return {}
        coefficient, aux_loss = self._head.router_aux_loss_coef, outputs.get(AUX_LOSS)
        if not isinstance(aux_loss, Tensor):
            if coefficient:
                self._announce(
                    "aux_ignored",
                    f"router_aux_loss_coef is {coefficient}, but the model ignores it and nothing balances the "
                    "experts. Set output_router_logits: true in its config",
                )
            return {}
        if coefficient:
            return {AUX_LOSS: aux_loss.detach()}
        return {AUX_LOSS: torch.zeros_like(aux_loss)} if self._keep_zero else {}
