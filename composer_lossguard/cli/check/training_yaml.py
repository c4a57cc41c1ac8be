"""Reads a training YAML as `llmfoundry train` does, and goes on past the values that cannot be resolved."""

from collections.abc import Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import (
    InterpolationKeyError,
    InterpolationToMissingValueError,
    OmegaConfBaseException,
    UnsupportedInterpolationType,
)

from composer_lossguard.cli.check.yaml_limits import MAX_MEGABYTES, require_within_limits
from composer_lossguard.errors import InputError
from composer_lossguard.utils.files import read_whole
from composer_lossguard.utils.text import decode, one_line


class Unresolved(Enum):
    """The ways in which a value may fail to resolve."""

    MISSING_KEY = auto()
    UNKNOWN_RESOLVER = auto()
    OTHER = auto()
    """llm-foundry may never read it, as with a `???` under `variables`."""


class Problem(NamedTuple):
    """Why a value cannot be resolved."""

    text: str
    kind: Unresolved

    @classmethod
    def from_error(cls, error: OmegaConfBaseException, written: object) -> "Problem":
        """Describe the error that a value has raised. `written` is that value as the YAML has it."""
        text = str(error).partition("\n")[0]
        if isinstance(error, InterpolationKeyError | InterpolationToMissingValueError):
            return cls(text, Unresolved.MISSING_KEY)
        if isinstance(error, UnsupportedInterpolationType):
            return cls(f"`llmfoundry train` cannot read {one_line(written, 200)}: {text}", Unresolved.UNKNOWN_RESOLVER)
        return cls(text, Unresolved.OTHER)


class UnresolvedValue(InputError):
    """A value is needed that cannot be resolved."""

    def __init__(self, key: str, problem: Problem) -> None:
        super().__init__(f"{key} cannot be resolved here: {problem.text}")


class Section(dict[str, Any]):
    """A mapping of the YAML. A value that cannot be resolved here is left out, and is an error only if it is read."""

    def __init__(self, node: DictConfig, prefix: str, unresolved: dict[str, Problem]) -> None:
        """Resolve each value of `node`. `prefix` is its dotted key with a closing dot, and is empty at the root."""
        self._prefix = prefix
        self.names = [str(name) for name in node]
        """All of the mapping's keys, including those whose values cannot be resolved."""
        self.unresolved = unresolved
        """The problem with each such value in the whole YAML, by its dotted key. All sections share it."""
        for name, written in node.items_ex(resolve=False):
            key = prefix + str(name)
            try:
                self[str(name)] = self._resolve(node[name], key)
            except OmegaConfBaseException as error:
                unresolved[key] = Problem.from_error(error, written)

    def _resolve(self, node: Any, key: str) -> Any:
        """Convert OmegaConf's containers to sections and lists, and return any other value as it is."""
        if isinstance(node, DictConfig):
            return Section(node, f"{key}.", self.unresolved)
        if isinstance(node, ListConfig):
            return [self._resolve(item, f"{key}.{index}") for index, item in enumerate(node)]
        return node

    def _raise_if_unresolved(self, name: str) -> None:
        key = self._prefix + name
        if key in self.unresolved:
            raise UnresolvedValue(key, self.unresolved[key])

    def get(self, name: str, default: Any = None) -> Any:
        self._raise_if_unresolved(name)
        return super().get(name, default)

    def __missing__(self, name: str) -> Any:
        self._raise_if_unresolved(name)
        raise KeyError(name)

    def value(self, key: str) -> Any:
        """Return the value at a dotted key, or None if there is none."""
        value: Any = self
        for name in key.split("."):
            if not isinstance(value, Section):
                return None
            value = value.get(name)
        return value

    def section(self, key: str) -> "Section":
        """Return the mapping at a dotted key, or an empty one if there is none."""
        value = self.value(key)
        if isinstance(value, Section):
            return value
        return Section(DictConfig({}), f"{key}.", {})


def read_training_yaml(path: Path, overrides: Sequence[str]) -> Section:
    """Read what `llmfoundry train` gets, with these KEY=VALUE overrides. Raise InputError if it names no loader."""
    OmegaConf.clear_resolver("oc.env")  # So does `llmfoundry train`.
    text = decode(read_whole(path, MAX_MEGABYTES))
    try:
        require_within_limits(text)
        from_file = OmegaConf.create(_training_part(text))
        config = OmegaConf.merge(from_file, OmegaConf.from_dotlist(list(overrides)))
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as a training YAML: {one_line(error)}") from None

    if isinstance(config, DictConfig):
        root = Section(config, prefix="", unresolved={})
        if root.section("train_loader").names:
            return root
    raise InputError(f"{path} has no train_loader. Name the YAML that `llmfoundry train` gets")


def _training_part(text: str) -> str:
    """Return the YAML under `parameters` if this is an MCLI file, and otherwise the whole text."""
    content = yaml.safe_load(text)
    is_mcli_file = isinstance(content, dict) and "parameters" in content and "train_loader" not in content
    if is_mcli_file:
        return yaml.safe_dump(content["parameters"], sort_keys=False)
    return text
