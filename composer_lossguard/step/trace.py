"""Hooks that find where a non-finite value first appears. They exist only during a replay."""

import math
import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from composer_lossguard.libraries.dispatch import has_finite_sum
from composer_lossguard.libraries.torch import clean_name
from composer_lossguard.reporting.incidents import MAX_DETAILS
from composer_lossguard.utils.graph import nodes
from composer_lossguard.utils.patching import Patches, UncopiedHook
from composer_lossguard.utils.tensors import is_plain, local_values, nonfinite, tensors_in

LOSS = "loss"
# The key, in an autograd node's metadata, that says that the node has a hook.
_MARK = "lossguard"
_COLLECTIVE = re.compile(
    "all_?to_?all|all_?gather|all_?reduce|reduce_?scatter|wait_?tensor|redistribute", re.IGNORECASE
)
_SUMMED_DTYPES = {torch.float32, torch.bfloat16, torch.float16, torch.float64}
# These nodes only rearrange a gradient. They are about half of a transformer's, and are not watched.
_REARRANGING = {
    f"{name}Backward0"
    for name in ("View", "UnsafeView", "ReshapeAlias", "T", "Transpose", "Permute", "Clone", "Slice", "Unsqueeze")
}

Origin = dict[str, Any]
"""Where a non-finite value first appeared, in the form of an incident's detail."""


class _RunningModule(NamedTuple):
    """A module whose forward pass has begun and not yet ended."""

    name: str
    has_nonfinite_input: bool


