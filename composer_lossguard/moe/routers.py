"""Watches the blocks of an MoE model in its forward passes, confirms their routers, and reports each routing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from composer_lossguard.libraries.call_watch import ResultWatch
from composer_lossguard.libraries.dispatch import outside_dispatch_modes
from composer_lossguard.moe.blocks import Block, Gate
from composer_lossguard.moe.padding import Padding
from composer_lossguard.moe.routing_trace import RoutingTrace
from composer_lossguard.moe.trace_roles import Choice
from composer_lossguard.options.refusals import ROUTER_RULE
from composer_lossguard.utils.patching import Patches, UncopiedHook
from composer_lossguard.utils.tensors import is_plain
from composer_lossguard.utils.text import counted

COMPILE_NOTICE = (
    "watches each MoE layer outside torch.compile, which breaks the graph there. A block that is also under "
    "activation checkpointing then runs uncompiled"
)

HookCaller = Callable[..., None]
"""Gets a hook and its arguments, and calls it."""


def _call(hook: Callable[..., None], *args: Any) -> None:
    hook(*args)


@dataclass(frozen=True)
class Router:
    """What a forward pass has shown of a gate. It holds only names, so that the ranks can exchange it."""

    gate_name: str
    has_expert_rows: bool
    top_k: int
    bias_name: str | None
    """The selection bias: a saved tensor that is added to the scores just before the choice."""


@dataclass(frozen=True, slots=True)
class Routing:
    """One call of a router. Each tensor has one row for each token."""

    gate: Gate
    inputs: Tensor
    logits: Tensor
    scores: Tensor
    """What ranks the experts, in the units of a shift: those of the selection bias if there is one, or else logits."""
    choices: Tensor
    is_real: Tensor | None = None
    """Which tokens are not padding, if that is known."""


@dataclass
class Sightings:
    """What the forward passes have shown so far."""

    routers: dict[str, Router] = field(default_factory=dict)
    """By the names of their gates."""
    scored: set[str] = field(default_factory=set)
    """The names of the blocks that have multiplied tokens with a gate."""

    def update(self, other: "Sightings") -> None:
        self.routers.update(other.routers)
        self.scored |= other.scored

    def confirms(self, block: Block) -> bool:
        return any(gate.name in self.routers for gate in block.gates)


class RouterWatch:
    """Passes each call of a router to `receive`, between `start` and `stop`. Its own work goes through `contain`."""

    def __init__(
        self, model: nn.Module, blocks: list[Block], receive: Callable[[Routing], None], contain: HookCaller = _call
    ) -> None:
        self._blocks = blocks
        self._receive = receive
        self.contain = contain
        self._padding = Padding(model, blocks)
        self._block_watches = [_BlockWatch(block, self) for block in blocks]
        self.sightings = Sightings()
        self.is_on = False

    def install(self, patches: Patches) -> None:
        """Hook the model until `patches` closes."""
        self._padding.install(patches)
        for watch in self._block_watches:
            watch.install(patches)

    def start(self, microbatch: Any) -> None:
        self._padding.begin(microbatch)
        for watch in self._block_watches:
            watch.begin_microbatch()
        self.is_on = True

    def stop(self) -> None:
        """Stop at the end of the forward pass, so that evaluations and recomputed passes are left out."""
        self.is_on = False

    @property
    def has_seen_every_block(self) -> bool:
        return not self._unconfirmed_blocks()

    def _unconfirmed_blocks(self) -> list[Block]:
        """Return the blocks that have not routed. One that holds or lies in a router only has its shape by chance."""
        confirmed = [block for block in self._blocks if self.sightings.confirms(block)]
        return [block for block in self._blocks if not any(map(block.overlaps, confirmed))]

    def problem(self) -> str | None:
        """Return what is not understood of the model after a forward pass, as a clause that follows a subject."""
        if not self.sightings.routers:
            return f"found no router that it understands in this model. {ROUTER_RULE}"
        unknown = [block.name for block in self._unconfirmed_blocks() if block.name in self.sightings.scored]
        if not unknown:
            return None
        layers = counted(len(unknown), "layer")
        return f"does not understand the routing of {layers}, such as {unknown[0]!r}. {ROUTER_RULE}"

    def report(self, choice: Choice, input_shape: Sequence[int]) -> None:
        """Pass one routing on. `input_shape` is that of the hidden states that the block was called with."""
        scores = choice.scores
        assert scores is not None
        product = choice.product
        gate = product.gate
        addition = scores.addition
        # If the biased scores also weigh the experts' outputs, an offset in the bias would change those.
        bias = None if addition is None or choice.are_values_used else addition.bias
        if gate.name not in self.sightings.routers:
            bias_name = None if bias is None else bias.name
            self.sightings.routers[gate.name] = Router(gate.name, product.has_expert_rows, choice.top_k, bias_name)

        with outside_dispatch_modes():
            logits = _as_rows(scores.logits, gate.experts)
            ranked = logits
            if addition is not None:
                ranked = _as_rows(addition.after, gate.experts)
                if bias is None:
                    ranked = _in_units_of(logits, ranked, _as_rows(addition.before, gate.experts))
            inputs = _as_rows(product.inputs, gate.width)
            choices = _as_rows(choice.used_indices, choice.top_k)
            is_real = self._padding.mask_for(len(logits), input_shape)
            self._receive(Routing(gate, inputs, logits, ranked, choices, is_real))


@torch.no_grad()
def _in_units_of(logits: Tensor, biased: Tensor, unbiased: Tensor) -> Tensor:
    """Return the biased scores divided by the slope of each token's scores against its logits."""
    slopes = unbiased.float().std(-1, keepdim=True) / logits.float().std(-1, keepdim=True)
    return biased / slopes.where(slopes > 0, 1)


