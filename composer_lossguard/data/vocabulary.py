"""Finds which ids a model can index, from the sizes of its embedding tables and of its output layer."""

import inspect
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn
from torch.nn.parameter import is_lazy

from composer_lossguard.errors import SetupError
from composer_lossguard.libraries.torch import clean_name, input_hooks
from composer_lossguard.libraries.transformers import shifts_labels
from composer_lossguard.libraries.weight_shapes import whole_shapes
from composer_lossguard.options.refusals import unknown_token_problem
from composer_lossguard.options.sections import TokenOptions

_TOKEN_TABLE = re.compile(r"wte|shared|embed_in|embed_tokens|(word|tok|token)_emb\w*")
_POSITION_TABLE = re.compile(r"wpe|position_embeddings|embed_positions|pos_emb\w*")
_TOKEN_TYPE_TABLE = re.compile(r"token_type_embeddings")
_SINGLE_LABEL_PROBLEMS = (None, "single_label_classification")
_MULTIMODAL_SETTING = re.compile(r"(image|video|audio|vision)_(token_id|token_index|config)")
_MODEL_LIBRARIES = {"torch", "composer", "transformers", "llmfoundry", "peft", "torchmetrics"}
_KERNEL_LIBRARIES = {"megablocks", "flash_attn", "transformer_engine"}


@dataclass(frozen=True)
class Vocabulary:
    """The limits on a model's ids. They are certain only if `is_known` holds, and otherwise serve for hints."""

    inputs: int
    """Limit for token ids, or 0 for a model with no embedding."""
    decoder_inputs: int
    outputs: int
    """Limit for the labels of a model that predicts tokens."""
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
    """The token that replaces an id that is out of range."""
    shifts_labels: bool
    ignored_labels: frozenset[int] = frozenset()
    tokenizer: Any = field(default=None, compare=False)
    shows_text: bool = False
    """Whether the user allows training text to be quoted."""

    @property
    def indexes_labels_directly(self) -> bool:
        """Whether each label is known to go to a cross-entropy as it is."""
        return self.indexes_directly and (self.has_token_head or bool(self.classes))

    @property
    def tokenizer_size(self) -> int | None:
        """The number of tokens that the tokenizer has, if it tells."""
        if hasattr(self.tokenizer, "__len__"):
            return len(self.tokenizer)
        return None


class _PositionLimits(NamedTuple):
    """The fields of `Vocabulary` that concern positions. Each is None where the model sets no such limit."""

    positions: int | None = None
    longest: int | None = None
    unpositioned_id: int | None = None


class _Tables:
    """Finds a model's embedding tables, and measures them and its output layer, even under FSDP."""

    def __init__(self, model: nn.Module) -> None:
        self._unsharded_shapes = whole_shapes(model)
        self._embeddings: dict[str, nn.Embedding] = {}
        for name, module in model.named_modules():
            if isinstance(module, nn.Embedding):
                self._embeddings[clean_name(name)] = module

    def named(self, pattern: re.Pattern[str]) -> list[nn.Embedding]:
        """Return the embedding tables whose attribute name matches the pattern."""
        matches = []
        for path, table in self._embeddings.items():
            _, _, attribute = path.rpartition(".")
            if pattern.fullmatch(attribute):
                matches.append(table)
        return matches

    def rows(self, module: Any) -> int | None:
        """Return the number of rows in a layer's weight, or None if there is no such layer.

        It reads the weight itself, because `num_embeddings` goes stale when a table is resized.
        """
        layer = _base_layer(module)
        if layer is None:
            return None
        if (layer, "weight") in self._unsharded_shapes:
            return self._unsharded_shapes[layer, "weight"][0]
        # A lazy weight has no shape yet, and a quantised one is packed into another shape.
        if is_lazy(layer.weight) or not layer.weight.is_floating_point():
            return getattr(layer, "out_features", None)
        return layer.weight.shape[0]

    def guess_token_count(self) -> int:
        """Return the size of the largest table that is named like a token embedding, or else of any table."""
        tables = self.named(_TOKEN_TABLE)
        if not tables:
            tables = list(self._embeddings.values())
        sizes = [self.rows(table) or 0 for table in tables]
        return max(sizes, default=0)


def _base_layer(module: Any) -> nn.Embedding | nn.Linear | None:
    """Return the embedding or linear layer that this module is, or that it wraps as LoRA's adapters do."""
    if not isinstance(module, nn.Module):
        return None
    for layer in module.modules():
        if isinstance(layer, nn.Embedding | nn.Linear):
            return layer
    return None


def _call_getter(module: Any, getter: str) -> Any:
    """Call one of Hugging Face's optional getters, or return None if the module does not have it."""
    try:
        return getattr(module, getter)()
    except (AttributeError, NotImplementedError):
        return None


def _is_from_library(function: Any) -> bool:
    """Return whether a function, under any `partial` and decorators, comes from a library and not from the user."""
    function = inspect.unwrap(getattr(function, "func", function))
    module_name = str(getattr(function, "__module__", ""))
    package, _, _ = module_name.partition(".")
    return package in _MODEL_LIBRARIES or package in _KERNEL_LIBRARIES


def is_known(model: Any) -> bool:
    """Return whether this is a text model with no code of the user's, so that ids reach its tables unchanged."""
    functions = [model.loss]
    for module in model.modules():
        functions.append(module.forward)
        functions.extend(input_hooks(module))
    settings = vars(getattr(model, "config", model))
    is_multimodal = any(_MULTIMODAL_SETTING.fullmatch(name) for name in settings)
    return hasattr(model, "tokenizer") and not is_multimodal and all(map(_is_from_library, functions))


