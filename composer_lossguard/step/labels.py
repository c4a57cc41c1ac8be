"""Microbatches in which no token is supervised."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from composer_lossguard.step.loss_terms import Loss
from composer_lossguard.utils.tensors import is_plain, numpy_if_on_cpu, tensors_in


def is_supervised(batch: Any, ignore_index: int, shifted: bool) -> bool | Tensor:
    """False if every label is ignored. Labels on a GPU give a tensor, since reading it would be a sync."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not is_plain(labels) or labels.dtype not in (torch.int32, torch.int64):
        return True
    values = numpy_if_on_cpu(labels)
    if shifted and values.ndim > 1 and values.shape[-1] > 1:
        values = values[..., 1:]
    is_any = (values != ignore_index).any()
    return bool(is_any) if labels.is_cpu else is_any


class _Void(torch.autograd.Function):
    """Zero in place of an undefined value. The gradient passes, for other terms of the sum may still teach."""

    @staticmethod
    def forward(ctx: Any, term: Tensor, undefined: Tensor) -> Tensor:
        return term.masked_fill(undefined, 0.0)

    @staticmethod
    def backward(ctx: Any, *gradient: Tensor) -> tuple[Tensor, None]:
        return gradient[0], None


def void_unsupervised(loss: Loss, supervised: bool | Tensor, outputs: Any) -> None:
    """A mean over no tokens is 0/0. Make that contribute zero, and leave finite terms as they are."""
    if supervised is True:
        return
    for name, term in loss.terms.items():
        loss.terms[name] = _Void.apply(term, term.isnan() if supervised is False else term.isnan() & ~supervised)
    if supervised is False:
        # A hand-written sum / count sends 0/0 backwards too.
        for _, output in tensors_in(outputs):
            if output.grad_fn is not None:
                output.register_hook(_zero_nans)


def _zero_nans(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.masked_fill(gradient.isnan(), 0.0)
