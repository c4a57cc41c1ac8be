"""Turns whatever a model calls its loss into something that Composer accepts."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from composer_lossguard.errors import LossError
from composer_lossguard.libraries.transformers import is_model_output
from composer_lossguard.options.sections import LossOptions
from composer_lossguard.utils.graph import attach, leaves
from composer_lossguard.utils.text import listed

TOTAL = "total"


@dataclass
class Loss:
    """Named terms, and the form in which the model returned them."""

    terms: dict[str, Any]
    form: str
    """`single`, `sequence` or `dict`."""

    @property
    def trained(self) -> dict[str, Tensor]:
        """The terms that the backward pass starts from."""
        return {TOTAL: self.terms[TOTAL]} if TOTAL in self.terms else self.terms

    def total(self) -> Tensor:
        """The total, in the very arithmetic that Composer would use."""
        if self.form == "dict" and TOTAL in self.terms:
            return self.terms[TOTAL]
        total = torch.zeros(1, device=next(iter(self.terms.values())).device)
        for term in self.terms.values():
            total.add_(term.mean())
        return total

    def with_terms(self, terms: Mapping[str, Tensor]) -> "Loss":
        """The same total, with more terms to log."""
        return Loss({**self.terms, TOTAL: self.total(), **terms}, "dict")

    def for_composer(self) -> Any:
        if self.form == "single":
            return self.terms[TOTAL]
        return tuple(self.terms.values()) if self.form == "sequence" else self.terms


@dataclass
class RepairContext:
    """What a repair needs to know about the run."""

    device: torch.device
    announce: Callable[[str, str], None]
    """Takes the kind of a repair and its description."""
    anchors: Callable[[], Sequence[Tensor]] = tuple
    """Tensors through which a backward pass makes the collectives that the other ranks make."""
    is_distributed: bool = False
    needs_every_gradient: bool = False
    """DDP waits for the gradient of every parameter that the forward pass used."""
    balancing_loss_is_off: bool = False


class TermRepair:
    """Repairs one loss at a time. It raises LossError for what it cannot, or may not, repair."""

    def __init__(self, options: LossOptions, context: RepairContext) -> None:
        self._options = options
        self._run = context

    def read(self, raw: Any) -> Loss:
        """Make every term a floating-point tensor."""
        loss = self._unpack(raw)
        if TOTAL in loss.terms and loss.terms[TOTAL] is None and len(loss.terms) > 1:
            self._repairing("no_total", "loss term 'total' is None", "the sum of the other terms is used")
            del loss.terms[TOTAL]
        loss.terms = {name: self._as_tensor(name, term) for name, term in loss.terms.items()}
        return loss

    def weigh(self, loss: Loss) -> Loss:
        """Apply `weights`, and drop the terms whose configured weight is 0."""
        weights = self._options.weights
        if not weights:
            if not (self._run.balancing_loss_is_off and loss.terms.keys() >= {"loss", "lbl"}):
                return loss
            self._run.announce("zero_weight", f"loss term 'lbl' has weight 0 in the model; {self._fate_of_zero_terms}")
            if loss.terms.keys() <= {TOTAL, "loss", "lbl"}:
                loss.terms[TOTAL] = loss.terms["loss"].mean()
            return self._without(loss.terms, ["lbl"])
        if unknown := [name for name in weights if name not in loss.terms]:
            raise LossError(
                f"loss.weights names the unknown term {unknown[0]!r}; the model returns "
                + listed([repr(name) for name in loss.terms], shown=16)
            )
        parts = [weight * loss.terms[name].mean() for name, weight in weights.items() if weight]
        total = sum(parts[1:], parts[0])
        left_out = {name: term for name, term in loss.terms.items() if term.requires_grad and not weights.get(name)}
        for name in left_out:
            if name not in weights and name != TOTAL:
                text = f"loss term {name!r} carries a gradient but is not in loss.weights, so it is only logged"
                self._run.announce(f"unlisted {name}", text)
        if left_out and self._run.needs_every_gradient:
            # Straight to the parameters: a zero sent through the terms themselves could meet an inf.
            total = attach(total, list(leaves(left_out.values()) - leaves([total])))
        zeros = [name for name, weight in weights.items() if not weight and name != TOTAL]
        if self._run.balancing_loss_is_off and "lbl" in loss.terms and "lbl" not in weights:
            zeros.append("lbl")
        if zeros:
            self._run.announce("zero_weight", f"loss term {zeros[0]!r} has weight 0; {self._fate_of_zero_terms}")
        return self._without({**loss.terms, TOTAL: total}, zeros)

    def finish(self, loss: Loss) -> Loss:
        """Make every term a scalar, and the total something that Composer can scale in place and train on."""
        terms = loss.terms = {name: term if term.numel() == 1 else term.mean() for name, term in loss.terms.items()}
        trained = loss.trained
        first = next(iter(trained))
        if not any(term.requires_grad for term in trained.values()):
            self._require_zero(loss)
            self._repairing("no_gradient", f"loss term {first!r} has no gradient", "the microbatch contributes zero")
            terms[first] = attach(terms[first], self._run.anchors())
        elif all(term.is_leaf for term in trained.values()):
            if loss.form == "dict" and first == TOTAL:
                self._repairing("leaf", "loss term 'total' is a leaf tensor", "Composer gets a copy")
            if self._run.is_distributed and not any(isinstance(x, torch.nn.Parameter) for x in trained.values()):
                terms[first] = attach(terms[first], self._run.anchors())
        if loss.form == "dict" and TOTAL in terms:
            terms[TOTAL] = terms[TOTAL].clone()
        return loss

    @property
    def _fate_of_zero_terms(self) -> str:
        return "it is dropped" if self._options.zero_terms == "drop" else "it is logged as 0"

    def _without(self, terms: dict[str, Tensor], zeros: list[str]) -> Loss:
        for name in zeros:
            if self._options.zero_terms == "keep":
                terms[name] = torch.zeros((), device=self._run.device)
            else:
                del terms[name]
        return Loss(terms, "dict")

    def _repairing(self, kind: str, problem: str, remedy: str) -> None:
        if self._options.strict:
            raise LossError(f"{problem}, and loss.strict forbids repairing it")
        self._run.announce(kind, f"{problem}; {remedy}")

    def _unpack(self, raw: Any) -> Loss:
        kind = type(raw).__name__
        if is_model_output(raw) or (hasattr(raw, "loss") and not isinstance(raw, Mapping | tuple)):
            if getattr(raw, "loss", None) is None:
                raise LossError(f"the model's loss() returned a {kind} with no loss in it. Does the batch have labels?")
            self._repairing("model_output", f"the loss is a whole {kind}", "its .loss is used")
            return self._unpack(raw.loss)
        if raw is None or (isinstance(raw, Mapping | tuple | list) and not raw):
            raise LossError(f"the model's loss() returned {raw!r}, which holds no loss")
        if isinstance(raw, Mapping):
            return Loss({str(name): term for name, term in raw.items()}, "dict")
        if isinstance(raw, tuple | list):
            return Loss({f"loss{index}": term for index, term in enumerate(raw)}, "sequence")
        return Loss({TOTAL: raw}, "single")

    def _as_tensor(self, name: str, term: Any) -> Tensor:
        subject = f"loss term {name!r}"
        if term is None:
            self._repairing("none", f"{subject} is None", "it becomes 0")
            return torch.zeros((), device=self._run.device)
        if isinstance(term, numbers.Real):
            self._repairing("number", f"{subject} is of type {type(term).__name__}", "it becomes a tensor")
            return torch.full((), float(term), device=self._run.device)
        if isinstance(term, np.ndarray | np.bool_) and term.dtype.kind in "biuf":
            self._repairing("number", f"{subject} is a numpy {type(term).__name__}", "it becomes a tensor")
            term = torch.tensor(term, dtype=torch.float32)
        if not isinstance(term, Tensor) or term.is_complex():
            kind = term.dtype if isinstance(term, Tensor) else type(term).__name__
            raise LossError(f"{subject} is of type {kind}, which cannot be repaired: return a real tensor or a number")
        if not term.is_floating_point():
            self._repairing("integer", f"{subject} is a {term.dtype} tensor", "it becomes float32")
            term = term.float()
        if term.numel() != 1:
            self._repairing("shape", f"{subject} has shape {tuple(term.shape)}", "its mean is used")
        return term.to(self._run.device, non_blocking=self._run.device.type != "cpu")

    def _require_zero(self, loss: Loss) -> None:
        """A constant 0 is how models say "nothing to learn here". Any other constant has lost its gradient."""
        value = float(loss.total())
        if value != 0 and math.isfinite(value):
            has_gradient = [repr(name) for name, term in loss.terms.items() if term.requires_grad]
            hint = f" loss.weights can rebuild it from {listed(has_gradient)}." if has_gradient else ""
            raise LossError(
                f"loss term {next(iter(loss.trained))!r} has no gradient, so nothing would train. "
                f"Was it detached, or turned into a number with .item()?{hint}"
            )