def _as_rows(values: Tensor, columns: int) -> Tensor:
    if values.ndim == 2 and values.shape[1] == columns:
        return values
    return values.reshape(-1, columns)


class _BlockWatch:
    """Traces the calls of one block."""

    _watch: ResultWatch

    def __init__(self, block: Block, owner: RouterWatch) -> None:
        self._block = block
        self._owner = owner
        self._trace: RoutingTrace | None = None
        self._is_inside = False
        self.is_needed = True
        """False once the block has scored, and no choice of it was understood."""
        self._input_shape: Sequence[int] = ()
        self._choices_at_first_expert: list[Any] | None = None
        self._can_stop_early = False
        """Whether the last call had made all its choices before its first expert ran. Experts need no tracing then."""

    def install(self, patches: Patches) -> None:
        for module in self._block.scopes:
            patches.set(module, "forward", _WatchedForward(module.forward, self))
        hook = UncopiedHook(self._before_expert)
        for module in self._block.other_children:
            patches.hook(module.register_forward_pre_hook(hook, with_kwargs=True))

    def begin_microbatch(self) -> None:
        """Drop the block if it does not route. That waits till now, so that a recomputation runs as its pass did."""
        sightings = self._owner.sightings
        self.is_needed = self._block.name not in sightings.scored or sightings.confirms(self._block)

    # Compiled code would hide its calls.
    @torch.compiler.disable
    def run(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_inside or not self._owner.is_on:
            return forward(*args, **kwargs)

        self._is_inside = True
        self._input_shape = args[0].shape if args and is_plain(args[0]) else ()
        self._trace = RoutingTrace(self._block)
        self._watch = ResultWatch(partial(self._owner.contain, self._trace.see))
        try:
            output = forward(*args, **kwargs)
            if self._trace is not None:
                self._watch.stop()
                self._owner.contain(self._finish, output)
            return output
        finally:
            self._watch.stop()
            self._is_inside = False
            self._trace = None
            self._choices_at_first_expert = None

    def _before_expert(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._trace is not None:
            self._owner.contain(self._meet_expert, self._trace, (*args, *kwargs.values()))

    def _meet_expert(self, trace: RoutingTrace, arguments: tuple[Any, ...]) -> None:
        trace.note_handed_on(arguments)
        choices = trace.routing_choices()
        if not choices or self._choices_at_first_expert is not None:
            return
        self._choices_at_first_expert = _as_they_stand(choices)
        has_all_tokens = choices[0].product.tokens == math.prod(self._input_shape[:-1])  # It may route in chunks.
        if self._can_stop_early and has_all_tokens and self._watch.can_stop:
            self._watch.stop()
            self._finish(())

    def _finish(self, output: Any) -> None:
        trace = self._trace
        assert trace is not None
        self._trace = None
        trace.note_handed_on(output)
        choices = trace.routing_choices()
        self._can_stop_early = _as_they_stand(choices) == self._choices_at_first_expert
        if trace.has_scored:
            self._owner.sightings.scored.add(self._block.name)
        for choice in choices:
            self._owner.report(choice, self._input_shape)


def _as_they_stand(choices: list[Choice]) -> list[tuple[Choice, int, bool]]:
    """Return the choices with what their later use may still change."""
    return [(choice, choice.top_k, choice.are_values_used) for choice in choices]


class _WatchedForward:
    """Stands in for one module's `forward`. A copy or a pickle of the model gets the plain method."""

    def __init__(self, forward: Callable[..., Any], watch: _BlockWatch) -> None:
        self.__wrapped__ = forward
        self._watch = watch

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._watch.is_needed:
            return self._watch.run(self.__wrapped__, args, kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.__wrapped__,)
