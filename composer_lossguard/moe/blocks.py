"""Finds the blocks of a model that are shaped like an MoE layer. It reads no value, so the meta device will do.

A gate is a matrix with one row or column for each of E experts, whose module, parent or grandparent holds E experts:
as a list of that length, as a weight of three dimensions whose first is E, or else as a count. Some matches are
chance, so only a forward pass can confirm a router. routing_trace.py does that.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from composer_lossguard.libraries.torch import buffers_of, clean_name, parameters_of, saved_buffer_names
from composer_lossguard.libraries.transformers import setting
from composer_lossguard.libraries.weight_shapes import whole_shapes

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_CONTAINERS = (*_LISTS, nn.Sequential)
_CONVOLUTIONS = (nn.Conv1d, nn.ConvTranspose1d)
_LEVELS = 3
_COUNT_ENDINGS = ("experts", "expert", "expert_count", "expert_num")
_TOP_K_NAMES = ("top_k", "moe_top_k", "moe_topk")


@dataclass(frozen=True, eq=False)
class Slot:
    """Where a module keeps a tensor. FSDP replaces the tensor itself, also during a forward pass."""

    name: str
    owner: nn.Module
    attribute: str

    @property
    def tensor(self) -> Tensor:
        return getattr(self.owner, self.attribute)


@dataclass(frozen=True, eq=False)
class Gate(Slot):
    """A weight that may turn each token into one logit for each expert."""

    experts: int
    width: int
    router_name: str
    """What metrics and incidents call the layer: the module that holds the linear layer or the bare parameter."""

    @property
    def short_name(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def is_frozen(self) -> bool:
        """Whether the weight is known not to be trained. FSDP1's flat parameters hide that."""
        parameter = parameters_of(self.owner).get(self.attribute)
        return parameter is not None and not parameter.requires_grad


@dataclass(frozen=True, eq=False)
class Block:
    """A module that holds experts, and weights that may be their gate."""

    name: str
    gates: list[Gate]
    biases: list[Slot]
    """The saved buffers and frozen parameters that have one value for each expert."""
    scopes: list[nn.Module]
    """The block and the modules from it down to its gates. A model may call any of them to route."""
    other_children: list[nn.Module]
    """Its other children, or the items of those that are lists. The experts are among them."""

    def overlaps(self, other: "Block") -> bool:
        return is_within(self.name, other.name) or is_within(other.name, self.name)

    @property
    def states_top_1(self) -> bool:
        """Whether a setting of the block says that it chooses one expert for each token."""
        settings = (value for scope in self.scopes for name, value in _settings(scope) if name in _TOP_K_NAMES)
        return next(settings, None) == 1


def find_blocks(model: nn.Module) -> list[Block]:
    """Return the model's blocks in its own order, whether or not FSDP has wrapped it."""
    return _Tree(model).blocks()


def find_counted_blocks(model: nn.Module) -> list[Block]:
    """Return the blocks whose number of experts is also a setting of the model. That needs no confirmation."""
    counts = set()
    for module in model.modules():
        counts |= _expert_counts(_settings(module))
    if not counts:
        return []
    return [block for block in find_blocks(model) if any(gate.experts in counts for gate in block.gates)]


def are_all_frozen(blocks: list[Block]) -> bool:
    return all(gate.is_frozen for block in blocks for gate in block.gates)


def modules_by_name(model: nn.Module) -> dict[str, nn.Module]:
    """Return the model's own modules by their own names, without the wrappers of FSDP, checkpointing or compiling."""
    return {clean_name(name): module for name, module in model.named_modules(remove_duplicate=False)}


def is_within(name: str, outer: str) -> bool:
    return not outer or name == outer or name.startswith(f"{outer}.")


def lineage(name: str) -> Iterator[str]:
    """Yield the name of a module and of each module above it, up to the model's, which is empty."""
    yield name
    while name:
        name = name.rpartition(".")[0]
        yield name


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {**vars(type(module)), **vars(module)}


