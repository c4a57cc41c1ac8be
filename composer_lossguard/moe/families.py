"""The table of MoE families: where each keeps its gate, its `top_k` and the weight of its balancing loss.

It is plain Python, and names classes and attributes without importing them. docs/moe.md shows the same table.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    """One MoE architecture. Attributes are given as dotted paths from the router."""

    router: str
    """The name of the class that computes the logits and chooses the experts."""
    gate: str
    """The layer whose weight turns a token into one logit for each expert. Empty if that is the router itself."""
    experts: str
    top_k: str | int
    normalizes_weights: str | bool
    """Whether the weights of a token's chosen experts are scaled to a fixed sum."""
    aux_weight: str | None = None
    """The attribute of the causal LM that holds the weight of the aux loss, if its forward pass computes one."""
    choices_at: int | None = None
    """Where the chosen experts are in the router's output. Without it they are the top-k of the logits."""
    selection_bias: str | None = None
    """A buffer that the architecture adds to the sigmoid of the logits, for the choice of experts alone."""
    package: str = ""
    """The package that defines the router, where two libraries use the same class name."""


_COEFFICIENT = "router_aux_loss_coef"

# The keys are Hugging Face's `model_type`, apart from the last two.
FAMILIES = {
    "aria_text": Family("AriaTextMoELayer", "router", "config.moe_num_experts", "config.moe_topk", True),
    "dbrx": Family(
        "DbrxRouter",
        "layer",
        "moe_num_experts",
        "moe_top_k",
        "moe_normalize_expert_weights",
        aux_weight="moe_loss_weight",
        choices_at=2,
    ),
    "deepseek_v3": Family(
        "DeepseekV3TopkRouter",
        "",
        "n_routed_experts",
        "top_k",
        "norm_topk_prob",
        choices_at=0,
        selection_bias="e_score_correction_bias",
    ),
    "granitemoe": Family("GraniteMoeTopKGating", "layer", "num_experts", "top_k", True, _COEFFICIENT),
    "granitemoeshared": Family("GraniteMoeSharedTopKGating", "layer", "num_experts", "top_k", True, _COEFFICIENT),
    "jamba": Family("JambaSparseMoeBlock", "router", "num_experts", "top_k", False, _COEFFICIENT),
    "jetmoe": Family("JetMoeTopKGating", "layer", "num_experts", "top_k", True, "aux_loss_coef"),
    "llama4_text": Family("Llama4TextMoe", "router", "num_experts", "top_k", False),
    "mixtral": Family("MixtralSparseMoeBlock", "gate", "num_experts", "top_k", True, _COEFFICIENT),
    "olmoe": Family("OlmoeSparseMoeBlock", "gate", "num_experts", "top_k", "norm_topk_prob", _COEFFICIENT),
    # It chooses two experts, whatever its config says.
    "phimoe": Family("PhimoeSparseMoeBlock", "gate", "num_experts", 2, False, _COEFFICIENT),
    "qwen2_moe": Family("Qwen2MoeSparseMoeBlock", "gate", "num_experts", "top_k", "norm_topk_prob", _COEFFICIENT),
    "qwen3_moe": Family("Qwen3MoeSparseMoeBlock", "gate", "num_experts", "top_k", "norm_topk_prob", _COEFFICIENT),
    "torch_dmoe": Family(
        "LearnedRouter",
        "layer",
        "moe_num_experts",
        "moe_top_k",
        "moe_normalize_expert_weights",
        choices_at=2,
        package="llmfoundry",
    ),
    "megablocks": Family(
        "LearnedRouter",
        "layer",
        "args.moe_num_experts",
        "args.moe_top_k",
        "args.moe_normalize_expert_weights",
        choices_at=2,
        package="megablocks",
    ),
}

MIXTRAL_COPY = Family("SparseMoeBlock", "gate", "num_experts", "top_k", False, _COEFFICIENT)
"""Remote code often copies Mixtral's block under a name that ends like this."""
