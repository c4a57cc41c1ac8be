"""What a model can index: the sizes of its embedding tables and of its output layer."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from composer_lossguard.errors import SetupError
from composer_lossguard.libraries import fsdp
from composer_lossguard.libraries.torch import clean_name, input_hooks
from composer_lossguard.libraries.transformers import shifts_labels
from composer_lossguard.options.refusals import unknown_token_problem
from composer_lossguard.options.sections import TokenOptions

_TOKEN_TABLE = re.compile(r"wte|shared|embed_in|embed_tokens|(word|tok|token)_emb\w*")
_POSITION_TABLE = re.compile(r"wpe|position_embeddings|embed_positions|pos_emb\w*")
_ONE_CLASS_EACH = (None, "single_label_classification")
_MULTIMODAL_SETTING = re.compile(r"(image|video|audio|vision)_(token_id|token_index|config)")
_LIBRARIES = {"torch", "composer", "transformers", "llmfoundry", "peft", "megablocks", "torchmetrics", "flash_attn"}


@dataclass(frozen=True)
class Vocabulary:
    """The limits are certain only for a known model. Those of any other serve for hints."""

    inputs: int
    """0 for a model with no embedding."""
    decoder_inputs: int
    outputs: int
    """Limit for labels that there is one of per token."""
    has_token_head: bool
    classes: int | None
    """Limit for the labels of a classifier."""
    token_types: int | None
    positions: int | None
    """Size of a learned position table."""
    longest: int | None
    """The longest sequence that the model takes without `position_ids`."""
    unpositioned_id: int | None
    """RoBERTa-style models give this padding token no position."""
    is_encoder_decoder: bool
    indexes_directly: bool
    """Whether the batch's tensors are known to reach the embedding unconverted."""
    stand_in: int
    shifts_labels: bool
    ignored_labels: frozenset[int] = frozenset()
    tokenizer: Any = field(default=None, compare=False)

    @property
    def indexes_labels_directly(self) -> bool:
        """Whether each label is known to go to a cross-entropy as it is."""
        return self.indexes_directly and (self.has_token_head or bool(self.classes))

    @property
    def tokenizer_size(self) -> int | None:
        return len(self.tokenizer) if hasattr(self.tokenizer, "__len__") else None


def _ask(module: Any, getter: str) -> Any:
    """Call one of Hugging Face's optional getters."""
    try:
        return getattr(module, getter)()
    except (AttributeError, NotImplementedError):
        return None


def _is_from_library(function: Any) -> bool:
    function = inspect.unwrap(getattr(function, "func", function))
    return str(getattr(function, "__module__", "")).partition(".")[0] in _LIBRARIES


def is_known(model: Any) -> bool:
    """Whether the batch's ids surely reach the tables as they are: a text model with no code of the user's."""
    modules = list(model.modules())
    code = [model.loss, *(module.forward for module in modules), *(hook for x in modules for hook in input_hooks(x))]
    settings = vars(getattr(model, "config", model))
    is_multimodal = any(_MULTIMODAL_SETTING.fullmatch(name) for name in settings)
    return hasattr(model, "tokenizer") and not is_multimodal and all(map(_is_from_library, code))