class Tracer:
    """Finds the first non-finite value of each microbatch, in its forward and in its backward pass.

    In the forward pass it watches the outputs of modules. In the backward pass it watches each autograd node, which it
    has labelled with the module that made it. A node sees this rank's own gradient, before DDP or FSDP averages it.
    """

    def __init__(self, model: nn.Module) -> None:
        self._root_name = type(model).__name__
        self._modules = []
        for path, module in model.named_modules():
            # Scripted modules take no hooks.
            if not isinstance(module, torch.jit.ScriptModule):
                self._modules.append((clean_name(path) or self._root_name, module))

        # These four are keyed by the index of the microbatch.
        self._forward_origins: dict[int, Origin] = {}
        self._depths: dict[int, int] = {}
        self._backward_origins: dict[int, Origin] = {}
        self._spoilt_by_other_rank: set[int] = set()

        # These describe the microbatch that is running.
        self._is_on = False
        self._module_hooks = Patches()
        self._has_hooked_microbatch = True
        self._microbatch = -1
        self._input_shape: tuple[int, ...] = ()
        self._module_stack: list[_RunningModule] = []
        self._modules_finished = 0
        self._node_hooks = Patches()
        self._mark = object()

    def switch_on(self, patches: Patches) -> None:
        """Trace the modules until `patches` is closed. Call it after each event."""
        # They are hooked anew for each microbatch, so that the hooks come after any that a callback has just added.
        if not self._has_hooked_microbatch:
            self._has_hooked_microbatch = True
            self._hook_modules()
        patches.set(self, "_is_on", True)

    def _hook_modules(self) -> None:
        patches = self._module_hooks
        patches.close()
        for name, module in self._modules:
            before = UncopiedHook(partial(self._before_module, name))
            after = UncopiedHook(partial(self._after_module, name))
            patches.hook(module.register_forward_pre_hook(before, with_kwargs=True))
            patches.hook(module.register_forward_hook(after, always_call=True))

    def release(self) -> None:
        """Remove the hooks from the modules and from the autograd graph."""
        self._module_hooks.close()
        self._node_hooks.close()

    def begin_microbatch(self, batch: Any) -> None:
        """Start tracing the next microbatch. Call it before the forward pass."""
        self._node_hooks.close()
        self._mark = object()
        self._module_stack.clear()
        self._microbatch += 1
        self._has_hooked_microbatch = False
        self._modules_finished = 0
        self._input_shape = _input_shape(batch)

    def watch_loss(self, terms: Iterable[Tensor]) -> None:
        """Hook the autograd nodes that the loss has added after the model's outputs."""
        self._hook_new_nodes(terms, LOSS)

    def origin(self, bad_microbatch: int | None) -> Origin:
        """Return where this rank's first non-finite value appeared, or an empty dict if it has none of its own.

        `bad_microbatch` is the first microbatch whose loss is not finite on this rank, if there is one.
        """
        if bad_microbatch is not None:
            return self.origin_in(bad_microbatch, has_bad_loss=True)
        if self._backward_origins:
            return self.origin_in(min(self._backward_origins), has_bad_loss=False)
        return {}

    def origin_in(self, microbatch: int, has_bad_loss: bool) -> Origin:
        """Return where the first non-finite value appeared in a microbatch whose loss or gradient is not finite."""
        # Prefer the forward origin even if the loss is finite: a NaN that the loss masks still reaches the gradients.
        if microbatch in self._forward_origins:
            return self._forward_origins[microbatch]
        if has_bad_loss:
            return {"module": LOSS, "pass": "forward", "microbatch": microbatch}
        return self._backward_origins[microbatch]

    def depth(self, microbatch: int) -> float:
        """Return how many modules had run when a forward pass first gave a non-finite value, or inf if none did."""
        return self._depths.get(microbatch, math.inf)

    @property
    def bad_backward_passes(self) -> set[int]:
        """The microbatches in whose backward pass this rank produced a non-finite gradient."""
        return set(self._backward_origins)

    def _before_module(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        """Label the nodes behind a module's inputs with its caller, and note whether those inputs are finite."""
        if not self._is_on:
            return
        inputs = [tensor for _, tensor in tensors_in((args, kwargs))]
        caller = self._module_stack[-1].name if self._module_stack else self._root_name
        self._hook_new_nodes(inputs, caller)
        self._module_stack.append(_RunningModule(name, self._has_nonfinite_input(inputs)))

    def _has_nonfinite_input(self, inputs: list[Tensor]) -> bool:
        if self._microbatch in self._forward_origins:
            return False  # It no longer matters.
        if _first_nonfinite(inputs[:1]) is not None:
            return True
        # The first input holds the data. Any other may be a mask.
        return _first_nonfinite(inputs[1:], ignore_masks=True) is not None

    def _after_module(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        """Label the nodes that a module has made, and record it if its output is the first that is not finite."""
        if not self._is_on:
            return
        had_nonfinite_input = False
        if self._module_stack:
            had_nonfinite_input = self._module_stack.pop().has_nonfinite_input
        outputs = [tensor for _, tensor in tensors_in(output)]
        self._hook_new_nodes(outputs, name)
        self._modules_finished += 1

        if self._microbatch in self._forward_origins:
            return
        bad_output = _first_nonfinite(output, ignore_masks=True)
        if bad_output is None:
            return
        origin = self._new_origin(name, "forward", bad_output)
        if had_nonfinite_input:
            origin["nonfinite_input"] = True
        self._forward_origins[self._microbatch] = origin
        self._depths[self._microbatch] = self._modules_finished

    def _hook_new_nodes(self, tensors: Iterable[Tensor], module_name: str) -> None:
        """Hook each autograd node behind the tensors that has no hook yet, and attribute it to the module."""
        # Nodes are marked and never held: holding one would keep the activations of a recomputed block alive.
        for node in nodes(tensors, is_known=self._is_marked):
            node.metadata[_MARK] = self._mark
            operation = node.name()
            if operation not in _REARRANGING:
                self._node_hooks.hook(node.register_hook(partial(self._after_node, module_name, operation)))

    def _is_marked(self, node: Any) -> bool:
        return node.metadata.get(_MARK) is self._mark

    def _after_node(self, module_name: str, operation: str, grad_inputs: Any, grad_outputs: Any) -> None:
        """Record an autograd node if it is the first of this backward pass to get or make a non-finite gradient."""
        if self._microbatch in self._backward_origins or self._microbatch in self._spoilt_by_other_rank:
            return
        passed_on = grad_inputs or grad_outputs  # AccumulateGrad has no inputs, and keeps what it gets.
        if _have_finite_sums(passed_on):
            return
        bad_gradient = _first_nonfinite((grad_outputs, grad_inputs))
        if bad_gradient is None:
            return

        # A collective that turns finite gradients into bad ones got them from another rank, as in expert parallelism.
        if _COLLECTIVE.search(operation) and _first_nonfinite(grad_outputs) is None:
            self._spoilt_by_other_rank.add(self._microbatch)
            return

        # The rows of a parameter's gradient are not those of the batch.
        if operation.endswith("AccumulateGrad"):
            bad_gradient = None
        origin = self._new_origin(module_name, "backward", bad_gradient)
        origin["operation"] = operation.rpartition("::")[2]
        self._backward_origins[self._microbatch] = origin

    def _new_origin(self, module_name: str, direction: str, tensor: Tensor | None) -> Origin:
        """Return an origin in the current microbatch, with the rows in which `tensor` is not finite if it has any."""
        origin: Origin = {"module": module_name, "pass": direction, "microbatch": self._microbatch}
        if tensor is not None:
            rows = self._nonfinite_rows(local_values(tensor))
            if rows:
                origin["rows"] = rows
        return origin

    def _nonfinite_rows(self, tensor: Tensor) -> list[int]:
        """Return the microbatch's rows in which a tensor is not finite, if it has one row per sample or per token."""
        samples = math.prod(self._input_shape[:1])
        tokens = math.prod(self._input_shape[:2])
        if tensor.ndim == 0 or tensor.is_complex() or tensor.shape[0] not in (samples, tokens):
            return []

        # Reduce first, because a mask of the logits' size could be what runs a full GPU out of memory.
        if tensor.ndim > 1:
            other_dims = tuple(range(1, tensor.ndim))
            tensor = torch.stack([tensor.amax(other_dims), tensor.amin(other_dims)], dim=1)
        is_finite = tensor.isfinite().reshape(samples, -1).all(dim=1)
        bad_rows = (~is_finite).nonzero().flatten()
        return bad_rows[:MAX_DETAILS].tolist()


def _input_shape(batch: Any) -> tuple[int, ...]:
    """Return the shape of the batch's `input_ids`, or else of its first tensor, or an empty shape."""
    if isinstance(batch, Mapping) and "input_ids" in batch:
        batch = batch["input_ids"]
    for _, tensor in tensors_in(batch):
        return tuple(tensor.shape)
    return ()


def _have_finite_sums(tensors: Iterable[Tensor | None]) -> bool:
    """Return True if one sum of each tensor shows it to be finite. False proves nothing, as a sum may overflow."""
    for tensor in tensors:
        if tensor is None or not (tensor.is_floating_point() or tensor.is_complex()):
            continue
        if not (is_plain(tensor) and tensor.dtype in _SUMMED_DTYPES and not tensor.is_meta and has_finite_sum(tensor)):
            return False
    return True


def _first_nonfinite(values: Any, ignore_masks: bool = False) -> Tensor | None:
    """Return the first tensor in nested containers that is not finite, or None.

    `ignore_masks` passes over -inf, which attention masks and masked logits hold on purpose.
    """
    tensors = dict(tensors_in(values))
    if _have_finite_sums(tensors.values()):
        return None
    for name, kind in nonfinite(list(tensors.items())):
        if not (ignore_masks and kind == "-inf"):
            return tensors[name]
    return None
