"""Follows the torch calls of one MoE block, from a gate's weight to the experts that are chosen.

    weight -> its product with the tokens (the logits) -> scores -> top-k, max or sort -> indices that are used

From the logits on it follows only calls under which a score rises with its logit. So where the chain is complete, the
choices are the model's own, and a shift of a logit moves them. It reads no value, and launches no operator.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from composer_lossguard.moe.blocks import Block, Slot
from composer_lossguard.moe.trace_roles import Addition, Choice, Product, Scores, Transposed, Unfollowed, Values, Weight

_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "contiguous", "clone"}
_VIEWS = _CASTS | {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "detach", "data"}
_TRANSPOSES = {"t", "T", "mT", "transpose"}
_PRODUCTS = {"linear", "matmul", "mm", "addmm", "einsum"}
_SIGMOIDS = {"sigmoid", "log_sigmoid", "special_expit", "softplus", "tanh"}
_RISING = _SIGMOIDS | {"softmax", "log_softmax", "sqrt", "exp", "log", "relu"}
_ADDITIONS = {"add", "radd", "iadd"}
_MULTIPLICATIONS = {"mul", "rmul", "imul"}
_DIVISIONS = {"div", "truediv"}
_SHIFTS_AND_SCALINGS = _ADDITIONS | _MULTIPLICATIONS | _DIVISIONS
_MASKS = {"masked_fill", "scatter", "where", "setitem"}
# These leave most values as they are.
_LIMITS = {"clamp", "nan_to_num", "dropout"}
_JOINS = {"cat", "concat", "stack"}
# For each call that chooses, the position of its argument `dim`, and that argument's default.
_CHOOSING = {"topk": (2, -1), "max": (1, None), "argmax": (1, None), "sort": (1, -1), "argsort": (1, -1)}
_METADATA = (int, torch.Size, torch.dtype, torch.device)


class RoutingTrace:
    """Is shown each torch call of one call of a block, with its result."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._choices: dict[Product, list[Choice]] = {}
        self._roles: dict[int, tuple[Tensor, Any]] = {}
        """What each tensor is, by its id. The tensor is kept so that no other gets that id."""

    @property
    def has_scored(self) -> bool:
        return bool(self._choices)

    def routing_choices(self) -> list[Choice]:
        """Return the choice that routes the tokens, for each product in which that can be told."""
        found = map(_routing_choice, self._choices.values())
        return [choice for choice in found if choice is not None]

    def see(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        if isinstance(result, _METADATA):
            return
        tensors = list(_tensors_in((*args, *kwargs.values())))
        roles = [self._role_of(tensor) for tensor in tensors]
        if not any(roles):
            return

        name = getattr(function, "__name__", "")
        if name == "__get__":  # It reads a property, such as `weight.T`.
            name = function.__self__.__name__
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        name = name.strip("_")
        first = roles[0]
        if name in _VIEWS:
            if first and isinstance(result, Tensor) and result.numel() == tensors[0].numel():
                self._note(result, first)
        elif name in _TRANSPOSES and tensors[0].ndim == 2 and not isinstance(first, Choice):
            self._note(result, _transposed(first))
        elif name in _PRODUCTS and any(isinstance(role, Weight) for role in roles):
            self._see_product(name, tensors, roles, result)
        elif name == "multinomial" and isinstance(first, Scores | Unfollowed):
            self._add(Choice(first.product, None, result))
        elif name in _CHOOSING and isinstance(first, Scores | Unfollowed):
            self._see_choice(name, first, args, kwargs, result)
        else:
            self._see_use(name, args, roles, result, is_in_place)
            self._see_arithmetic(name, args, tensors, roles, result, is_in_place)

    def note_handed_on(self, values: Any) -> None:
        """Count what a choice has returned as used if it is passed to another module, or returned."""
        for tensor in _tensors_in(values):
            _use(self._role_of(tensor))

    def _note(self, tensor: Tensor, role: Any) -> None:
        self._roles[id(tensor)] = (tensor, role)

    def _role_of(self, tensor: Tensor) -> Any:
        known = self._roles.get(id(tensor))
        if known is not None:
            return known[1]
        # FSDP1 takes a weight away from its module outside that module's own pass.
        for gate in self._block.gates:
            if tensor is getattr(gate.owner, gate.attribute, None):
                return Weight(gate)
        for bias in self._block.biases:
            if tensor is getattr(bias.owner, bias.attribute, None):
                return bias
        return None

    def _see_product(self, name: str, tensors: list[Tensor], roles: list[Any], result: Tensor) -> None:
        position = next(index for index, role in enumerate(roles) if isinstance(role, Weight))
        weight = roles[position]
        gate = weight.gate
        input_shape = (*result.shape[:-1], gate.width)
        operands = tensors if name == "einsum" else tensors[:position]
        others = (tensor for tensor in operands if tensor is not tensors[position])
        inputs = next((tensor for tensor in others if tensor.shape == input_shape), None)
        if inputs is None or result.shape[-1] != gate.experts or not result.numel():
            return

        # A square gate's shape cannot show which way round it is, so the call must. An einsum's equation is not read.
        if gate.experts != gate.width:
            is_read_by_rows = len(tensors[position]) == gate.experts
        elif name != "einsum":
            is_read_by_rows = name == "linear"
        else:
            return
        product = Product(gate, is_read_by_rows != weight.is_transposed, inputs)
        self._choices[product] = []
        self._note(result, Scores(product, result))

    def _see_arithmetic(
        self, name: str, args: Sequence[Any], tensors: list[Tensor], roles: list[Any], result: Any, is_in_place: bool
    ) -> None:
        """Give the result of a call on scores its role. If it also has unfollowed operands, the scores count."""
        sources = [index for index, role in enumerate(roles) if isinstance(role, Scores)]
        sources += [index for index, role in enumerate(roles) if isinstance(role, Unfollowed)]
        if name == "setitem":
            result = tensors[0]
        if not sources or not isinstance(result, Tensor) or not result.is_floating_point():
            return
        before = tensors[sources[0]]
        source = roles[sources[0]]
        if result.numel() != before.numel():
            return

        followed = None
        if isinstance(source, Scores):
            bias = next((role for role in roles if isinstance(role, Slot)), None)
            if not (is_in_place and source.are_logits):
                followed = _follow(name, args, source, before, result, bias)
            elif name in _SHIFTS_AND_SCALINGS:
                # The logits are read later. They may have been shifted or scaled by then, but no more.
                followed = _follow(name, args, source, before, result, bias=None)
        self._note(result, followed or Unfollowed(source.product))

    def _see_choice(
        self, name: str, source: Scores | Unfollowed, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> None:
        if not args or args[0].shape[-1] != source.product.gate.experts:
            return
        position, default = _CHOOSING[name]
        dim = args[position] if len(args) > position else kwargs.get("dim", default)
        if not isinstance(dim, int) or dim not in (-1, args[0].ndim - 1):
            return

        is_sort = name.endswith("sort")
        flags = args[position + 1 :]  # `largest` follows `dim` in a top-k, and `descending` in a sort.
        if is_sort:
            takes_highest = kwargs.get("descending", flags[0] if flags else False)
        elif name == "topk":
            takes_highest = kwargs.get("largest", flags[0] if flags else True)
        else:
            takes_highest = True

        scores = source if takes_highest and isinstance(source, Scores) else None
        if isinstance(result, Tensor):
            self._add(Choice(source.product, scores, result, is_sort))
        else:
            choice = Choice(source.product, scores, result[1], is_sort)
            self._add(choice)
            self._note(result[0], Values(choice))

    def _see_use(self, name: str, args: Sequence[Any], roles: list[Any], result: Any, is_in_place: bool) -> None:
        """Note how a call uses the indices or the values that a choice has returned."""
        first = roles[0]
        if isinstance(first, Choice) and name == "getitem" and _takes_prefix(args[0], args[1]):
            if first.prefix is None or result.numel() > first.prefix.numel():
                first.prefix = result
            return
        if isinstance(first, Values) and name in ("getitem", "amin"):
            self._note(result, first)
            return
        # `scores >= the lowest chosen score` is the same choice, as a mask.
        if isinstance(first, Scores) and name in ("ge", "lt") and isinstance(roles[-1], Values):
            _use(roles[-1].choice)
        for role in roles:
            _use(role)
        if not isinstance(first, Choice):
            return

        if is_in_place:
            first.scores = None
        elif name in _JOINS and all(isinstance(role, Choice) for role in roles):
            is_side_by_side = result.shape[-1] == sum(choice.top_k for choice in roles)
            if is_side_by_side:
                self._add(Choice(first.product, first.scores, result))

    def _add(self, choice: Choice) -> None:
        self._choices[choice.product].append(choice)
        self._note(choice.indices, choice)


def _routing_choice(choices: list[Choice]) -> Choice | None:
    """Return the widest choice that is used. A router may also take its best expert, for a statistic."""
    used = [choice for choice in choices if choice.is_used]
    if not used or not all(choice.is_understood for choice in used):
        return None
    widest = max(reversed(used), key=lambda choice: choice.top_k)
    if widest.top_k == 1 and len(used) > 1:
        return None  # They may be one top-k that is made in rounds, and never stacked.
    return widest


def _use(role: Any) -> None:
    if isinstance(role, Choice):
        role.is_used_whole = True
    elif isinstance(role, Values):
        role.choice.are_values_used = True


def _transposed(role: Any) -> Any:
    if isinstance(role, Weight):
        return Weight(role.gate, not role.is_transposed)
    if isinstance(role, Scores):
        return Transposed(role)
    if isinstance(role, Transposed):
        return role.scores
    return None


def _follow(
    name: str, args: Sequence[Any], scores: Scores, before: Tensor, after: Tensor, bias: Slot | None
) -> Scores | None:
    """Return the scores that a call makes of these, or None if they may not rise with the logit."""
    is_first = bool(args) and args[0] is before
    if name in _ADDITIONS:
        return _after_addition(scores, before, after, bias)
    if name == "sub" and is_first:
        return _after_addition(scores, before, after, bias=None)  # Shifting that bias would work the wrong way round.
    if (name in _MASKS or name in _LIMITS) and (is_first or name == "where"):
        return replace(scores, are_logits=False, is_masked=scores.is_masked or name in _MASKS)

    is_scaling = (name in _DIVISIONS and is_first) or (name in _MULTIPLICATIONS and _keeps_order(args, before))
    if name not in _RISING and not is_scaling:
        return None
    addition = scores.addition
    if addition is not None and addition.is_to_logits and addition.after.requires_grad == scores.logits.requires_grad:
        return Scores(scores.product, addition.after, are_logits=False)  # The bias is not for the choice alone.
    return replace(scores, are_logits=False)


def _after_addition(scores: Scores, before: Tensor, after: Tensor, bias: Slot | None) -> Scores:
    # A sum without a graph is made for the choice alone, and the z-loss could not train on it.
    if bias is None and scores.are_logits and after.requires_grad == scores.logits.requires_grad:
        return Scores(scores.product, after)
    has_bias = scores.addition is not None and scores.addition.bias is not None
    if bias is None and (has_bias or scores.is_masked):
        return scores  # The earlier scores rank the experts well enough, and masked ones give no margins.
    return replace(scores, are_logits=False, addition=Addition(before, after, bias, scores.are_logits))


def _keeps_order(factors: Sequence[Any], scores: Tensor) -> bool:
    """Return whether the scores are multiplied by a positive number, a temperature or a mask, and not by noise."""
    other = next((factor for factor in factors if factor is not scores), None)
    if isinstance(other, Tensor):
        return other.numel() <= scores.shape[-1] or not other.is_floating_point()
    return isinstance(other, int | float) and other > 0


def _takes_prefix(indices: Tensor, index: Any) -> bool:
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