def read_vocabulary(model: nn.Module, options: TokenOptions) -> Vocabulary:
    known, flattened = is_known(model), fsdp.whole_shapes(model)

    def size(module: Any) -> int | None:
        """By the weight, since `num_embeddings` goes stale. An adapter such as LoRA's has the real layer as a child."""
        inner = module.modules() if isinstance(module, nn.Module) else ()
        layer = next((layer for layer in inner if isinstance(layer, nn.Embedding | nn.Linear)), None)
        if layer is None or (layer, "weight") in flattened:
            return None if layer is None else flattened[layer, "weight"][0]
        is_packed = is_lazy(layer.weight) or not layer.weight.is_floating_point()  # as a quantised layer's is
        return getattr(layer, "out_features", None) if is_packed else layer.weight.shape[0]

    tables = {clean_name(name): module for name, module in model.named_modules() if isinstance(module, nn.Embedding)}

    def named(pattern: re.Pattern[str]) -> list[nn.Embedding]:
        return [table for name, table in tables.items() if pattern.fullmatch(name.rpartition(".")[2])]

    pretrained: Any = next((module for module in model.modules() if hasattr(module, "get_input_embeddings")), None)
    if not known:  # which of its parts gets the batch is anybody's guess
        pretrained = None
    config = getattr(pretrained, "config", None)
    largest = max((size(table) or 0 for table in named(_TOKEN_TABLE) or tables.values()), default=0)
    inputs = options.vocab_size or (known and size(_ask(pretrained, "get_input_embeddings"))) or largest
    decoder_table = _ask(_ask(pretrained, "get_decoder"), "get_input_embeddings")
    head = _ask(pretrained, "get_output_embeddings")
    outputs = size(head)
    is_classifier = type(pretrained).__name__.endswith(("ForSequenceClassification", "ForTokenClassification"))
    classes = getattr(config, "num_labels", 0) if is_classifier else 0
    positions, longest, unpositioned_id = _read_positions(model, config, size)
    ignored = {
        vars(module)["ignore_index"] for module in model.modules() if isinstance(vars(module).get("ignore_index"), int)
    }
    tokenizer = getattr(model, "tokenizer", None)
    return Vocabulary(
        inputs=inputs,
        decoder_inputs=options.vocab_size or size(decoder_table) or inputs,
        outputs=options.vocab_size or outputs or 0,
        has_token_head=head is not None,
        classes=classes if classes > 1 and getattr(config, "problem_type", None) in _ONE_CLASS_EACH else None,
        token_types=next((size(table) for table in named(re.compile("token_type_embeddings")) if known), None),
        positions=positions,
        longest=longest,
        unpositioned_id=unpositioned_id,
        is_encoder_decoder=getattr(config, "is_encoder_decoder", False),
        indexes_directly=known,
        stand_in=_stand_in(options, tokenizer, inputs),
        shifts_labels=shifts_labels(model),
        ignored_labels=frozenset({options.ignore_index, *ignored}),
        tokenizer=tokenizer,
    )


def _read_positions(
    model: nn.Module, config: Any, size: Callable[[Any], int | None]
) -> tuple[int | None, int | None, int | None]:
    """`positions`, `longest` and `unpositioned_id`, each None where the model sets no such limit."""
    candidates = []
    for parent in model.modules():
        tables = {name: child for name, child in parent.named_children() if isinstance(child, nn.Embedding)}
        # Only a table beside the token embedding limits the text. An audio or vision tower has its own.
        if any(map(_TOKEN_TABLE.fullmatch, tables)):
            candidates += [table for name, table in tables.items() if _POSITION_TABLE.fullmatch(name)]
    table = max(candidates, key=lambda table: size(table) or 0, default=None)
    if getattr(config, "model_type", None) == "mpt":  # it refuses longer input with any kind of position
        return None, getattr(config, "max_seq_len", None), None
    is_unused = getattr(config, "position_embedding_type", None) == "rotary"
    if table is None or config is None or is_unused or hasattr(table, "make_weight"):  # the last kind grows
        return None, None, None
    unpositioned_id = table.padding_idx if type(table) is nn.Embedding else None
    reserved = getattr(table, "offset", 0) if unpositioned_id is None else unpositioned_id + 1
    rows = size(table) or 0
    return rows, rows - reserved, unpositioned_id


def _stand_in(options: TokenOptions, tokenizer: Any, limit: int) -> int:
    if options.unk_token_id is not None:
        problem = unknown_token_problem(options.unk_token_id, limit)
        if problem is not None:
            raise SetupError(problem)
        return options.unk_token_id
    candidates = (getattr(tokenizer, name, None) for name in ("unk_token_id", "eos_token_id"))
    return next((token for token in candidates if isinstance(token, int) and 0 <= token < limit), 0)