def _settings(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield the attributes of a module, of its Hugging Face config and of its MegaBlocks arguments."""
    own = _attributes(module)
    yield from own.items()
    for holder in ("config", "args"):
        yield from (setting(own.get(holder), "__dict__") or {}).items()


def _expert_counts(settings: Any) -> set[int]:
    return {value for name, value in settings if type(value) is int and value > 1 and name.endswith(_COUNT_ENDINGS)}


class _Tree:
    """A model's modules, the shapes of their weights, and how many experts each of them holds."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = modules_by_name(model)
        self._children: dict[str, list[str]] = defaultdict(list)
        for name in self._modules:
            if name:
                self._children[name.rpartition(".")[0]].append(name)

        self._shapes: dict[nn.Module, dict[str, Sequence[int]]] = defaultdict(dict)
        for module in self._modules.values():
            for attribute, parameter in parameters_of(module).items():
                if parameter is not None and not is_lazy(parameter):
                    self._shapes[module][attribute] = parameter.shape
        for (module, attribute), shape in whole_shapes(model).items():
            self._shapes[module][attribute] = shape

        self._held: dict[str, set[int]] = defaultdict(set)
        """The lengths of the lists and of the stacked weights that lie anywhere within each module."""
        for name, module in self._modules.items():
            lengths = self._lengths_in(module)
            if lengths:
                for outer in lineage(name):
                    self._held[outer] |= lengths

    def _lengths_in(self, module: nn.Module) -> set[int]:
        lengths = set()
        if isinstance(module, _LISTS):
            lengths.add(len(module))
        if not isinstance(module, _CONVOLUTIONS):
            lengths |= {shape[0] for shape in self._shapes[module].values() if len(shape) == 3}
        return lengths - {0, 1}

    def blocks(self) -> list[Block]:
        gates = defaultdict(list)
        for name, module in self._modules.items():
            for attribute, shape in self._shapes[module].items():
                if len(shape) == 2 and 1 not in shape and "bias" not in attribute:
                    found = self._as_gate(name, attribute, shape)
                    if found is not None:
                        block_name, gate = found
                        gates[block_name].append(gate)

        # A list that holds MoE layers is the model's list of layers, and no list of experts.
        above_lists: set[str] = set()
        for name in gates:
            for outer in lineage(name):
                if isinstance(self._modules[outer], _CONTAINERS):
                    above_lists.update(lineage(outer))
        blocks: dict[nn.Module, Block] = {}
        for name, own_gates in gates.items():
            module = self._modules[name]
            if name not in above_lists and module not in blocks:  # Several layers may be one module.
                blocks[module] = self._block(name, own_gates)
        return list(blocks.values())

    def _as_gate(self, owner_name: str, attribute: str, shape: Sequence[int]) -> tuple[str, Gate] | None:
        """Return the name of the block whose gate this matrix may be, and the gate."""
        owner = self._modules[owner_name]
        levels = [name for name in lineage(owner_name) if not isinstance(self._modules[name], _CONTAINERS)][:_LEVELS]
        is_linear = isinstance(owner, nn.Linear)
        sizes = shape[:1] if is_linear else shape

        # Prefer the innermost module that holds the experts. Otherwise take the outermost that states their number,
        # since the choice may be made above a router that does.
        options = [(name, self._held[name]) for name in levels]
        options += [(name, self._counted(name, excluding=levels)) for name in reversed(levels)]
        matches = ((name, size) for name, counts in options for size in sizes if size in counts)
        block_name, experts = next(matches, (None, 0))
        if block_name is None or self._is_in_an_expert(owner_name, block_name, experts):
            return None

        router_name = levels[1] if is_linear and len(levels) > 1 else owner_name
        name = f"{owner_name}.{attribute}".lstrip(".")
        return block_name, Gate(name, owner, attribute, experts, math.prod(shape) // experts, router_name)

    def _counted(self, name: str, excluding: list[str]) -> set[int]:
        """Return the counts of experts that a module and its children state."""
        counts = set()
        for counter in (name, *(child for child in self._children[name] if child not in excluding)):
            counts |= _expert_counts(_attributes(self._modules[counter]).items())
        return counts

    def _is_in_an_expert(self, name: str, block_name: str, experts: int) -> bool:
        between = (self._modules[outer] for outer in lineage(name) if is_within(outer, block_name))
        return any(isinstance(module, _LISTS) and len(module) == experts for module in between)

    def _block(self, name: str, gates: list[Gate]) -> Block:
        owners = [gate.name.rpartition(".")[0] for gate in gates]
        path = dict.fromkeys(outer for owner in owners for outer in lineage(owner) if is_within(outer, name))
        scopes = [self._modules[scope] for scope in path if not isinstance(self._modules[scope], _LISTS)]

        others = []
        for child in self._children[name]:
            if child not in path:
                is_list = isinstance(self._modules[child], _LISTS)
                others += self._children[child] if is_list else [child]

        biases = list(self._biases(name, {gate.experts for gate in gates}))
        return Block(name, gates, biases, scopes, [self._modules[other] for other in others])

    def _biases(self, name: str, sizes: set[int]) -> Iterator[Slot]:
        module = self._modules[name]
        buffers = buffers_of(module)
        tensors = {attribute: buffers[attribute] for attribute in saved_buffer_names(module)}
        for attribute, tensor in (tensors | dict(parameters_of(module))).items():
            if tensor is None or is_lazy(tensor) or tensor.requires_grad or not tensor.is_floating_point():
                continue
            if math.prod(self._shapes[module].get(attribute, tensor.shape)) in sizes:
                yield Slot(f"{name}.{attribute}".lstrip("."), module, attribute)
        for child in self._children[name]:
            yield from self._biases(child, sizes)
