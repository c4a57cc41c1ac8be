"""Watches the blocks of an MoE model in its forward passes, confirms their routers, and reports each routing."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from composer_lossguard.libraries.call_watch import ResultWatch
from composer_lossguard.libraries.dispatch import outside_dispatch_modes
from composer_lossguard.moe.blocks import Block, Gate
from composer_lossguard.moe.padding import Padding
from composer_lossguard.moe.routing_trace import Choice, RoutingTrace
from composer_lossguard.options.refusals import ROUTER_RULE
from composer_lossguard.utils.patching import Patches, UncopiedHook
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
    called: set[str] = field(default_factory=set)
    """The names of the blocks that have run."""
    scoring: set[str] = field(default_factory=set)
    """The names of the blocks that have multiplied tokens with a gate."""

    def update(self, other: "Sightings") -> None:
        self.routers.update(other.routers)
        self.called |= other.called
        self.scoring |= other.scoring

    def confirms(self, block: Block) -> bool:
        return any(gate.name in self.routers for gate in block.gates)


class RouterWatch:
    """Passes each call of a router to `receive`, between `start` and `stop`. Its own work is run through `call`."""

    def __init__(
        self, model: nn.Module, blocks: list[Block], receive: Callable[[Routing], None], call: HookCaller = _call
    ) -> None:
        self._blocks = blocks
        self._receive = receive
        self.call = call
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
    def has_run_every_block(self) -> bool:
        return len(self.sightings.called) == len(self._blocks)

    def problem(self) -> str | None:
        """Return what is not understood of the model after a forward pass, as a clause that follows a subject."""
        confirmed = [block for block in self._blocks if self.sightings.confirms(block)]
        if not confirmed:
            return f"found no router that it understands in this model. {ROUTER_RULE}"

        unknown = []
        for block in self._blocks:
            # A weight beside a router may have its shape by chance.
            if block.name in self.sightings.scoring and not any(map(block.overlaps, confirmed)):
                unknown.append(block.name)
        if not unknown:
            return None
        layers = counted(len(unknown), "layer")
        return f"does not understand the routing of {layers}, such as {unknown[0]!r}. {ROUTER_RULE}"

    def report(self, choice: Choice) -> None:
        scores = choice.scores
        product = scores.product
        gate = product.gate
        addition = scores.addition
        bias = None if addition is None else addition.bias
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
            choices = _as_rows(choice.indices, choice.top_k)
            self._receive(Routing(gate, inputs, logits, ranked, choices, self._padding.mask_for(len(logits))))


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
        """False once the block has shown that it does not route."""
        self._stops_at_experts = False
        """Whether an earlier call chose nothing after its first expert. The experts' many calls are then not traced."""
        self._choices_at_first_expert: list[Choice] | None = None

    def install(self, patches: Patches) -> None:
        for module in self._block.scopes:
            patches.set(module, "forward", _WatchedForward(module.forward, self))
        hook = UncopiedHook(self._before_expert)
        for module in self._block.others:
            patches.hook(module.register_forward_pre_hook(hook, with_kwargs=True))

    def begin_microbatch(self) -> None:
        """Drop the block if it does not route. That waits till now, so that a recomputation runs as its pass did."""
        sightings = self._owner.sightings
        self.is_needed = self._block.name not in sightings.called or sightings.confirms(self._block)

    # Compiled code would hide its calls.
    @torch.compiler.disable
    def run(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_inside or not self._owner.is_on:
            return forward(*args, **kwargs)

        self._is_inside = True
        self._choices_at_first_expert = None
        self._trace = RoutingTrace(self._block)
        self._watch = ResultWatch(partial(self._owner.call, self._trace.see))
        try:
            output = forward(*args, **kwargs)
            if self._trace is not None:
                self._watch.stop()
                self._owner.call(self._finish, output)
            return output
        finally:
            self._watch.stop()
            self._is_inside = False
            self._trace = None
            self._choices_at_first_expert = None

    def _before_expert(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._trace is not None:
            self._owner.call(self._meet_expert, self._trace, (*args, *kwargs.values()))

    def _meet_expert(self, trace: RoutingTrace, arguments: tuple[Any, ...]) -> None:
        trace.note_handed_on(arguments)
        choices = _choices_of(trace)
        if not choices or self._choices_at_first_expert is not None:
            return
        self._choices_at_first_expert = choices
        if self._stops_at_experts and self._watch.can_stop:
            self._watch.stop()
            self._finish(())

    def _finish(self, output: Any) -> None:
        trace = self._trace
        assert trace is not None
        self._trace = None
        trace.note_handed_on(output)
        choices = _choices_of(trace)
        self._stops_at_experts = choices == self._choices_at_first_expert

        sightings = self._owner.sightings
        sightings.called.add(self._block.name)
        if trace.products:
            sightings.scoring.add(self._block.name)
        for choice in choices:
            self._owner.report(choice)


def _choices_of(trace: RoutingTrace) -> list[Choice]:
    choices = (product.choice() for product in trace.products)
    return [choice for choice in choices if choice is not None]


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
