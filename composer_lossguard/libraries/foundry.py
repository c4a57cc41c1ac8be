"""What the guard knows of llm-foundry. It is recognised by class name, so that it is never imported."""

from collections.abc import Iterable, Iterator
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


def _collators(collate: Any) -> Iterator[Any]:
    """llm-foundry wraps one collator in another."""
    while collate is not None:
        yield collate
        collate = getattr(collate, "base_collator", None)


def inner_collator(collate: Any) -> Any:
    return [None, *_collators(collate)][-1]


def packs(collate: Any) -> bool:
    return any(is_foundry(collator, "BinPackCollator") for collator in _collators(collate))
