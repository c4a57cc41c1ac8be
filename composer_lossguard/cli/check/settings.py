"""What a training YAML says about its data and its vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from composer_lossguard.errors import InputError
from composer_lossguard.hosts import foundry_data
from composer_lossguard.utils.text import decode

_MPT_VOCABULARY = 50368


@dataclass(frozen=True)
class Settings:
    is_finetuning: bool
    dataset: dict[str, Any]
    tokenizer: Any
    """None if it cannot be had, which tokenized data can do without."""
    tokenizer_problem: str | None
    vocabulary: int


def read_settings(path: Path, overrides: Sequence[str]) -> Settings:
    try:
        config = OmegaConf.merge(OmegaConf.create(decode(path.read_bytes())), OmegaConf.from_dotlist(list(overrides)))

        def section(key: str) -> Any:
            """Only what is needed is resolved: the rest may name variables that are set on the cluster alone."""
            value = OmegaConf.select(config, key)
            return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value

        if not isinstance(config, DictConfig) or not isinstance(dataset := section("train_loader.dataset"), dict):
            raise InputError(f"{path} has no train_loader.dataset. Name the YAML that `llmfoundry train` gets")
        loader, model, tokenizer_settings = (
            section("train_loader.name"),
            section("model") or {},
            section("tokenizer") or {},
        )
        stated = (
            section("callbacks.loss_guard.tokens.vocab_size")
            if isinstance(section("callbacks.loss_guard.tokens"), dict)
            else None
        )
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError) as error:
        raise InputError(f"{path} cannot be read as a training YAML: {' '.join(str(error).split())}") from None
    if loader not in ("text", "finetuning"):
        raise InputError(f"{path} has train_loader.name: {loader}, and check reads `text` and `finetuning`")
    if not isinstance(dataset.get("max_seq_len"), int):
        raise InputError(f"{path} needs a whole number as train_loader.dataset.max_seq_len")
    tokenizer, problem = None, None
    try:
        tokenizer = foundry_data.build_tokenizer(tokenizer_settings["name"], tokenizer_settings.get("kwargs") or {})
    except Exception as error:  # the hub and each kind of tokenizer have errors of their own
        problem = (
            f"the tokenizer {tokenizer_settings.get('name')!r} cannot be loaded: {' '.join(str(error).split())[:200]}"
        )
    return Settings(loader == "finetuning", dataset, tokenizer, problem, int(stated or _vocabulary(model, tokenizer)))


def _vocabulary(model: dict[str, Any], tokenizer: Any) -> int:
    if "pretrained_model_name_or_path" not in model:
        if "vocab_size" not in model and model.get("name") != "mpt_causal_lm":
            raise InputError("the YAML does not say how large the vocabulary is. Add model.vocab_size=N to the command")
        return model.get("vocab_size", _MPT_VOCABULARY)
    from transformers import PretrainedConfig

    try:  # only config.json is read, so no code of the model's runs
        config = PretrainedConfig.get_config_dict(model["pretrained_model_name_or_path"])[0]
        size = {**config.get("text_config", config), **(model.get("config_overrides") or {})}["vocab_size"]
    except (OSError, KeyError, ValueError) as error:
        raise InputError(
            f"the size of the model's vocabulary cannot be read: {' '.join(str(error).split())[:200]}"
        ) from None
    return max(size, len(tokenizer) if tokenizer else 0)  # llm-foundry grows the embedding to fit
