"""What a model can index: the sizes of its embedding tables and of its output layer."""

import re
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from composer_lossguard.errors import SetupError
from composer_lossguard.host.torch import clean_name
from composer_lossguard.options.sections import TokenOptions

_TOKEN_TABLE = re.compile(r"wte|shared|embed_in|embed_tokens|(word|tok|token)_emb\w*")
_POSITION_TABLE = re.compile(r"wpe|position_embeddings|embed_positions|pos_emb\w*")
_ONE_CLASS_EACH = (None, "single_label_classification")
_PLACEHOLDER_SETTING = re.compile(r"(image|video|audio)_token_(id|index)")


@dataclass(frozen=True)
class Vocabulary:
    """Sizes come from the modules' attributes, which sharding leaves alone, and never from their weights."""

    inputs: int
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
    placeholders: frozenset[int] = frozenset()
    """Ids that a multimodal model takes out before its embedding."""
    ignored_labels: frozenset[int] = frozenset()
    tokenizer: Any = field(default=None, compare=False)

    @property
    def tokenizer_size(self) -> int | None:
        return len(self.tokenizer) if hasattr(self.tokenizer, "__len__") else None


def _ask(module: Any, getter: str) -> Any:
    """Call one of Hugging Face's optional getters."""
    try:
        return getattr(module, getter)()
    except (AttributeError, NotImplementedError):
        return None


def _attribute(module: Any, name: str) -> Any:
    """Read an attribute through adapters such as LoRA's, which keep the real layer as a child."""
    inner = module.modules() if isinstance(module, nn.Module) else ()
    return next((getattr(layer, name) for layer in inner if hasattr(layer, name)), None)


def read_vocabulary(model: nn.Module, options: TokenOptions) -> Vocabulary | None:
    """None for a model that has no token embedding."""
    tables = {clean_name(name): module for name, module in model.named_modules() if isinstance(module, nn.Embedding)}

    def named(pattern: re.Pattern[str]) -> list[nn.Embedding]:
        return [table for name, table in tables.items() if pattern.fullmatch(name.rpartition(".")[2])]

    pretrained: Any = next((module for module in model.modules() if hasattr(module, "get_input_embeddings")), None)
    config = getattr(pretrained, "config", None)
    # Where nothing says which table takes the tokens, the largest is a limit that never rejects a good id.
    guessed = max((table.num_embeddings for table in named(_TOKEN_TABLE) or tables.values()), default=None)
    inputs = options.vocab_size or _attribute(_ask(pretrained, "get_input_embeddings"), "num_embeddings") or guessed
    if inputs is None:
        return None
    decoder_table = _ask(_ask(pretrained, "get_decoder"), "get_input_embeddings")
    head = _ask(pretrained, "get_output_embeddings")
    outputs = _attribute(head, "out_features") or _attribute(head, "num_embeddings")
    is_classifier = type(pretrained).__name__.endswith(("ForSequenceClassification", "ForTokenClassification"))
    classes = getattr(config, "num_labels", 0) if is_classifier else 0
    if outputs is None:
        last_linear = [module.out_features for module in model.modules() if isinstance(module, nn.Linear)][-1:]
        outputs = max([inputs, *last_linear])

    positions, longest, unpositioned_id = _read_positions(model, config)
    settings = vars(config) if config is not None else {}
    ignored = {
        vars(module)["ignore_index"] for module in model.modules() if isinstance(vars(module).get("ignore_index"), int)
    }
    tokenizer = getattr(model, "tokenizer", None)
    return Vocabulary(
        inputs=inputs,
        decoder_inputs=options.vocab_size or _attribute(decoder_table, "num_embeddings") or inputs,
        outputs=options.vocab_size or outputs,
        has_token_head=head is not None,
        classes=classes if classes > 1 and getattr(config, "problem_type", None) in _ONE_CLASS_EACH else None,
        token_types=next((table.num_embeddings for table in named(re.compile("token_type_embeddings"))), None),
        positions=positions,
        longest=longest,
        unpositioned_id=unpositioned_id,
        is_encoder_decoder=getattr(config, "is_encoder_decoder", False),
        indexes_directly=pretrained is not None and hasattr(model, "tokenizer"),
        stand_in=_stand_in(options, tokenizer, inputs),
        placeholders=frozenset(
            value for name, value in settings.items() if _PLACEHOLDER_SETTING.fullmatch(name) and isinstance(value, int)
        ),
        ignored_labels=frozenset({options.ignore_index, *ignored}),
        tokenizer=tokenizer,
    )


def _read_positions(model: nn.Module, config: Any) -> tuple[int | None, int | None, int | None]:
    """`positions`, `longest` and `unpositioned_id`, each None where the model sets no such limit."""
    candidates = []
    for parent in model.modules():
        tables = {name: child for name, child in parent.named_children() if isinstance(child, nn.Embedding)}
        # Only a table beside the token embedding limits the text. An audio or vision tower has its own.
        if any(map(_TOKEN_TABLE.fullmatch, tables)):
            candidates += [table for name, table in tables.items() if _POSITION_TABLE.fullmatch(name)]
    table = max(candidates, key=lambda table: table.num_embeddings, default=None)
    if getattr(config, "model_type", None) == "mpt":  # it refuses longer input with any kind of position
        return None, getattr(config, "max_seq_len", None), None
    is_unused = getattr(config, "position_embedding_type", None) == "rotary"
    if table is None or config is None or is_unused or hasattr(table, "make_weight"):  # the last kind grows
        return None, None, None
    unpositioned_id = table.padding_idx if type(table) is nn.Embedding else None
    reserved = getattr(table, "offset", 0) if unpositioned_id is None else unpositioned_id + 1
    return table.num_embeddings, table.num_embeddings - reserved, unpositioned_id


def _stand_in(options: TokenOptions, tokenizer: Any, limit: int) -> int:
    if options.unk_token_id is not None:
        if options.unk_token_id >= limit:
            raise SetupError(f"tokens.unk_token_id is {options.unk_token_id}, but the embedding has only {limit} rows")
        return options.unk_token_id
    candidates = (getattr(tokenizer, name, None) for name in ("unk_token_id", "eos_token_id"))
    return next((token for token in candidates if isinstance(token, int) and 0 <= token < limit), 0)
