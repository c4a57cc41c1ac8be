"""Turns whatever a model calls its loss into something that Composer accepts."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from composer_lossguard.errors import LossError
from composer_lossguard.libraries.transformers import is_model_output
from composer_lossguard.options.sections import LossOptions
from composer_lossguard.utils.graph import attach
from composer_lossguard.utils.text import listed

TOTAL = "total"
# llm-foundry's MoE models return these terms: the cross-entropy, and MegaBlocks' load-balancing loss.
_MAIN_TERM = "loss"
_BALANCING_TERM = "lbl"
# numpy's codes for the dtypes that hold real numbers: bool, int, unsigned int and float.
_REAL_NUMPY_KINDS = "biuf"


@dataclass
class Loss:
    """Named terms, and the form in which the model returned them."""

    terms: dict[str, Any]
    form: str
    """`single`, `sequence` or `dict`."""
    numbers: Set[str] = frozenset()
    """The terms that the model returned as numbers or None, and not as tensors."""

    @property
    def trained(self) -> dict[str, Tensor]:
        """The terms that the backward pass starts from: the total if there is one, and otherwise all."""
        if TOTAL in self.terms:
            return {TOTAL: self.terms[TOTAL]}
        return self.terms

    def total(self) -> Tensor:
        """Return the total, computed with the same operations as Composer's, so that it rounds the same."""
        if self.form == "dict" and TOTAL in self.terms:
            return self.terms[TOTAL]
        first_term = next(iter(self.terms.values()))
        total = torch.zeros(1, device=first_term.device)
        for term in self.terms.values():
            total.add_(term.mean())
        return total

    def with_terms(self, terms: Mapping[str, Tensor]) -> "Loss":
        """Return a loss with the same total, and with more terms to log."""
        return Loss({**self.terms, TOTAL: self.total(), **terms}, "dict")

    def attach(self, anchors: Sequence[Tensor]) -> None:
        """Make the backward pass send zeros to these tensors too."""
        name = next(iter(self.trained))
        self.terms[name] = attach(self.terms[name], anchors)

    def for_composer(self) -> Any:
        """Return the terms in their form: as a tensor, a tuple or a dict."""
        if self.form == "single":
            return self.terms[TOTAL]
        if self.form == "sequence":
            return tuple(self.terms.values())
        return self.terms


@dataclass
class RepairContext:
    """What a repair needs to know about the run."""

    device: torch.device
    announce: Callable[[str, str], None]
    """Tells the user of a repair. It takes the kind of the repair and its description."""
    anchors: Callable[[], Sequence[Tensor]] = tuple
    """Returns tensors through which a backward pass makes the collectives that the other ranks make."""
    balancing_loss_is_off: bool = False


