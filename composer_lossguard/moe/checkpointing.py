"""Lets a balancing loss or a z-loss train under Composer's activation checkpointing.

The reentrant kind, which is the default, runs the first forward pass without a graph. A term that is computed from
what a router has put aside in that pass is logged, and trains nothing.
"""

from composer import State
from torch import nn

from composer_lossguard.libraries import foundry, transformers
from composer_lossguard.libraries.composer import checkpointed_modules
from composer_lossguard.moe.aux_loss import find_aux_weight
from composer_lossguard.moe.blocks import find_blocks
from composer_lossguard.moe.terms import zloss_weight
from composer_lossguard.options.sections import LossOptions


def avoid_reentrant_checkpointing(state: State, options: LossOptions) -> str | None:
    """Switch to non-reentrant checkpointing if a router's loss term needs it, and return what to tell the user.

    Call it at INIT, before Composer wraps the model.
    """
    config = state.fsdp_config
    is_reentrant = getattr(config, "activation_checkpointing_reentrant", False)  # FSDP2 has no such option.
    if not is_reentrant or not config.activation_checkpointing:
        return None
    term = _term_that_needs_a_graph(state.model, options)
    if term is None or not _checkpoints_a_router(state.model):
        return None
    config.activation_checkpointing_reentrant = False
    return (
        f"{term} would train nothing under reentrant activation checkpointing, so the run uses "
        "fsdp_config.activation_checkpointing_reentrant: false"
    )


def _term_that_needs_a_graph(model: nn.Module, options: LossOptions) -> str | None:
    """Name a term that is switched on, and is computed from values that do not leave a layer as its outputs."""
    arguments = foundry.megablocks_arguments(model)
    if arguments is not None and arguments.moe_loss_weight and options.weights.get("lbl") != 0:
        return "the balancing loss"
    aux_weight = find_aux_weight(model)
    if aux_weight is not None and aux_weight.value and transformers.captures_router_logits(model):
        return "the balancing loss"
    if zloss_weight(model, options):
        return "the router z-loss"
    return None


def _checkpoints_a_router(model: nn.Module) -> bool:
    """Return whether a router lies in a checkpointed module. If none is known, any such module may hold one."""
    gates = {gate.owner for block in find_blocks(model) for gate in block.gates}
    return any(not gates or not gates.isdisjoint(module.modules()) for module in checkpointed_modules(model))
