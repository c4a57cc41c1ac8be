"""What a training YAML says of its loaders, its tokenizer and the limits of its model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from composer_lossguard.cli.check.training_yaml import Section, UnresolvedValue
from composer_lossguard.errors import InputError
from composer_lossguard.libraries import foundry_data
from composer_lossguard.utils.text import one_line

_MPT_DEFAULTS = {"vocab_size": 50368, "max_seq_len": 2048}
_LENGTH_KEYS = ("max_seq_len", "n_positions", "max_position_embeddings")


@dataclass(frozen=True)
class Settings:
    """What it takes to read one loader's samples."""

    is_finetuning: bool
    dataset: dict[str, Any]
    tokenizer: Any
    """None if it cannot be had, which tokenized data can do without."""
    tokenizer_problem: str | None
    vocabulary: int

    @property
    def end_token(self) -> int | None:
        stated = self.dataset.get("eos_token_id")
        return stated if isinstance(stated, int) else getattr(self.tokenizer, "eos_token_id", None)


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
        except Exception as error:  # the hub and each kind of tokenizer have errors of their own
            self.tokenizer_problem = f"the tokenizer {name!r} cannot be loaded: {one_line(error, 200)}"

    def settings(self, loader: Any, key: str) -> Settings:
        """Return what it takes to read the loader, which is at this key of the YAML."""
        name = loader.get("name") if isinstance(loader, Section) else None
        if name not in ("text", "finetuning"):
            raise InputError(f"the YAML has {key}.name: {name}, and check reads `text` and `finetuning`")
        dataset = loader.section("dataset")
        if not isinstance(dataset.get("max_seq_len"), int):
            raise InputError(f"the YAML needs a whole number as {key}.dataset.max_seq_len")
        # Without data_files or data_dir, the datasets library would read other files and not complain.
        for needed, problem in self.config.unresolved.items():
            if needed.startswith(f"{key}.dataset.hf_kwargs.data_"):
                raise UnresolvedValue(needed, problem)
        return Settings(name == "finetuning", dataset, self.tokenizer, self.tokenizer_problem, self.vocabulary)

    def model_setting(self, name: str) -> Any:
        """Return a value of the model's config: the YAML's, or else that of config.json or MPT's default."""
        if self.model.get("pretrained_model_name_or_path"):
            return self.model.section("config_overrides").get(name, self._pretrained_config.get(name))
        is_mpt = self.model.get("name") == "mpt_causal_lm"
        return self.model.get(name, _MPT_DEFAULTS.get(name) if is_mpt else None)

    @cached_property
    def _pretrained_config(self) -> dict[str, Any]:
        """Only config.json is read, so none of the model's code runs."""
        from transformers import PretrainedConfig

        try:
            config = PretrainedConfig.get_config_dict(self.model["pretrained_model_name_or_path"])[0]
        except (OSError, ValueError) as error:
            if self._stated_vocabulary:
                return {}
            raise InputError(f"the size of the model's vocabulary cannot be read: {one_line(error, 200)}") from None
        return config.get("text_config", config)

    @property
    def length_key(self) -> str | None:
        """The setting that limits a row's length. A config.json may hold one that its model ignores, as T5's does."""
        if self.model_setting("rope_scaling"):
            return None
        arguments = foundry_data.config_arguments(self.model_setting("model_type"))
        for name in _LENGTH_KEYS:
            if isinstance(self.model_setting(name), int) and (not arguments or name in arguments):
                return name
        return None

    @property
    def _stated_vocabulary(self) -> int | None:
        stated = self.config.value("callbacks.loss_guard.tokens.vocab_size")
        return int(str(stated)) if str(stated).isdigit() else None

    @property
    def vocabulary(self) -> int:
        """The rows that the embedding will have in training. The host grows it to fit the tokenizer."""
        if self._stated_vocabulary:
            return self._stated_vocabulary
        if not str(size := self.model_setting("vocab_size")).isdigit():
            raise InputError("the YAML does not say how large the vocabulary is. Add model.vocab_size=N to the command")
        return max(int(str(size)), len(self.tokenizer) if self.tokenizer else 0)
