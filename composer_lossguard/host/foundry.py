"""What the guard knows of llm-foundry. It is recognised by class name, so that it is never imported."""

from collections.abc import Iterable
from typing import Any

from torch import nn


def is_foundry(thing: object, *class_names: str) -> bool:
    return any(cls.__name__ in class_names and cls.__module__.startswith("llmfoundry.") for cls in type(thing).__mro__)


def among(callbacks: Iterable[Any], *class_names: str) -> list[Any]:
    return [callback for callback in callbacks if is_foundry(callback, *class_names)]


def megablocks_arguments(model: nn.Module) -> Any | None:
    """The MegaBlocks settings from which MPT computes its `lbl` term."""
    return next((module.mb_args for module in model.modules() if vars(module).get("mb_args") is not None), None)


def balancing_loss_is_off(model: nn.Module) -> bool:
    arguments = megablocks_arguments(model)
    return arguments is not None and arguments.moe_loss_weight == 0
