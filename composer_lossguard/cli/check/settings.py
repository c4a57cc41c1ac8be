"""Reads a training YAML: its loaders, its tokenizer and the limits of its model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from composer_lossguard.errors import InputError
from composer_lossguard.hosts import foundry_data
from composer_lossguard.utils.text import decode, one_line

_MPT_VOCABULARY, _MPT_LENGTH = 50368, 2048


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


class TrainingYaml:
    """Only what is asked for is resolved: the rest may name variables that are set on the cluster alone."""

    def __init__(self, path: Path, overrides: Sequence[str]) -> None:
        self._path = path
        try:
            config = OmegaConf.create(decode(path.read_bytes()))
            self._config = OmegaConf.merge(config, OmegaConf.from_dotlist(list(overrides)))
        except (yaml.YAMLError, OmegaConfBaseException, AssertionError, TypeError) as error:
            raise InputError(f"{path} cannot be read as a training YAML: {one_line(error)}") from None
        if not isinstance(self._config, DictConfig) or not self.section("train_loader.dataset"):
            raise InputError(f"{path} has no train_loader.dataset. Name the YAML that `llmfoundry train` gets")
        self.model, wanted = self.section("model"), self.section("tokenizer")
        self.tokenizer, self.tokenizer_problem = None, None
        try:
            self.tokenizer = foundry_data.build_tokenizer(wanted["name"], wanted.get("kwargs") or {})
        except Exception as error:  # the hub and each kind of tokenizer have errors of their own
            self.tokenizer_problem = f"the tokenizer {wanted.get('name')!r} cannot be loaded: {one_line(error, 200)}"

    def value(self, key: str) -> Any:
        try:
            value = OmegaConf.select(self._config, key)
            return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        except OmegaConfBaseException as error:
            raise InputError(f"{self._path} cannot be read as a training YAML: {one_line(error)}") from None

    def section(self, key: str) -> dict[str, Any]:
        return value if isinstance(value := self.value(key), dict) else {}

    def keys(self, key: str) -> list[str]:
        """Of a section, which is not resolved."""
        section = OmegaConf.select(self._config, key, throw_on_resolution_failure=False)
        return [str(name) for name in section] if isinstance(section, DictConfig) else []

    def settings(self, loader: Any, key: str) -> Settings:
        name, dataset = (loader.get(x) if isinstance(loader, dict) else None for x in ("name", "dataset"))
        if name not in ("text", "finetuning"):
            raise InputError(f"{self._path} has {key}.name: {name}, and check reads `text` and `finetuning`")
        if not isinstance(dataset, dict) or not isinstance(dataset.get("max_seq_len"), int):
            raise InputError(f"{self._path} needs a whole number as {key}.dataset.max_seq_len")
        return Settings(name == "finetuning", dataset, self.tokenizer, self.tokenizer_problem, self.vocabulary)

    @cached_property
    def model_config(self) -> dict[str, Any]:
        """Of a pretrained model only config.json is read, so none of its code runs."""
        if "pretrained_model_name_or_path" not in self.model:
            is_mpt = self.model.get("name") == "mpt_causal_lm"
            return {"vocab_size": _MPT_VOCABULARY, "max_seq_len": _MPT_LENGTH, **self.model} if is_mpt else self.model
        from transformers import PretrainedConfig

        try:
            config = PretrainedConfig.get_config_dict(self.model["pretrained_model_name_or_path"])[0]
        except (OSError, ValueError) as error:
            if self._stated_vocabulary:
                return {}
            raise InputError(f"the size of the model's vocabulary cannot be read: {one_line(error, 200)}") from None
        return {**config.get("text_config", config), **(self.model.get("config_overrides") or {})}

    @property
    def _stated_vocabulary(self) -> int | None:
        is_given = "vocab_size" in self.keys("callbacks.loss_guard.tokens")
        stated = self.value("callbacks.loss_guard.tokens.vocab_size") if is_given else None
        return int(str(stated)) if str(stated).isdigit() else None

    @property
    def vocabulary(self) -> int:
        """The rows that the embedding will have in training. The host grows it to fit the tokenizer."""
        if self._stated_vocabulary:
            return self._stated_vocabulary
        if not str(size := self.model_config.get("vocab_size")).isdigit():
            raise InputError("the YAML does not say how large the vocabulary is. Add model.vocab_size=N to the command")
        return max(int(str(size)), len(self.tokenizer) if self.tokenizer else 0)
