"""A small model of every MoE family, and a count of what its experts get that does not use the package."""

import copy
from collections import Counter
from functools import partial

import torch
import transformers
from torch import nn

from tests.support.models import SMALL, as_composer_model, mpt
from tests.support.tools import require_megablocks

EXPERTS = 4
TOP_K = 2
WIDTH = SMALL["hidden_size"]

_COMMON = {**SMALL, "num_key_value_heads": 2, "use_cache": False, "num_experts_per_tok": TOP_K}
_LOCAL = {**_COMMON, "num_local_experts": EXPERTS}
_QWEN = {**_COMMON, "num_experts": EXPERTS, "moe_intermediate_size": 8}
_LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
_ROUTED = {"n_routed_experts": EXPERTS, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
_MAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False, "mamba_d_state": 2}
CONFIGS = {
    "aria_text": {**_COMMON, "moe_num_experts": EXPERTS, "moe_topk": TOP_K},
    "dbrx": {
        "d_model": WIDTH,
        "n_heads": 2,
        "n_layers": 2,
        "vocab_size": SMALL["vocab_size"],
        "use_cache": False,
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8},
        "ffn_config": {"ffn_hidden_size": 8, "moe_num_experts": EXPERTS, "moe_top_k": TOP_K},
    },
    "deepseek_v3": {**_COMMON, **_LATENT, **_ROUTED, "moe_intermediate_size": 8},
    "granitemoe": _LOCAL,
    "granitemoeshared": {**_LOCAL, "shared_intermediate_size": 8},
    "jamba": {**_COMMON, **_MAMBA, "num_experts": EXPERTS, "expert_layer_period": 1, "expert_layer_offset": 0},
    "jetmoe": {**{key: x for key, x in _LOCAL.items() if key != "num_attention_heads"}, "kv_channels": 4},
    "llama4_text": {**_LOCAL, "intermediate_size_mlp": 8, "head_dim": 8},
    "mixtral": _LOCAL,
    "olmoe": {**_COMMON, "num_experts": EXPERTS},
    "phimoe": _LOCAL,
    "qwen2_moe": {**_QWEN, "shared_expert_intermediate_size": 8},
    "qwen3_moe": {**_QWEN, "head_dim": 8},
}


def hf_moe(model_type, aux_weight=0.0, **changes):
    """Return a small Hugging Face model of this family, whose balancing loss has the weight `aux_weight`."""
    settings = {**copy.deepcopy(CONFIGS[model_type]), **changes}
    if model_type == "dbrx":
        settings["ffn_config"]["moe_loss_weight"] = aux_weight
    elif model_type == "jetmoe":
        settings["aux_loss_coef"] = aux_weight
    else:
        settings["router_aux_loss_coef"] = aux_weight
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if "experts." in name:  # some families leave these as whatever was in memory
            nn.init.normal_(weight, std=0.02)
    return as_composer_model(model)


def megablocks(weight=0.0, kind="mb_dmoe", casts=True, **more):
    """Return a function that builds an MPT with MegaBlocks' layers, whose balancing loss has this weight."""
    require_megablocks()
    settings = {"ffn_type": kind, "device": "cpu", "moe_world_size": 1, "moe_loss_weight": weight}
    settings |= {"mlp_impl": "grouped", "moe_num_experts": EXPERTS, "moe_top_k": TOP_K, **more}

    def build():
        model = mpt(ffn_config=dict(settings), no_bias=True)
        for mlp in model.modules():
            if type(mlp).__name__ == "GroupedMLP" and casts:  # what FSDP's mixed precision does on a GPU
                mlp.bfloat16().register_forward_pre_hook(lambda _, inputs: (inputs[0].bfloat16(), *inputs[1:]))
                mlp.register_forward_hook(lambda _, inputs, output: output.float())
        return model

    return build


def torch_dmoe(**more):
    """Return a function that builds an MPT with llm-foundry's own MoE layers."""
    settings = {"ffn_type": "torch_dmoe", "mlp_type": "mlp", "moe_num_experts": EXPERTS, "moe_top_k": TOP_K}
    settings |= {"moe_jitter_eps": None, "moe_normalize_expert_weights": 1, "uniform_expert_assignment": False}
    return lambda: mpt(ffn_config={**settings, **more}, no_bias=True)


