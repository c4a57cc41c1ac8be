"""Recognises llm-foundry's callbacks, collators and MoE settings. It goes by class names, to avoid a slow import."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn


def is_foundry(thing: object, *class_names: str) -> bool:
    """Return whether the object is an instance of one of these classes of llm-foundry."""
    for base in type(thing).__mro__:
        if base.__name__ in class_names and base.__module__.startswith("llmfoundry."):
            return True
    return False


def find_callbacks(callbacks: Iterable[Any], *class_names: str) -> list[Any]:
    """Return the callbacks that are instances of these classes of llm-foundry."""
    return [callback for callback in callbacks if is_foundry(callback, *class_names)]


def megablocks_arguments(model: nn.Module) -> Any | None:
    """Return the MegaBlocks settings from which MPT computes its `lbl` term, or None for any other model."""
    for module in model.modules():
        if vars(module).get("mb_args") is not None:
            return module.mb_args
    return None


def balancing_loss_is_off(model: nn.Module) -> bool:
    """Return whether the model uses MegaBlocks with `moe_loss_weight: 0`."""
    arguments = megablocks_arguments(model)
    return arguments is not None and arguments.moe_loss_weight == 0


def _collators(collate: Any) -> Iterator[Any]:
    """Yield a collator, and then each one that it wraps."""
    while collate is not None:
        yield collate
        collate = getattr(collate, "base_collator", None)


def inner_collator(collate: Any) -> Any:
    """Return the innermost of the nested collators, or None if `collate` is None."""
    collators = list(_collators(collate))
    return collators[-1] if collators else None


def packs(collate: Any) -> bool:
    """Return whether the collator packs several examples into a row."""
    return any(is_foundry(collator, "BinPackCollator") for collator in _collators(collate))
