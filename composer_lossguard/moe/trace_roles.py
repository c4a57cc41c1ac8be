"""What a tensor can be on the way from a gate's weight to the chosen experts. routing_trace.py gives out these roles.

They refer only to earlier tensors. A cycle among them would keep activations alive until Python collects garbage.
"""

from dataclasses import dataclass

from torch import Tensor

from composer_lossguard.moe.blocks import Gate, Slot


@dataclass(frozen=True, slots=True)
class Weight:
    """A gate's weight, or a cast or a transpose of it."""

    gate: Gate
    is_transposed: bool = False


@dataclass(frozen=True, eq=False, slots=True)
class Product:
    """One multiplication of tokens with a gate."""

    gate: Gate
    has_expert_rows: bool
    """Whether the weight is stored as (expert, width), and not as (width, expert)."""
    inputs: Tensor

    @property
    def tokens(self) -> int:
        return self.inputs.numel() // self.gate.width


@dataclass(frozen=True, slots=True)
class Addition:
    """The scores before and after something was added to them."""

    before: Tensor
    after: Tensor
    bias: Slot | None
    """What was added, if it is a tensor that the block saves and does not train."""
    is_to_logits: bool


@dataclass(frozen=True, slots=True)
class Scores:
    """A tensor with one value for each token and expert, which rises with the logit."""

    product: Product
    logits: Tensor
    """The product, with any noise or trained bias, but without a selection bias."""
    are_logits: bool = True
    addition: Addition | None = None
    """What has been added since, for the choice."""
    is_masked: bool = False


@dataclass(frozen=True, slots=True)
class Transposed:
    """Scores with a row for each expert. A choice among them would pick tokens, and not experts."""

    scores: Scores


@dataclass(frozen=True, slots=True)
class Unfollowed:
    """Values that come from the scores, by a call under which they may not rise with the logit."""

    product: Product


@dataclass(eq=False, slots=True)
class Choice:
    """The indices of some experts for each token."""

    product: Product
    scores: Scores | None
    """None if the indices cannot be trusted: they were drawn, come from unfollowed values, or have been overwritten."""
    indices: Tensor
    is_sort: bool = False
    is_used_whole: bool = False
    prefix: Tensor | None = None
    """The widest slice `indices[..., :k]` that has been taken."""
    are_values_used: bool = False

    @property
    def is_used(self) -> bool:
        return self.is_used_whole or self.prefix is not None

    @property
    def used_indices(self) -> Tensor:
        if self.is_used_whole or self.prefix is None:
            return self.indices
        return self.prefix

    @property
    def top_k(self) -> int:
        return self.used_indices.numel() // self.product.tokens

    @property
    def is_understood(self) -> bool:
        return self.scores is not None and not (self.is_sort and self.is_used_whole)


@dataclass(frozen=True, slots=True)
class Values:
    """The scores of the chosen experts, or some of them."""

    choice: Choice
