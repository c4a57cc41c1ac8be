"""What the guard knows of Hugging Face models. They are recognised by their attributes."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from composer_lossguard.utils.tensors import is_plain


def is_model_output(value: Any) -> bool:
    return isinstance(value, Mapping) and hasattr(value, "to_tuple")


def shifts_labels(model: nn.Module) -> bool:
    """Whether position 0 of the labels is never predicted, as in a causal language model."""
    names = (type(module).__name__ for module in model.modules())
    return getattr(model, "shift_labels", False) or any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)


def logits_of(outputs: Any) -> Tensor | None:
    """Per-token scores, from a model's output of any usual form."""
    logits = outputs.get("logits") if isinstance(outputs, Mapping) else outputs
    if type(outputs) in (tuple, list):
        logits = next((x for x in outputs if isinstance(x, Tensor) and x.ndim > 1), None)
    return logits.detach() if is_plain(logits) and logits.is_floating_point() and logits.ndim > 1 else None


def is_encoder_decoder(model: nn.Module) -> bool:
    return any(getattr(vars(module).get("config"), "is_encoder_decoder", False) for module in model.modules())


def end_token_ids(model: nn.Module) -> list[int]:
    """By the tokenizer and the configs. Generation stops at any of them."""
    configs = (vars(module).get(name) for module in model.modules() for name in ("config", "generation_config"))
    found = (getattr(source, "eos_token_id", None) for source in (getattr(model, "tokenizer", None), *configs))
    return sorted({x for ids in found for x in (ids if isinstance(ids, list) else [ids]) if isinstance(x, int)})


def untied_heads(model: nn.Module) -> list[str]:
    """The output layers that should share the embedding's weight and do not, where either is trained."""
    names = {module: name for name, module in model.named_modules()}
    untied = set()
    owner: Any
    for owner in model.modules():
        config = vars(owner).get("config")
        if not (getattr(config, "tie_word_embeddings", False) and getattr(type(owner), "_tied_weights_keys", None)):
            continue
        head = owner.get_output_embeddings()
        own, shared = (getattr(x, "weight", None) for x in (head, head is not None and owner.get_input_embeddings()))
        is_apart = own is not None and shared is not None and own is not shared and own.shape == shared.shape
        if is_apart and head in names and any(getattr(x, "requires_grad", False) for x in (own, shared)):
            untied.add(names[head])
    return sorted(untied)
