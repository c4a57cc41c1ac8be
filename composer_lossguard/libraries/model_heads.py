"""Reads what the checks need of a Hugging Face model's head: its logits, its end tokens and its tied weights."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from composer_lossguard.libraries.transformers import own_config, setting
from composer_lossguard.utils.tensors import is_plain


def logits_of(outputs: Any) -> Tensor | None:
    """Return the detached logits from a model's output, which may be a mapping, a sequence or a tensor."""
    if isinstance(outputs, Mapping):
        logits = outputs.get("logits")
    elif type(outputs) in (tuple, list):
        logits = _first_matrix(outputs)
    else:
        logits = outputs
    if is_plain(logits) and logits.is_floating_point() and logits.ndim > 1:
        return logits.detach()
    return None


def _first_matrix(outputs: Sequence[Any]) -> Tensor | None:
    """Return the first tensor with at least two dimensions. A scalar loss may come before the logits."""
    for output in outputs:
        if isinstance(output, Tensor) and output.ndim > 1:
            return output
    return None


def is_encoder_decoder(model: nn.Module) -> bool:
    """Return whether the config of any module says that it is an encoder-decoder."""
    return any(setting(own_config(module), "is_encoder_decoder") for module in model.modules())


def end_token_ids(model: nn.Module) -> list[int]:
    """Return every `eos_token_id` of the tokenizer and the configs. Generation stops at any of them."""
    sources = [getattr(model, "tokenizer", None)]
    for module in model.modules():
        sources.append(own_config(module))
        sources.append(vars(module).get("generation_config"))

    candidates: list[Any] = []
    for source in sources:
        ids = setting(source, "eos_token_id")
        if isinstance(ids, list):
            candidates.extend(ids)
        else:
            candidates.append(ids)
    return sorted({token for token in candidates if isinstance(token, int)})


def untied_heads(model: nn.Module) -> list[str]:
    """Return the names of the output layers that should share the embedding's weight and do not."""
    names = {module: name for name, module in model.named_modules()}
    untied = set()
    for module in model.modules():
        head = _untied_head(module)
        if head is not None and head in names:
            untied.add(names[head])
    return sorted(untied)


def _untied_head(model: Any) -> nn.Module | None:
    """Return the output layer of a model whose config ties its weights, if they are separate and either is trained."""
    can_be_tied = getattr(type(model), "_tied_weights_keys", None)
    if not can_be_tied or not setting(own_config(model), "tie_word_embeddings"):
        return None
    head = model.get_output_embeddings()
    if head is None:
        return None

    head_weight = getattr(head, "weight", None)
    embedding_weight = getattr(model.get_input_embeddings(), "weight", None)
    if head_weight is None or embedding_weight is None:
        return None
    is_separate = head_weight is not embedding_weight and head_weight.shape == embedding_weight.shape
    is_trained = getattr(head_weight, "requires_grad", False) or getattr(embedding_weight, "requires_grad", False)
    if is_separate and is_trained:
        return head
    return None


def token_classes(outputs: Any) -> int | None:
    """Return the width of the logits if the outputs hold logits for each token, and otherwise None."""
    logits = logits_of(outputs)
    if logits is None or logits.ndim != 3:
        return None
    return logits.shape[-1]


def guessing_loss(outputs: Any) -> float:
    """Return the loss of a uniform guess at each token, or inf if the outputs hold no logits for tokens."""
    classes = token_classes(outputs)
    return math.log(classes) if classes else math.inf
