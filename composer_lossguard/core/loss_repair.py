"""Applies the loss repair at the right moments of each microbatch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from composer import State
from composer.utils import dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from composer_lossguard.core.loss_terms import TOTAL, Loss, RepairContext, TermRepair
from composer_lossguard.errors import LossError
from composer_lossguard.libraries import foundry, megablocks, transformers
from composer_lossguard.libraries.composer import TOTAL_KEY, composer_model, device_of
from composer_lossguard.options.sections import LossOptions
from composer_lossguard.utils.graph import attach
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.tensors import is_plain, numpy_if_on_cpu, tensors_in

_NO_LOSS = object()


class ExtraTerms(Protocol):
    """Loss terms that the model leaves out or hides, such as an MoE router's z-loss."""

    def before_forward(self, microbatch: Any) -> None: ...

    def after_forward(self) -> None: ...

    def release(self) -> None: ...

    def add_to(self, loss: Loss) -> Loss: ...

    def logged_terms(self, outputs: Any) -> dict[str, Tensor]: ...


class MicrobatchRepair:
    """Repairs twice: before any other algorithm or callback sees the loss, and after the last has changed it.

    `fail` gets what cannot be repaired. If it returns, the microbatch goes on with a loss that does nothing.
    """

    def __init__(
        self,
        state: State,
        options: LossOptions,
        extra_terms: ExtraTerms,
        patches: Patches,
        announce: Callable[[str, str], None],
        fail: Callable[[LossError], None],
        ignore_index: int = -100,
    ) -> None:
        self._state, self._fail, self._ignore_index = state, fail, ignore_index
        self._device, self._is_distributed = device_of(state), dist.get_world_size() > 1
        model = composer_model(state)
        self._model: Any = model
        self._shifted = transformers.shifts_labels(model)
        self._extra_terms = extra_terms
        context = RepairContext(
            device=self._device,
            announce=announce,
            anchors=self._anchors,
            is_distributed=self._is_distributed,
            needs_every_gradient=isinstance(state.model, DistributedDataParallel),
            balancing_loss_is_off=foundry.balancing_loss_is_off(model),
        )
        self._repairer = TermRepair(options, context)
        self._quiet_repairer = TermRepair(
            options, replace(context, announce=lambda kind, text: None, needs_every_gradient=False)
        )
        self._loss_call = patches.enter_context(Patches())
        self._loss_before_logging: Any = None
        self._microbatch = -1
        self._last: Loss | None = None
        self.trained_terms: dict[str, float] = {}
        """Those of the latest loss that are trained on, with the relative rounding step of each."""
        self.detached_terms: set[str] = set()
        """Those that are added to the total, and carry no gradient."""
        self.was_in_train_mode = True
        self._weighted = {name for name, weight in options.weights.items() if weight}
        self.supervised: list[bool | Tensor] = []

    def begin_attempt(self, microbatches: Sequence[Any]) -> None:
        self._microbatch = -1
        self.supervised = [is_supervised(batch, self._ignore_index, self._shifted) for batch in microbatches]

    def end_attempt(self, losses: dict[str, Tensor]) -> None:
        """Composer all-reduces the keys one by one, so their order must not depend on the rank."""
        if self._is_distributed:
            for key in sorted(losses.keys() - {TOTAL_KEY}):
                losses[key] = losses.pop(key)

    def release(self) -> None:
        """Let go of the graph. After running out of memory, Composer frees it by deleting its own references."""
        self._loss_before_logging = None
        self._extra_terms.release()

    def before_forward(self) -> None:
        self._microbatch += 1
        self.was_in_train_mode = self._model.training
        self._extra_terms.before_forward(self._state.batch)

    def before_loss(self) -> None:
        self._extra_terms.after_forward()
        self._loss_call.close()
        self._loss_call.wrap(self._model, "loss", self._call_loss)

    def _call_loss(self, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Get a None past Composer's bare assertion, which would stop one rank and say nothing."""
        self._loss_call.close()
        loss = compute(*args, **kwargs)
        return _NO_LOSS if loss is None else loss

    def after_loss(self) -> None:
        state = self._state
        try:
            loss = self._repairer.read(None if state.loss is _NO_LOSS else state.loss)
            void_unsupervised(loss, self.supervised[self._microbatch], state.outputs)
            loss = self._extra_terms.add_to(self._repairer.weigh(loss))
        except LossError as error:
            loss = self._give_up(error)
        state.loss = loss.for_composer()

    def before_backward(self) -> Loss:
        state = self._state
        try:
            loss = self._repairer.finish(self._repairer.read(state.loss))
        except LossError as error:
            loss = self._give_up(error)
        self._loss_before_logging = None
        summed = self._weighted or loss.trained
        self.detached_terms = {name for name, x in loss.terms.items() if name in summed and not x.requires_grad}
        logged = self._terms_to_log(loss)
        if logged:
            self._loss_before_logging = loss.for_composer()
            loss = loss.with_terms(logged)
        state.loss = loss.for_composer()
        terms = {TOTAL: next(iter(loss.trained.values())), **loss.terms}
        self.trained_terms = {
            name: torch.finfo(x.dtype).eps for name, x in terms.items() if x.requires_grad or name in logged
        }
        self._last = Loss({name: term.detach() for name, term in loss.trained.items()}, loss.form)
        return loss

    def _terms_to_log(self, loss: Loss) -> dict[str, Tensor]:
        """Return the terms that the model has folded into its total and does not list."""
        terms = self._extra_terms.logged_terms(self._state.outputs)
        unlisted = Loss({name: term for name, term in terms.items() if name not in loss.terms}, "dict")
        void_unsupervised(unlisted, self.supervised[self._microbatch], outputs=())
        return unlisted.terms

    def after_backward(self) -> None:
        if self._loss_before_logging is not None:
            self._state.loss, self._loss_before_logging = self._loss_before_logging, None
        megablocks.clear_router_logits()

    def compute_total(self, microbatch: Any) -> Tensor:
        """Run the model outside a step, and return the total that a step would train on. Nothing is announced."""
        try:
            self._extra_terms.before_forward(microbatch)
            outputs = self._model(microbatch)
            self._extra_terms.after_forward()
            loss = self._quiet_repairer.read(self._model.loss(outputs, microbatch))
            void_unsupervised(loss, is_supervised(microbatch, self._ignore_index, self._shifted), outputs=())
            loss = self._extra_terms.add_to(self._quiet_repairer.weigh(loss))
        finally:
            self._extra_terms.release()
        return loss.total().float().mean()

    def last_total(self) -> Tensor | None:
        """The latest microbatch's total, for callbacks that take nothing but a tensor."""
        return None if self._last is None else self._last.total()

    def _give_up(self, error: LossError) -> Loss:
        self._fail(error)
        return Loss({TOTAL: attach(torch.zeros((), device=self._device), self._anchors())}, "single")

    def _anchors(self) -> list[Tensor]:
        model = self._state.model
        anchors = [output for _, output in tensors_in(self._state.outputs) if output.requires_grad]
        if not anchors or (isinstance(model, DistributedDataParallel) and not model.find_unused_parameters):
            anchors += [parameter for parameter in model.parameters() if parameter.requires_grad]
        return anchors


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
