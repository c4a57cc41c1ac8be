"""Reads option values as people type them in YAML, and words the error when that fails."""

import difflib
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from composer_lossguard.errors import OptionError
from composer_lossguard.utils.text import printable

# YAML's spellings, which reach here as strings when they are quoted or given on the command line.
_SPELLINGS = {"yes": "on", "true": "on", "no": "off", "false": "off", ".inf": "inf"}
_SPELLINGS |= dict.fromkeys(["", "none", "~"], "null")


def word(value: Any) -> str:
    """In lower case, and with one spelling each for `on`, `off`, `null` and `inf`."""
    text = str(value).strip().lower()
    return _SPELLINGS.get(text, text)


def _reader(accepts: str, read: Callable[[Any], Any], words: Mapping[str, Any] | None = None) -> BeforeValidator:
    """A key of `words` stands for its value. `read` takes anything else, and gives None for what it does not accept."""

    def parse(value: Any) -> Any:
        if words and word(value) in words:
            return words[word(value)]
        with suppress(ValueError):
            if (result := read(value)) is not None:
                return result
        raise ValueError(accepts)

    return BeforeValidator(parse)


def choice(*names: str, **synonyms: str) -> BeforeValidator:
    return _reader("one of " + ", ".join(names), lambda _: None, {name: name for name in names} | synonyms)


def number(
    accepts: str, is_valid: Callable[[float], bool], words: Mapping[str, Any] | None = None, unit: str = ""
) -> BeforeValidator:
    def read(value: Any) -> float | None:
        digits = re.sub(rf"\s*({unit})$", "", word(value))
        parsed = float(digits[:-1]) / 100 if digits.endswith("%") else float(digits)
        return None if math.isnan(parsed) or not is_valid(parsed) else int(parsed) if parsed.is_integer() else parsed

    return _reader(accepts, read, words)


def whole(minimum: int, also: str = "", words: Mapping[str, Any] | None = None) -> BeforeValidator:
    return number(f"a whole number from {minimum} up{also}", lambda x: x.is_integer() and x >= minimum, words)


def batches(minimum: int, words: Mapping[str, Any] | None = None) -> BeforeValidator:
    accepts = f"a count of batches from {minimum} up, such as {max(minimum, 100)}ba"
    return number(accepts, lambda x: x.is_integer() and x >= minimum, words, unit="ba|batch|batches|steps?")


def text(accepts: str, pattern: str) -> BeforeValidator:
    def read(value: Any) -> str | None:
        is_valid = isinstance(value, str | os.PathLike) and re.fullmatch(pattern, str(value).strip())
        return str(value).strip() if is_valid else None

    return _reader(accepts, read, {"off": None, "null": None})


def _read_names(value: Any) -> list[str] | None:
    items = value.split(",") if isinstance(value, str) else value
    is_valid = isinstance(items, Sequence) and all(isinstance(item, str) for item in items)
    return [item.strip() for item in items if item.strip()] if is_valid else None


names = _reader("a list of names", _read_names)
flag = _reader("true or false", lambda _: None, {"on": True, "1": True, "off": False, "0": False})


class Section(BaseModel):
    """A group of options. An empty section, or an option left empty, keeps its defaults."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    @classmethod
    def shorthand(cls, value: Any) -> Any:
        """What a single word in place of the section stands for."""
        return value

    @classmethod
    def beneath(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Values that stand in for the defaults, as a preset's do."""
        return {}

    @model_validator(mode="before")
    @classmethod
    def _read(cls, value: Any) -> Any:
        given = cls.as_mapping(value)
        for key, preset in cls.beneath(given).items():
            if inner := subsection(cls.model_fields[key].annotation):
                with suppress(ValueError):  # the section itself reports it, under its own name
                    given[key] = {**preset, **inner.as_mapping(given.get(key))}
            else:
                given.setdefault(key, preset)
        return given

    @classmethod
    def as_mapping(cls, value: Any) -> dict[str, Any]:
        if isinstance(value, bool | str):
            value = cls.shorthand(value)
        if value is None:
            return {}
        if not isinstance(value, Mapping):
            raise ValueError("a section with the keys " + ", ".join(cls.model_fields))
        return {str(key): item for key, item in value.items() if item is not None or key not in cls.model_fields}


SectionT = TypeVar("SectionT", bound=Section)


def subsection(annotation: Any) -> type[Section] | None:
    """The section that a field holds, alone or in a list."""
    candidates = (annotation, *get_args(annotation))
    return next((c for c in candidates if type(c) is type(Section) and issubclass(c, Section)), None)


def option_paths(section: type[Section], prefix: str = "") -> list[str]:
    paths = []
    for name, field in section.model_fields.items():
        paths.append(prefix + name)
        if inner := subsection(field.annotation):
            paths += option_paths(inner, f"{prefix}{name}.")
    return paths


def _nearest(section: type[Section], location: tuple[Any, ...]) -> str:
    *parents, key = (part for part in location if isinstance(part, str))
    prefix = "".join(f"{parent}." for parent in parents)

    def likeness(path: str) -> float:
        ratio = max(difflib.SequenceMatcher(None, key.lower(), x).ratio() for x in (path, path.rpartition(".")[2]))
        is_sibling = path.startswith(prefix) and "." not in path[len(prefix) :]
        return ratio + 0.15 * is_sibling

    return max(option_paths(section), key=likeness)


def parse_options(section: type[SectionT], owner: str, given: Mapping[str, Any]) -> SectionT:
    """Validate the options of the callback called `owner`, or raise an OptionError that lists every problem."""
    try:
        return section.model_validate(given)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = ".".join(map(str, problem["loc"]))
            if problem["type"] == "extra_forbidden":
                problems.append(f"unknown option '{key}'; the nearest is '{_nearest(section, problem['loc'])}'")
            elif problem["type"] == "missing":
                problems.append(f"'{key}' is required")
            else:
                accepts = problem.get("ctx", {}).get("error") or f"no such value ({problem['msg']})"
                # A URL that was written in place of its variable's name is a secret.
                got = "something else" if key.startswith("alerts") else printable(repr(problem["input"]), 80)
                problems.append(f"'{key}' accepts {accepts}, but got {got}")
        raise OptionError(printable(f"{owner}: " + "; ".join(problems))) from None
