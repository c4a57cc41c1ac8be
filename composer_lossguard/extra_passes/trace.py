"""Hooks that find where a non-finite value first appears. They exist only during a replay."""

import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from composer_lossguard.libraries.torch import clean_name
from composer_lossguard.reporting.incidents import MAX_DETAILS
from composer_lossguard.utils.graph import nodes
from composer_lossguard.utils.patching import Patches, UncopiedHook
from composer_lossguard.utils.tensors import local_values, nonfinite, tensors_in

LOSS = "loss"
_MARK = "lossguard"
_COLLECTIVE = re.compile(
    "all_?to_?all|all_?gather|all_?reduce|reduce_?scatter|wait_?tensor|redistribute", re.IGNORECASE
)


def _first_nonfinite(values: Any, ignore_masks: bool = False) -> Tensor | None:
    named = dict(tensors_in(values))
    for name, kind in nonfinite([*named.items()]):
        # Attention masks and masked logits hold -inf on purpose.
        if not (ignore_masks and kind == "-inf"):
            return named[name]
    return None


class Tracer:
    """Forward, it watches module outputs. Backward, it watches each autograd node, which it has labelled with
    the module that made it. A node sees this rank's own gradient, before DDP or FSDP averages it.
    """

    def __init__(self, model: nn.Module) -> None:
        self._origins: dict[tuple[str, int], dict[str, Any]] = {}
        self._imported: set[int] = set()
        self._root = type(model).__name__
        self._entered: list[tuple[str, bool]] = []
        self._mark = object()
        self._node_hooks = Patches()
        self._microbatch = -1
        self._shape: tuple[int, ...] = ()
        self._modules = [
            (clean_name(path) or self._root, module)
            for path, module in model.named_modules()
            if not isinstance(module, torch.jit.ScriptModule)  # these take no hooks
        ]

    def install(self, patches: Patches) -> None:
        for name, module in self._modules:
            patches.hook(module.register_forward_pre_hook(UncopiedHook(partial(self._enter, name)), with_kwargs=True))
            patches.hook(module.register_forward_hook(UncopiedHook(partial(self._leave, name)), always_call=True))

    def release(self) -> None:
        self._node_hooks.close()

    def begin_microbatch(self, batch: Any) -> None:
        self._node_hooks.close()
        self._mark = object()
        self._entered.clear()
        self._microbatch += 1
        inputs = batch.get("input_ids", batch) if isinstance(batch, Mapping) else batch
        self._shape = next((tuple(tensor.shape) for _, tensor in tensors_in(inputs)), ())

    def watch_loss(self, terms: Iterable[Tensor]) -> None:
        self._watch(terms, LOSS)

    def origin(self, bad_microbatch: int | None) -> dict[str, Any]:
        """Where it began, given the first microbatch whose loss is bad on this rank, if one is."""
        first = min(self.bad_backward_passes, default=None) if bad_microbatch is None else bad_microbatch
        return {} if first is None else self.origin_in(first, has_bad_loss=bad_microbatch is not None)

    def origin_in(self, microbatch: int, has_bad_loss: bool) -> dict[str, Any]:
        in_loss = {"module": LOSS, "pass": "forward", "microbatch": microbatch}
        # A NaN that the loss masked out still reaches the gradients.
        return self._origins.get(
            ("forward", microbatch), in_loss if has_bad_loss else self._origins["backward", microbatch]
        )

    @property
    def bad_backward_passes(self) -> set[int]:
        return {microbatch for direction, microbatch in self._origins if direction == "backward"}

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs = [tensor for _, tensor in tensors_in((args, kwargs))]
        self._watch(inputs, self._entered[-1][0] if self._entered else self._root)
        self._entered.append((name, _first_nonfinite(inputs, ignore_masks=True) is not None))

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        was_fed_bad_input = self._entered.pop()[1] if self._entered else False
        self._watch((tensor for _, tensor in tensors_in(output)), name)
        if ("forward", self._microbatch) not in self._origins:
            bad = _first_nonfinite(output, ignore_masks=True)
            if bad is not None:
                self._found("forward", name, bad, {"nonfinite_input": True} if was_fed_bad_input else {})

    def _watch(self, tensors: Iterable[Tensor], name: str) -> None:
        # Nodes are marked and never held: holding one would keep the activations of a recomputed block alive.
        for node in nodes(tensors, lambda node: node.metadata.get(_MARK) is self._mark):
            node.metadata[_MARK] = self._mark
            self._node_hooks.hook(node.register_hook(partial(self._after_node, name, node.name())))

    def _after_node(self, name: str, operation: str, produced: Any, received: Any) -> None:
        if ("backward", self._microbatch) in self._origins or self._microbatch in self._imported:
            return
        bad = _first_nonfinite((received, produced))
        if bad is not None and _COLLECTIVE.search(operation) and _first_nonfinite(received) is None:
            self._imported.add(self._microbatch)  # as under expert parallelism, it is another rank's
        elif bad is not None:
            is_parameter = operation.endswith("AccumulateGrad")
            self._found("backward", name, None if is_parameter else bad, {"operation": operation.rpartition("::")[2]})

    def _found(self, direction: str, module: str, tensor: Tensor | None, more: dict[str, Any]) -> None:
        rows = [] if tensor is None else self._rows(local_values(tensor))
        place = {"module": module, "pass": direction, "microbatch": self._microbatch}
        self._origins[direction, self._microbatch] = {**place, **({"rows": rows} if rows else {}), **more}

    def _rows(self, tensor: Tensor) -> list[int]:
        """Rows of the microbatch, if the tensor has one row per sample or one per token."""
        samples, length = (*self._shape, 1, 1)[:2]
        if not tensor.ndim or tensor.is_complex() or tensor.shape[0] not in (samples, samples * length):
            return []
        # Reductions, because a mask of the logits' size could be what tips a full GPU over.
        others = tuple(range(1, tensor.ndim))
        extremes = torch.stack([tensor.amax(others), tensor.amin(others)], 1) if others else tensor
        return (~extremes.isfinite()).reshape(samples, -1).any(1).nonzero().flatten()[:MAX_DETAILS].tolist()