class TermRepair:
    """Repairs one loss at a time, in three stages: `read`, `weigh` and `finish`.

    Each stage raises LossError for what it cannot repair. Under `loss.strict` it raises in place of any repair too.
    """

    def __init__(self, options: LossOptions, context: RepairContext) -> None:
        self._options = options
        self._context = context

    def read(self, raw: Any) -> Loss:
        """Turn what the model's `loss()` returned into a Loss whose terms are all floating-point tensors."""
        if self._needs_no_repair(raw):
            return Loss({TOTAL: raw}, "single")
        loss = self._unpack(raw)
        total_is_none = TOTAL in loss.terms and loss.terms[TOTAL] is None
        if total_is_none and len(loss.terms) > 1:
            self._report_repair("no_total", "loss term 'total' is None", "the sum of the other terms is used")
            del loss.terms[TOTAL]
        loss.numbers = {name for name, term in loss.terms.items() if not isinstance(term, Tensor)}
        loss.terms = {name: self._as_tensor(name, term) for name, term in loss.terms.items()}
        return loss

    def weigh(self, loss: Loss) -> Loss:
        """Apply `loss.weights`, and drop the terms that it or the model's config gives a weight of 0."""
        if self._options.weights:
            return self._apply_weights(loss, self._options.weights)
        if self._context.balancing_loss_is_off and _MAIN_TERM in loss.terms and _BALANCING_TERM in loss.terms:
            return self._drop_balancing_term(loss)
        return loss

    def finish(self, loss: Loss) -> Loss:
        """Make every term a scalar, and the total a tensor that Composer can scale in place and train on."""
        terms = {}
        for name, term in loss.terms.items():
            if term.numel() != 1:
                term = term.mean()
            terms[name] = term
        loss.terms = terms

        if not any(term.requires_grad for term in loss.trained.values()):
            self._repair_constant(loss)
        elif loss.form == "dict" and TOTAL in terms and terms[TOTAL].is_leaf:
            self._report_repair("leaf", "loss term 'total' is a leaf tensor", "Composer gets a copy")

        # Composer scales a dict's total in place, which would also change a term that is the same tensor.
        if loss.form == "dict" and TOTAL in terms:
            terms[TOTAL] = terms[TOTAL].clone()
        return loss

    def _needs_no_repair(self, term: Any) -> bool:
        is_float_tensor = type(term) is Tensor and term.is_floating_point()
        return is_float_tensor and term.numel() == 1 and term.device == self._context.device

    def _unpack(self, raw: Any) -> Loss:
        """Find the terms in what the model's `loss()` returned, and name them."""
        is_whole_output = is_model_output(raw) or (hasattr(raw, "loss") and not isinstance(raw, Mapping | tuple))
        if is_whole_output:
            kind = type(raw).__name__
            if getattr(raw, "loss", None) is None:
                raise LossError(f"the model's loss() returned a {kind} with no loss in it. Does the batch have labels?")
            self._report_repair("model_output", f"the loss is a whole {kind}", "its .loss is used")
            return self._unpack(raw.loss)

        is_empty = isinstance(raw, Mapping | tuple | list) and not raw
        if raw is None or is_empty:
            raise LossError(f"the model's loss() returned {raw!r}, which holds no loss")
        if isinstance(raw, Mapping):
            return Loss({str(name): term for name, term in raw.items()}, "dict")
        if isinstance(raw, tuple | list):
            return Loss({f"loss{index}": term for index, term in enumerate(raw)}, "sequence")
        return Loss({TOTAL: raw}, "single")

    def _as_tensor(self, name: str, term: Any) -> Tensor:
        """Return one term as a floating-point tensor on the run's device."""
        if self._needs_no_repair(term):
            return term
        device = self._context.device
        subject = f"loss term {name!r}"
        if term is None:
            self._report_repair("none", f"{subject} is None", "it becomes 0")
            return torch.zeros((), device=device)
        if isinstance(term, numbers.Real):
            self._report_repair("number", f"{subject} is of type {type(term).__name__}", "it becomes a tensor")
            return torch.full((), float(term), device=device)
        if isinstance(term, np.ndarray | np.bool_) and term.dtype.kind in _REAL_NUMPY_KINDS:
            self._report_repair("number", f"{subject} is a numpy {type(term).__name__}", "it becomes a tensor")
            term = torch.tensor(term, dtype=torch.float32)

        if not isinstance(term, Tensor):
            raise _unrepairable_type(subject, type(term).__name__)
        if term.is_complex():
            raise _unrepairable_type(subject, term.dtype)
        if not term.is_floating_point():
            self._report_repair("integer", f"{subject} is a {term.dtype} tensor", "it becomes float32")
            term = term.float()
        if term.numel() == 0:
            self._report_repair("empty", f"{subject} has no values", "it is 0")
            term = term.sum()  # The mean would be NaN.
        elif term.numel() != 1:
            self._report_repair("shape", f"{subject} has shape {tuple(term.shape)}", "its mean is used")
        return term.to(device, non_blocking=device.type != "cpu")

    def _drop_balancing_term(self, loss: Loss) -> Loss:
        """Drop the key of the load-balancing term, which has weight 0 in the model. The total stays as it is."""
        self._announce_zero_weight(f"loss term {_BALANCING_TERM!r} has weight 0 in the model")
        if TOTAL not in loss.terms and loss.terms[_BALANCING_TERM].requires_grad:
            loss = loss.with_terms({})  # The user has computed this term, so it stays in the total.
        return self._drop_terms(loss.terms, [_BALANCING_TERM])

    def _apply_weights(self, loss: Loss, weights: Mapping[str, float]) -> Loss:
        """Return a loss whose total is the weighted sum of the terms that `weights` names."""
        for name in weights:
            if name not in loss.terms:
                known = listed(list(map(repr, loss.terms)), shown=16)
                raise LossError(f"loss.weights names the unknown term {name!r}; the model returns {known}")

        weighted_terms = [weight * loss.terms[name].mean() for name, weight in weights.items() if weight]
        total = sum(weighted_terms[1:], start=weighted_terms[0])

        self._announce_unlisted_terms(loss, weights)
        zero_terms = [name for name, weight in weights.items() if not weight and name != TOTAL]
        if self._context.balancing_loss_is_off and _BALANCING_TERM in loss.terms and _BALANCING_TERM not in weights:
            zero_terms.append(_BALANCING_TERM)
        if zero_terms:
            self._announce_zero_weight(f"loss term {zero_terms[0]!r} has weight 0")
        return self._drop_terms({**loss.terms, TOTAL: total}, zero_terms)

    def _announce_unlisted_terms(self, loss: Loss, weights: Mapping[str, float]) -> None:
        """Announce the terms that carry a gradient, and that `weights` does not name."""
        for name, term in loss.terms.items():
            if term.requires_grad and name not in weights and name != TOTAL:
                text = f"loss term {name!r} carries a gradient but is not in loss.weights, so it is only logged"
                self._context.announce(f"unlisted {name}", text)

    def _announce_zero_weight(self, problem: str) -> None:
        if self._options.zero_terms == "drop":
            self._context.announce("zero_weight", f"{problem}; it is dropped")
        else:
            self._context.announce("zero_weight", f"{problem}; it is logged as 0")

    def _drop_terms(self, terms: dict[str, Tensor], names: list[str]) -> Loss:
        """Remove the named terms, or replace them by 0 under `zero_terms: keep`."""
        for name in names:
            if self._options.zero_terms == "keep":
                terms[name] = torch.zeros((), device=self._context.device)
            else:
                del terms[name]
        return Loss(terms, "dict")

    def _repair_constant(self, loss: Loss) -> None:
        """Give a loss without a gradient a backward pass that leaves zeros.

        Models return a constant 0 when a batch has nothing to learn from. Any other finite constant has lost its
        gradient by mistake, and is an error.
        """
        name = next(iter(loss.trained))
        value = float(loss.total())
        if value != 0 and math.isfinite(value):
            raise _lost_gradient(name, loss)
        self._report_repair("no_gradient", f"loss term {name!r} has no gradient", "the microbatch contributes zero")
        loss.attach(self._context.anchors())

    def _report_repair(self, kind: str, problem: str, remedy: str) -> None:
        """Announce a repair that is about to be made, or raise LossError under `loss.strict`."""
        if self._options.strict:
            raise LossError(f"{problem}, and loss.strict forbids repairing it")
        self._context.announce(kind, f"{problem}; {remedy}")


def _unrepairable_type(subject: str, kind: object) -> LossError:
    return LossError(f"{subject} is of type {kind}, which cannot be repaired: return a real tensor or a number")


def _lost_gradient(name: str, loss: Loss) -> LossError:
    """Return the error for a trained term without a gradient. It names the other terms that still have one."""
    text = (
        f"loss term {name!r} has no gradient, so nothing would train. "
        "Was it detached, or turned into a number with .item()?"
    )
    with_gradient = [repr(other) for other, term in loss.terms.items() if term.requires_grad]
    if with_gradient:
        text += f" loss.weights can rebuild it from {listed(with_gradient)}."
    return LossError(text)
