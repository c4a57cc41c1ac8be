"""The aux loss that a Hugging Face MoE computes in its forward pass, and folds into its total."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from composer_lossguard.libraries.transformers import is_model_output
from composer_lossguard.moe.blocks import Block, are_all_frozen
from composer_lossguard.utils.patching import Patches

AUX_LOSS = "aux_loss"
# What a causal LM calls the weight: most of them, JetMoE and DBRX.
_WEIGHT_NAMES = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")


class _ExactZero(float):
    """A zero whose product with anything is zero, inf and NaN included."""

    def __mul__(self, other: Any) -> float:
        return 0.0

    __rmul__ = __mul__


@dataclass(frozen=True)
class AuxWeight:
    """Where a causal LM keeps the weight of its aux loss."""

    head: Any
    name: str

    @property
    def value(self) -> float:
        return getattr(self.head, self.name)


def find_aux_weight(model: nn.Module) -> AuxWeight | None:
    for module in model.modules():
        for name in _WEIGHT_NAMES:
            if name in vars(module):
                return AuxWeight(module, name)
    return None


def aux_loss_of(outputs: Any) -> Tensor | None:
    """Return the aux loss in a Hugging Face model's outputs, or None if they hold none."""
    if not is_model_output(outputs):
        return None
    aux_loss = outputs.get(AUX_LOSS)
    if not isinstance(aux_loss, Tensor):
        return None
    return aux_loss


class AuxLoss:
    """Logs the aux loss, and keeps it out of the total at weight 0."""

    def __init__(
        self,
        weight: AuxWeight,
        blocks: list[Block],
        keeps_zero_terms: bool,
        has_balancer: bool,
        patches: Patches,
        announce: Callable[[str, str], None],
    ) -> None:
        self._weight = weight
        self._blocks = blocks
        self._keeps_zero_terms = keeps_zero_terms
        self._announce = announce
        self._needs_balancing = not has_balancer and not are_all_frozen(blocks)
        if weight.value == 0:
            # The model adds weight * aux_loss to its own loss, and with a plain 0 an infinite aux loss makes that NaN.
            patches.set(weight.head, weight.name, _ExactZero())

    def logged_terms(self, outputs: Any) -> dict[str, Tensor]:
        aux_loss = aux_loss_of(outputs)
        if aux_loss is None:
            if self._weight.value and self._needs_balancing and is_model_output(outputs):
                self._announce("aux_ignored", self._describe_ignored_weight())
            return {}
        if self._weight.value:
            return {AUX_LOSS: aux_loss.detach()}
        if self._keeps_zero_terms:
            return {AUX_LOSS: torch.zeros_like(aux_loss)}
        return {}

    def _describe_ignored_weight(self) -> str:
        problem = f"{self._weight.name} is {self._weight.value}, but the model computes no aux loss"
        advice = "To balance the experts, add moe_balancer: {} to the callbacks"
        config = getattr(self._weight.head, "config", None)
        has_dense_layers = len(self._blocks) < getattr(config, "num_hidden_layers", 0)
        if getattr(config, "output_router_logits", False):  # JetMoE's forward pass does not read it from the config
            advice += ", or also pass output_router_logits=True to the model's forward pass"
        elif not has_dense_layers:  # That option crashes a Qwen3-MoE that has dense layers.
            advice += ", or set output_router_logits: true in the model's config"
        return f"{problem}. {advice}"
