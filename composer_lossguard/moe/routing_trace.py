"""Follows the torch calls of one MoE block, from a gate's weight to the experts that are chosen.

    weight -> its product with the tokens (the logits) -> scores -> top-k, max or sort -> indices that are used

From the logits on it follows only calls under which a score rises with its logit. So where the chain is complete, the
choices are the model's own, and a shift of a logit moves them. It reads no value, and launches no operator.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from composer_lossguard.moe.blocks import Block, Gate, Slot

_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "contiguous", "clone"}
_VIEWS = _CASTS | {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "detach", "data"}
_TRANSPOSES = {"t", "T", "mT", "transpose"}
_PRODUCTS = {"linear", "matmul", "mm", "addmm", "einsum"}
_RISING = {"softmax", "log_softmax", "sigmoid", "log_sigmoid", "softplus", "sqrt", "tanh", "exp", "log", "relu"}
_RISING_WITH_THE_FIRST = {"sub", "div", "truediv"}
_MASKS = {"masked_fill", "scatter", "where", "dropout"}
_JOINS = {"cat", "concat", "stack"}
# For each call that chooses, the position of its argument `dim`, and that argument's default.
_CHOOSING = {"topk": (2, -1), "max": (1, None), "argmax": (1, None), "sort": (1, -1), "argsort": (1, -1)}
_METADATA = (int, torch.Size, torch.dtype, torch.device)


@dataclass(frozen=True, slots=True)
class _Weight:
    """A gate's weight, or a cast or a transpose of it."""

    gate: Gate
    is_transposed: bool = False


@dataclass(frozen=True, slots=True)
class _Transposed:
    """Scores with a row for each expert. A choice among them would pick tokens, and not experts."""

    scores: "Scores"


@dataclass(eq=False, slots=True)
class Product:
    """One multiplication of tokens with a gate."""

    gate: Gate
    has_expert_rows: bool
    """Whether the weight is stored as (expert, width), and not as (width, expert)."""
    inputs: Tensor
    choices: list["Choice"] = field(default_factory=list)

    def choice(self) -> "Choice | None":
        """Return the choice that routes the tokens, or None if that cannot be told.

        A router may also choose for other ends, such as the best expert for a statistic. The widest choice that is used
        routes. Several of a single expert each are the parts of a wider one that was never put together.
        """
        used = [choice.first_part or choice for choice in self.choices if choice.uses]
        if not used:
            return None
        widest = max(reversed(used), key=lambda choice: choice.top_k)
        if widest.top_k == 1 and len(used) > 1:
            return None
        return widest


@dataclass(frozen=True, slots=True)
class Addition:
    """The scores before and after something was added to them."""

    before: Tensor
    after: Tensor
    bias: Slot | None
    """What was added, if it is a selection bias that the block saves."""


@dataclass(frozen=True, slots=True)
class Scores:
    """A tensor with one value for each token and expert, which rises with the logit."""

    product: Product
    logits: Tensor
    """The product with all that was added to it before any other arithmetic, apart from a selection bias."""
    are_logits: bool = True
    addition: Addition | None = None
    """The last arithmetic, if that added something for the choice."""


@dataclass(eq=False, slots=True)
class Choice:
    """The indices of some experts for each token."""

    scores: Scores
    indices: Tensor
    top_k: int
    uses: int = 0
    first_part: "Choice | None" = None
    """The first few of each token's indices, if nothing else of them is used, as after a sort."""