def moe_builder(family):
    """Return a function that builds a model of this family, with no balancing loss."""
    if family == "megablocks":
        return megablocks()
    if family == "torch_dmoe":
        return torch_dmoe()
    return partial(hf_moe, family)


def gates(model, experts=EXPERTS):
    """Return the model's gates, which are found by their names and the shape of their weights."""
    found = []
    for name, module in model.named_modules():
        has_gate_name = name.endswith(("gate", "router", "layer"))
        if has_gate_name and hasattr(module, "weight") and module.weight.shape == (experts, WIDTH):
            found.append(module)
    return found


def with_skewed_routing(make):
    """Return a function that builds the model with weights in which every token prefers experts 0 and 1."""

    def build():
        model = make()
        with torch.no_grad():
            for module in model.modules():
                if isinstance(module, nn.Embedding):
                    module.weight[:, 0] = 3 * module.weight.std()
            for gate in gates(model):
                gate.weight[:2, 0] += 1
        return model

    return build


def with_nan_at(model, where):
    """Make the model meet a NaN in each row that begins with id 0: in its `embedding`, or in its first `gate`."""
    embedding = next(module for module in model.modules() if isinstance(module, nn.Embedding))
    factors = []

    def note_rows(module, inputs):
        is_bad = (inputs[0][:, :1] == 0).expand_as(inputs[0])
        factors[:] = [torch.where(is_bad, torch.nan, 1.0)]

    def spoil(hidden):
        return hidden * factors[0].reshape(*hidden.shape[:-1], 1)

    embedding.register_forward_pre_hook(note_rows)
    if where == "embedding":
        embedding.register_forward_hook(lambda module, inputs, output: spoil(output))
    else:
        gates(model)[0].register_forward_pre_hook(lambda module, inputs: spoil(inputs[0]))
    return model


def busiest_load(model, batch, experts=EXPERTS):
    """Return the busiest expert's load over its fair share, in the worst layer."""
    loads = []

    def count(gate, inputs):
        scores = inputs[0].reshape(-1, WIDTH).float() @ gate.weight.float().T
        if hasattr(gate, "e_score_correction_bias"):
            scores = scores.sigmoid() + gate.e_score_correction_bias
        counts = scores.topk(TOP_K).indices.flatten().bincount(minlength=experts).float()
        loads.append(float(counts.max() / counts.mean()))

    hooks = [gate.register_forward_pre_hook(count) for gate in gates(model, experts)]
    was_training = model.training
    with torch.no_grad():
        model.eval()(batch)
    model.train(was_training)
    for hook in hooks:
        hook.remove()
    return max(loads)


def count_expert_tokens(model):
    """Hook the experts, and return a dict that gets, for each layer, the number of tokens that each expert receives.

    It looks only at what the experts are called with, and so knows nothing of scores, biases or groups.
    """
    counts = {}

    def add(layer, expert, tokens):
        counts.setdefault(layer, Counter())[expert] += int(tokens)

    def before_one_expert(layer, expert, module, args):
        add(layer, expert, args[0].flatten(0, -2).shape[0])

    def before_all_experts(layer, module, args, kwargs):
        hidden, *rest = *args, *kwargs.values()
        indices = [x for x in rest if isinstance(x, torch.Tensor) and x.ndim > 1 and not x.is_floating_point()]
        if indices:
            sizes = indices[0].flatten().bincount()
        elif rest:  # The tokens are sorted by expert, and come with the sizes of the groups.
            sizes = rest[0]
        else:  # Llama 4 hands each expert all tokens, and zeroes those that did not choose it.
            sizes = hidden.view(module.num_experts, -1, hidden.shape[-1]).any(-1).sum(-1)
        for expert, size in enumerate(sizes):
            add(layer, expert, size)

    for name, module in model.named_modules():
        if name.endswith((".experts", ".workers")) and isinstance(module, nn.ModuleList):
            for index, expert in enumerate(module):
                expert.register_forward_pre_hook(partial(before_one_expert, name, index))
        elif name.endswith((".experts", ".input_linear")) and not isinstance(module, nn.Linear):
            module.register_forward_pre_hook(partial(before_all_experts, name), with_kwargs=True)
    return counts


def busiest_shares(counts):
    """Return each layer's largest share of its tokens, in sorted order."""
    return sorted(max(tokens.values()) / tokens.total() for tokens in counts.values())
