"""Reads a training YAML, which may name variables that are set on the cluster alone."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from composer_lossguard.errors import InputError
from composer_lossguard.utils.text import decode, one_line


class UnresolvedValue(InputError):
    """A value is needed that cannot be resolved on this machine."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key} cannot be resolved here: {problem}")


class Section(dict[str, Any]):
    """A mapping of the YAML. A value that cannot be resolved here is left out, and is an error only if it is read."""

    def __init__(self, node: DictConfig, path: str, unresolved: dict[str, str]) -> None:
        self._path = path
        self.names = [str(name) for name in node]
        self.unresolved = unresolved
        """The problem with each such value in the whole YAML, by its dotted key."""
        for name in node:
            try:
                self[str(name)] = self._resolve(node[name], f"{path}{name!s}")
            except OmegaConfBaseException as error:
                unresolved[f"{path}{name!s}"] = str(error).partition("\n")[0]

    def _resolve(self, node: Any, key: str) -> Any:
        if isinstance(node, DictConfig):
            return Section(node, f"{key}.", self.unresolved)
        if isinstance(node, ListConfig):
            return [self._resolve(item, f"{key}.{index}") for index, item in enumerate(node)]
        return node

    def get(self, name: str, default: Any = None) -> Any:
        key = self._path + name
        if key in self.unresolved:
            raise UnresolvedValue(key, self.unresolved[key])
        return super().get(name, default)

    def __missing__(self, name: str) -> Any:
        self.get(name)
        raise KeyError(name)

    def value(self, key: str) -> Any:
        """Return the value at a dotted key, or None if there is none."""
        value: Any = self
        for name in key.split("."):
            value = value.get(name) if isinstance(value, Section) else None
        return value

    def section(self, key: str) -> "Section":
        """Return the mapping at a dotted key, or an empty one if there is none."""
        value = self.value(key)
        return value if isinstance(value, Section) else Section(DictConfig({}), f"{key}.", {})


def read_training_yaml(path: Path, overrides: Sequence[str]) -> Section:
    """Read what `llmfoundry train` gets. In an MCLI file, that is the part under `parameters`."""
    text = decode(path.read_bytes())
    try:
        whole = yaml.safe_load(text)
        if isinstance(whole, dict) and "parameters" in whole and "train_loader" not in whole:
            text = yaml.safe_dump(whole["parameters"], sort_keys=False)
        config = OmegaConf.merge(OmegaConf.create(text), OmegaConf.from_dotlist(list(overrides)))
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError, TypeError, ValueError) as error:
        raise InputError(f"{path} cannot be read as a training YAML: {one_line(error)}") from None
    root = Section(config, "", {}) if isinstance(config, DictConfig) else None
    if root is None or not root.section("train_loader.dataset").names:
        raise InputError(f"{path} has no train_loader.dataset. Name the YAML that `llmfoundry train` gets")
    return root
