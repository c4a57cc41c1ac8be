"""Uses the private names of DDP, to finish or to cancel a backward pass that its reducer is waiting for."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from composer_lossguard.utils.patching import missing_attributes


def missing_names() -> list[str]:
    """Return the names that this module relies on and the installed torch lacks."""
    return missing_attributes(
        (torch.distributed.Reducer, "_reset_state"),
        (DistributedDataParallel, "_check_reducer_finalized"),
    )


def forget_forward(model: nn.Module) -> None:
    """Stop DDP from waiting for a backward pass that was left out."""
    if isinstance(model, DistributedDataParallel):
        model.reducer._reset_state()
        model._has_rebuilt_buckets = False


def cancel_bucket_regrouping(model: nn.Module) -> None:
    """Cancel the regrouping of buckets that follows DDP's first backward pass. It changes the order of later sums."""
    if isinstance(model, DistributedDataParallel) and not model._has_rebuilt_buckets:
        forget_forward(model)


def broadcasts_buffers_next(model: nn.Module) -> bool:
    """Return whether DDP will broadcast rank 0's buffers at the next forward pass. It does after a synchronised one."""
    return isinstance(model, DistributedDataParallel) and model.require_forward_param_sync


def set_broadcasts_buffers_next(model: nn.Module, value: bool) -> None:
    """Set whether DDP will broadcast rank 0's buffers at the next forward pass."""
    if isinstance(model, DistributedDataParallel):
        model.require_forward_param_sync = value


def unsynchronised_parameters(model: nn.Module) -> set[str]:
    """Return the names of the parameters and buffers that the model tells DDP to ignore."""
    return set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


class Buckets:
    """Closes the buckets that a backward pass leaves open, by sending zeros for the gradients that it lacked."""

    def __init__(self, model: DistributedDataParallel) -> None:
        self._model = model
        self._weights: list[Tensor] = []
        for name, weight in model.module.named_parameters():
            if weight.requires_grad and name not in model.parameters_to_ignore:
                self._weights.append(weight)
        tables = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
        self._sparse_weights = {table.weight for table in tables if table.sparse}
        self._gradients: list[Tensor | None] = []
        self._versions: list[int | None] = []

    def before_backward(self) -> None:
        """Note the gradients of the earlier microbatches, if this backward pass is one that DDP synchronises."""
        if self._model.require_backward_grad_sync:
            self._gradients = [weight.grad for weight in self._weights]
            self._versions = _versions_of(self._gradients)

    def lacking_weights(self) -> list[Tensor]:
        """Return the weights whose gradients DDP is still waiting for. Call it after the backward pass."""
        gradients = self._gradients
        self._gradients = []
        if not gradients or self._are_closed():
            return []
        lacking = []
        versions = _versions_of(gradients)
        for index, weight in enumerate(self._weights):
            is_untouched = weight.grad is gradients[index] and versions[index] == self._versions[index]
            if is_untouched and weight.requires_grad:
                lacking.append(weight)
        return lacking

    def send_zeros(self, weights: Iterable[Tensor]) -> None:
        """Run a backward pass that adds zero to the gradients of these weights, and so shows them to DDP."""
        zeros = {weight: self._zero_gradient(weight) for weight in weights}
        if zeros:
            torch.autograd.backward(list(zeros), list(zeros.values()))

    def _are_closed(self) -> bool:
        try:
            self._model._check_reducer_finalized()
        except RuntimeError:
            return False
        return True

    def _zero_gradient(self, weight: Tensor) -> Tensor:
        """Return zeros that take no memory, in the layout that DDP expects for this weight."""
        if weight not in self._sparse_weights:
            return weight.new_zeros(()).expand_as(weight)
        no_rows = weight.new_zeros(1, 0, dtype=torch.long)
        return torch.sparse_coo_tensor(no_rows, weight.new_zeros(0, *weight.shape[1:]), weight.shape)


def buckets_of(model: nn.Module) -> Buckets | None:
    """Return the model's buckets, or None if DDP does not wrap it."""
    if isinstance(model, DistributedDataParallel):
        return Buckets(model)
    return None


def _versions_of(gradients: list[Tensor | None]) -> list[int | None]:
    """Return how often each gradient has been written to."""
    return [None if gradient is None else gradient._version for gradient in gradients]