def read_vocabulary(model: nn.Module, options: TokenOptions, shows_text: bool = False) -> Vocabulary:
    """Read the limits from a model. The option `vocab_size` overrides those for tokens."""
    known = is_known(model)
    tables = _Tables(model)
    # In a model with the user's own code, there is no telling which part gets the batch.
    pretrained = _find_pretrained(model) if known else None
    config = getattr(pretrained, "config", None)
    tokenizer = getattr(model, "tokenizer", None)

    embedding = _call_getter(pretrained, "get_input_embeddings")
    decoder = _call_getter(pretrained, "get_decoder")
    decoder_embedding = _call_getter(decoder, "get_input_embeddings")
    head = _call_getter(pretrained, "get_output_embeddings")
    if options.vocab_size:
        inputs = options.vocab_size
        decoder_inputs = options.vocab_size
        outputs = options.vocab_size
    else:
        inputs = tables.rows(embedding) or tables.guess_token_count()
        decoder_inputs = tables.rows(decoder_embedding) or inputs
        outputs = tables.rows(head) or 0

    token_types = None
    token_type_tables = tables.named(_TOKEN_TYPE_TABLE)
    if known and token_type_tables:
        token_types = tables.rows(token_type_tables[0])

    position_limits = _read_position_limits(model, config, tables)
    return Vocabulary(
        inputs=inputs,
        decoder_inputs=decoder_inputs,
        outputs=outputs,
        has_token_head=head is not None,
        classes=_count_classes(pretrained, config),
        token_types=token_types,
        positions=position_limits.positions,
        longest=position_limits.longest,
        unpositioned_id=position_limits.unpositioned_id,
        is_encoder_decoder=getattr(config, "is_encoder_decoder", False),
        indexes_directly=known,
        stand_in=_choose_stand_in(options, tokenizer, inputs),
        shifts_labels=shifts_labels(model),
        ignored_labels=_ignored_labels(model, options),
        tokenizer=tokenizer,
        shows_text=shows_text,
    )


def _find_pretrained(model: nn.Module) -> nn.Module | None:
    """Return the outermost module that has the getters of Hugging Face's `PreTrainedModel`."""
    for module in model.modules():
        if hasattr(module, "get_input_embeddings"):
            return module
    return None


def _count_classes(pretrained: nn.Module | None, config: Any) -> int | None:
    """Return the number of classes of a classifier whose labels are class indices, or None for any other model."""
    is_classifier = type(pretrained).__name__.endswith(("ForSequenceClassification", "ForTokenClassification"))
    if not is_classifier or getattr(config, "problem_type", None) not in _SINGLE_LABEL_PROBLEMS:
        return None
    classes = getattr(config, "num_labels", 0)
    if classes <= 1:  # One label means regression.
        return None
    return classes


def _ignored_labels(model: nn.Module, options: TokenOptions) -> frozenset[int]:
    """Return the option `ignore_index`, and that of each of the model's modules."""
    labels = {options.ignore_index}
    for module in model.modules():
        label = vars(module).get("ignore_index")
        if isinstance(label, int):
            labels.add(label)
    return frozenset(labels)


def _read_position_limits(model: nn.Module, config: Any, tables: _Tables) -> _PositionLimits:
    """Return the limits that the model's learned position table, or its config, sets on a sequence."""
    if config is None:
        return _PositionLimits()
    if getattr(config, "model_type", None) == "mpt":  # MPT refuses longer input, however it encodes positions.
        return _PositionLimits(longest=getattr(config, "max_seq_len", None))

    candidates = _text_position_tables(model)
    is_rotary = getattr(config, "position_embedding_type", None) == "rotary"
    if not candidates or is_rotary:
        return _PositionLimits()
    table = max(candidates, key=lambda candidate: tables.rows(candidate) or 0)
    if hasattr(table, "make_weight"):  # This kind grows to fit its input.
        return _PositionLimits()

    rows = tables.rows(table) or 0
    if type(table) is nn.Embedding and table.padding_idx is not None:
        # As in RoBERTa, positions begin after the padding token's id.
        first_position = table.padding_idx + 1
        return _PositionLimits(rows, rows - first_position, unpositioned_id=table.padding_idx)
    first_position = getattr(table, "offset", 0)
    return _PositionLimits(rows, rows - first_position)


def _text_position_tables(model: nn.Module) -> list[nn.Embedding]:
    """Return the position tables that sit beside a token embedding. An audio or vision tower has its own."""
    found = []
    for parent in model.modules():
        siblings = {name: child for name, child in parent.named_children() if isinstance(child, nn.Embedding)}
        if any(_TOKEN_TABLE.fullmatch(name) for name in siblings):
            found += [table for name, table in siblings.items() if _POSITION_TABLE.fullmatch(name)]
    return found


def _choose_stand_in(options: TokenOptions, tokenizer: Any, limit: int) -> int:
    """Return the token that replaces a bad id: the user's choice, the unknown token, the end token, or 0."""
    if options.unk_token_id is not None:
        problem = unknown_token_problem(options.unk_token_id, limit)
        if problem is not None:
            raise SetupError(problem)
        return options.unk_token_id
    for name in ("unk_token_id", "eos_token_id"):
        token = getattr(tokenizer, name, None)
        if isinstance(token, int) and 0 <= token < limit:
            return token
    return 0


def quote_tokens(tokens: list[int], vocabulary: Vocabulary) -> str | None:
    """Return the text of the tokens that the tokenizer knows, or None if there is no tokenizer or it fails.

    This is the only place that decodes training data, and it returns None unless `show_text` is set.
    """
    if not vocabulary.shows_text:
        return None
    size = vocabulary.tokenizer_size
    if size is None:
        return None
    try:
        return vocabulary.tokenizer.decode([token for token in tokens if 0 <= token < size])
    except Exception:
        # A tokenizer that fails here must not take one rank out of the step.
        return None
