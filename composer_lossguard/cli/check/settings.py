"""What a training YAML says of its loaders, its tokenizer and the limits of its model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from composer_lossguard.cli.check.training_yaml import Section, UnresolvedValue
from composer_lossguard.errors import InputError
from composer_lossguard.libraries import foundry_data
from composer_lossguard.utils.text import one_line

READABLE_LOADERS = ("text", "finetuning")

_MPT_DEFAULTS = {"vocab_size": 50368, "max_seq_len": 2048}
_LENGTH_KEYS = ("max_seq_len", "n_positions", "max_position_embeddings")


@dataclass(frozen=True)
class LoaderSettings:
    """What it takes to read one loader's samples."""

    key: str
    """The loader's place in the YAML, such as `train_loader` or `eval_loaders.0`."""
    is_finetuning: bool
    dataset: dict[str, Any]
    tokenizer: Any
    """None if it cannot be loaded. Data that is already tokenized can be read without it."""
    tokenizer_problem: str | None
    vocabulary: int

    @property
    def max_seq_len(self) -> int:
        return self.dataset["max_seq_len"]

    @property
    def pad_token(self) -> int | None:
        return getattr(self.tokenizer, "pad_token_id", None)

    @property
    def end_token(self) -> int | None:
        """The id that ends a text: the dataset's `eos_token_id`, or else the tokenizer's."""
        stated = self.dataset.get("eos_token_id")
        if isinstance(stated, int):
            return stated
        return getattr(self.tokenizer, "eos_token_id", None)

    def require_tokenizer(self) -> Any:
        """Return the tokenizer. Raise InputError, with the reason, if it could not be loaded."""
        if self.tokenizer is None:
            raise InputError(self.tokenizer_problem)
        return self.tokenizer


class Training:
    """The run that a YAML describes."""

    def __init__(self, config: Section) -> None:
        self.config = config
        self.model = config.section("model")
        self.tokenizer = None
        self.tokenizer_problem = None
        name = None
        try:
            name = config.value("tokenizer.name")
            self.tokenizer = foundry_data.build_tokenizer(name, config.section("tokenizer.kwargs"))
        except Exception as error:  # The hub and each kind of tokenizer have errors of their own.
            self.tokenizer_problem = f"the tokenizer {name!r} cannot be loaded: {one_line(error, 200)}"

    def loader_settings(self, loader: Any, key: str) -> LoaderSettings:
        """Return what it takes to read the loader at this key of the YAML. Raise InputError if it cannot be read."""
        name = None
        if isinstance(loader, Section):
            name = loader.get("name")
        if name not in READABLE_LOADERS:
            raise InputError(f"the YAML has {key}.name: {name}, and check reads `text` and `finetuning`")

        dataset = loader.section("dataset")
        if not isinstance(dataset.get("max_seq_len"), int):
            raise InputError(f"the YAML needs a whole number as {key}.dataset.max_seq_len")
        # Without data_files or data_dir, the datasets library would read other files and not complain.
        for unresolved_key, problem in self.config.unresolved.items():
            if unresolved_key.startswith(f"{key}.dataset.hf_kwargs.data_"):
                raise UnresolvedValue(unresolved_key, problem)

        return LoaderSettings(
            key=key,
            is_finetuning=name == "finetuning",
            dataset=dataset,
            tokenizer=self.tokenizer,
            tokenizer_problem=self.tokenizer_problem,
            vocabulary=self.vocabulary,
        )

    def model_setting(self, name: str) -> Any:
        """Return a value of the model's config: the YAML's, or else that of config.json or MPT's default."""
        if self.model.get("pretrained_model_name_or_path"):
            overrides = self.model.section("config_overrides")
            return overrides.get(name, self._pretrained_config.get(name))
        if self.model.get("name") == "mpt_causal_lm":
            return self.model.get(name, _MPT_DEFAULTS.get(name))
        return self.model.get(name)

    @cached_property
    def _pretrained_config(self) -> dict[str, Any]:
        """The language model's part of config.json. Only that file is read, so none of the model's code runs."""
        from transformers import PretrainedConfig

        try:
            config, _ = PretrainedConfig.get_config_dict(self.model["pretrained_model_name_or_path"])
        except (OSError, ValueError) as error:
            if self._stated_vocabulary:
                return {}
            raise InputError(f"the size of the model's vocabulary cannot be read: {one_line(error, 200)}") from None
        return config.get("text_config", config)

    @property
    def length_key(self) -> str | None:
        """The name of the model's setting that limits a row's length, or None if nothing is known to limit it."""
        if self.model_setting("rope_scaling"):
            return None
        arguments = foundry_data.config_arguments(self.model_setting("model_type"))
        for name in _LENGTH_KEYS:
            # A config.json may hold a setting that its model ignores, as T5's does.
            is_ignored = bool(arguments) and name not in arguments
            if isinstance(self.model_setting(name), int) and not is_ignored:
                return name
        return None

    @property
    def tokenizer_size(self) -> int:
        """The number of the tokenizer's tokens, or 0 if it could not be loaded."""
        if self.tokenizer is None:
            return 0
        return len(self.tokenizer)

    @property
    def _stated_vocabulary(self) -> int | None:
        """The vocabulary's size that the user gave to the guard, if any."""
        return _parse_size(self.config.value("callbacks.loss_guard.tokens.vocab_size"))

    @property
    def vocabulary(self) -> int:
        """The number of rows that the embedding will have in training. Composer grows it to fit the tokenizer."""
        if self._stated_vocabulary:
            return self._stated_vocabulary
        model_size = _parse_size(self.model_setting("vocab_size"))
        if model_size is None:
            raise InputError("the YAML does not say how large the vocabulary is. Add model.vocab_size=N to the command")
        return max(model_size, self.tokenizer_size)


def _parse_size(value: Any) -> int | None:
    """Return a YAML value as an integer if it consists of digits, quoted or not. Otherwise return None."""
    text = str(value)
    if not text.isdigit():
        return None
    return int(text)
