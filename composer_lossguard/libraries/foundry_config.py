"""Asks llm-foundry's config class and registries what they would refuse in a training YAML."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from llmfoundry import registry
from llmfoundry.utils.config_utils import TRAIN_CONFIG_KEYS, TrainConfig, update_config_with_batch_size_info
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

# llm-foundry moves a string or a list under these keys to another field before it checks the types.
_OF_SEVERAL_TYPES = ("icl_tasks", "eval_gauntlet", "eval_loader")
# The class lets a YAML leave these out, but llm-foundry works out other fields from them before it builds the class.
_BATCH_SIZE_KEYS = {"global_train_batch_size", "device_train_microbatch_size"}
_REGISTRIES = {
    "model": [registry.models],
    "optimizer": [registry.optimizers],
    "scheduler": [registry.schedulers],
    "train_loader": [registry.dataloaders],
    "algorithms": [registry.algorithms],
    "callbacks": [registry.callbacks, registry.callbacks_with_config],
    "loggers": [registry.loggers],
}


def top_level_keys() -> set[str]:
    """Return the keys that a training YAML may have at its top level."""
    return set(TRAIN_CONFIG_KEYS)


def required_keys() -> set[str]:
    """Return the top-level keys without which llm-foundry refuses a training YAML."""
    mandatory = OmegaConf.missing_keys(OmegaConf.structured(TrainConfig))
    worked_out = update_config_with_batch_size_info({}, 1, 1, 1)
    return mandatory.difference(worked_out) | _BATCH_SIZE_KEYS


def type_refusals(config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each known top-level key whose value has a type that llm-foundry refuses, with the reason."""
    typed_config = OmegaConf.structured(TrainConfig)
    for key, value in config.items():
        if key not in TRAIN_CONFIG_KEYS or key in _OF_SEVERAL_TYPES:
            continue
        try:
            typed_config[key] = _without_content(value)
        except OmegaConfBaseException as error:
            yield key, str(error).partition("\n")[0]


def _without_content(value: Any) -> Any:
    """Return an empty container in place of a mapping or a list, whose content the class does not judge."""
    if isinstance(value, dict):
        return {}
    if isinstance(value, list):
        return []
    return value


@cache  # Each look-up reads the entry points of every installed package.
def registered_names(section: str) -> set[str]:
    """Return the names that llm-foundry and its installed plugins know for a section, such as `optimizer`."""
    names: set[str] = set()
    for names_registry in _REGISTRIES[section]:
        names.update(names_registry.get_all())
    return names