class RoutingTrace:
    """Is shown each torch call of one call of a block, with its result."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self.products: list[Product] = []
        self._known: dict[int, tuple[Tensor, Any]] = {}
        """What each tensor is, by its id. The tensor is kept so that no other gets that id."""

    def see(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        if isinstance(result, _METADATA):
            return
        name = getattr(function, "__name__", "")
        if name == "__get__":  # It reads a property, such as `weight.T`.
            name = function.__self__.__name__
        tensors = list(_tensors_in((*args, *kwargs.values())))
        if not tensors:
            return

        is_in_place = name.endswith("_") and not name.endswith("__")
        name = name.strip("_")
        roles = [self._role_of(tensor) for tensor in tensors]
        if not any(roles):
            return
        first = roles[0]
        if name in _VIEWS:
            if first and isinstance(result, Tensor) and result.numel() == tensors[0].numel():
                self._note(result, first)
        elif name in _TRANSPOSES and tensors[0].ndim == 2 and not isinstance(first, Choice):
            self._note(result, _transposed(first))
        elif name in _PRODUCTS:
            self._see_product(name, tensors, roles, result)
        elif name in _CHOOSING and isinstance(first, Scores):
            self._see_choice(name, first, args, kwargs, result)
        else:
            self._see_use(name, args, roles, result)
            self._see_arithmetic(name, args, tensors, roles, result, is_in_place)

    def note_handed_on(self, values: Any) -> None:
        """Count indices as used if they are passed to another module, or returned."""
        for tensor in _tensors_in(values):
            role = self._role_of(tensor)
            if isinstance(role, Choice):
                _use(role)

    def _note(self, tensor: Tensor, role: Any) -> None:
        self._known[id(tensor)] = (tensor, role)

    def _role_of(self, tensor: Tensor) -> Any:
        known = self._known.get(id(tensor))
        if known is not None:
            return known[1]
        for gate in self._block.gates:
            if tensor is getattr(gate.owner, gate.attribute, None):
                return _Weight(gate)
        for bias in self._block.biases:
            if tensor is getattr(bias.owner, bias.attribute, None):
                return bias
        return None

    def _see_product(self, name: str, tensors: list[Tensor], roles: list[Any], result: Tensor) -> None:
        position = next((index for index, role in enumerate(roles) if isinstance(role, _Weight)), None)
        if position is None:
            return
        weight = roles[position]
        gate = weight.gate
        input_shape = (*result.shape[:-1], gate.width)
        inputs = next((tensor for tensor in tensors[:position] if tensor.shape == input_shape), None)
        if inputs is None or result.shape[-1] != gate.experts:
            return

        if gate.experts != gate.width:
            is_read_by_rows = len(tensors[position]) == gate.experts
        elif name != "einsum":
            is_read_by_rows = name == "linear"
        else:
            return
        product = Product(gate, is_read_by_rows != weight.is_transposed, inputs)
        self.products.append(product)
        self._note(result, Scores(product, result))

    def _see_arithmetic(
        self, name: str, args: Sequence[Any], tensors: list[Tensor], roles: list[Any], result: Any, is_in_place: bool
    ) -> None:
        position = next((index for index, role in enumerate(roles) if isinstance(role, Scores)), None)
        if position is None or not isinstance(result, Tensor) or result.numel() != tensors[position].numel():
            return
        scores = roles[position]
        is_first = position == 0 and args and args[0] is tensors[0]

        followed = None
        if name in ("add", "radd", "iadd"):
            followed = _after_addition(scores, roles, tensors[position], result)
        elif is_in_place and name in _RISING and scores.are_logits:
            pass  # It has overwritten the logits.
        elif name in _MASKS and (is_first or name == "where"):
            followed = replace(scores, are_logits=False)
        elif name in _RISING or (name in _RISING_WITH_THE_FIRST and is_first) or _is_scaling(name, args, scores):
            followed = Scores(scores.product, scores.logits, are_logits=False)
        self._note(result, followed)

    def _see_choice(self, name: str, scores: Scores, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        if not args or args[0].shape[-1] != scores.product.gate.experts:
            return
        position, default = _CHOOSING[name]
        dim = args[position] if len(args) > position else kwargs.get("dim", default)
        if not isinstance(dim, int) or dim not in (-1, args[0].ndim - 1):
            return
        # `largest` follows `dim` in a top-k, and `descending` in a sort.
        flags = args[position + 1 :]
        if name == "topk" and not kwargs.get("largest", flags[0] if flags else True):
            return
        if name.endswith("sort") and not kwargs.get("descending", flags[0] if flags else False):
            return
        indices = result if isinstance(result, Tensor) else result[1]
        self._add_choice(scores, indices)

    def _see_use(self, name: str, args: Sequence[Any], roles: list[Any], result: Any) -> None:
        choices = [role for role in roles if isinstance(role, Choice)]
        for choice in choices:
            _use(choice)
        if not choices or len(choices) < len(roles):
            return

        first = choices[0]
        if name in _JOINS and result.shape[-1] == sum(choice.top_k for choice in choices):
            self._add_choice(first.scores, result)
        elif name == "getitem" and first.uses == 1 and _takes_first_part(args[0], args[1]):
            first.first_part = Choice(first.scores, result, result.shape[-1])

    def _add_choice(self, scores: Scores, indices: Tensor) -> None:
        tokens = scores.logits.numel() // scores.product.gate.experts
        if tokens:
            choice = Choice(scores, indices, indices.numel() // tokens)
            scores.product.choices.append(choice)
            self._note(indices, choice)


def _transposed(role: Any) -> Any:
    if isinstance(role, _Weight):
        return _Weight(role.gate, not role.is_transposed)
    if isinstance(role, Scores):
        return _Transposed(role)
    if isinstance(role, _Transposed):
        return role.scores
    return None


def _use(choice: Choice) -> None:
    choice.uses += 1
    choice.first_part = None


def _after_addition(scores: Scores, roles: list[Any], before: Tensor, after: Tensor) -> Scores:
    bias = next((role for role in roles if isinstance(role, Slot)), None)
    # A sum without a graph is made for the choice alone, and the z-loss could not train on it.
    if bias is None and scores.are_logits and after.requires_grad == scores.logits.requires_grad:
        return Scores(scores.product, after)
    return replace(scores, are_logits=False, addition=Addition(before, after, bias))


def _is_scaling(name: str, args: Sequence[Any], scores: Scores) -> bool:
    """Return whether the call multiplies the scores by a positive number or a temperature, and not by noise."""
    if name not in ("mul", "rmul", "imul") or len(args) != 2:
        return False
    first, second = args
    if not isinstance(second, Tensor):
        return second > 0
    return isinstance(first, Tensor) and min(first.numel(), second.numel()) <= scores.product.gate.experts


def _takes_first_part(indices: Tensor, index: Any) -> bool:
    """Return whether the index is `[..., :k]`, or the same with colons."""
    if not isinstance(index, tuple) or not index:
        return False
    *rows, last = index
    keeps_rows = all(part is Ellipsis or (isinstance(part, slice) and part == slice(None)) for part in rows)
    reaches_last_dim = any(part is Ellipsis for part in rows) or len(index) == indices.ndim
    return keeps_rows and reaches_last_dim and isinstance(last, slice) and not last.start and last.step is None


def _tensors_in(values: Any) -> Iterator[Tensor]:
    """Yield the tensors in nested lists and tuples. It is quicker than `tensors_in`, which also names them."""
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, (list, tuple)):
        for value in values:
            if isinstance(value, Tensor):
                yield value
            elif isinstance(value, (list, tuple)):
                yield from _tensors_in(value)
