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

_ON = {"on", "yes", "true"}
_OFF = {"off", "no", "false"}
_NULL = {"", "none", "null", "~"}


def _word(value: Any) -> str:
    return str(value).strip().lower()


def is_on(value: Any) -> bool:
    return _word(value) in _ON


def is_off(value: Any) -> bool:
    return _word(value) in _OFF


def _as_float(value: Any) -> float:
    """The number that was meant, or NaN, which fails every range check."""
    text = _word(value).replace(".inf", "inf")
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return math.nan


def choice(*names: str, off: str | None = None, on: str | None = None) -> BeforeValidator:
    def parse(value: Any) -> str:
        word = off if is_off(value) else on if is_on(value) else _word(value)
        if word not in names:
            raise ValueError("one of " + ", ".join(names))
        return word

    return BeforeValidator(parse)


def number(accepts: str, valid: Callable[[float], bool], words: Mapping[str, Any] | None = None) -> BeforeValidator:
    """A number that passes `valid`, or a key of `words`. Keys `on`, `off` and `null` cover all their spellings."""

    def parse(value: Any) -> Any:
        word = "off" if is_off(value) else "on" if is_on(value) else "null" if _word(value) in _NULL else _word(value)
        if words and word in words:
            return words[word]
        parsed = _as_float(value)
        if math.isnan(parsed) or not valid(parsed):
            raise ValueError(accepts)
        return int(parsed) if parsed.is_integer() else parsed

    return BeforeValidator(parse)


def whole(minimum: int, also: str = "", words: Mapping[str, Any] | None = None) -> BeforeValidator:
    return number(f"a whole number from {minimum} up{also}", lambda x: x.is_integer() and x >= minimum, words)


def batches(minimum: int, or_null: bool = False) -> BeforeValidator:
    def parse(value: Any) -> int | None:
        if or_null and (is_off(value) or _word(value) in (*_NULL, "inf", ".inf")):
            return None
        count = _as_float(re.sub(r"\s*(ba|batch|batches|steps?)$", "", _word(value)))
        if not (count.is_integer() and count >= minimum):
            raise ValueError(f"a count of batches from {minimum} up, such as {max(minimum, 100)}ba")
        return int(count)

    return BeforeValidator(parse)


def text(accepts: str, pattern: str) -> BeforeValidator:
    def parse(value: Any) -> str | None:
        if is_off(value) or _word(value) in _NULL:
            return None
        if not isinstance(value, str | os.PathLike) or not re.fullmatch(pattern, str(value).strip()):
            raise ValueError(accepts)
        return str(value).strip()

    return BeforeValidator(parse)


def _parse_names(value: Any) -> list[str]:
    items = value.split(",") if isinstance(value, str) else value
    if not isinstance(items, Sequence) or not all(isinstance(item, str) for item in items):
        raise ValueError("a list of names")
    return [item.strip() for item in items if item.strip()]


names = BeforeValidator(_parse_names)


def _parse_flag(value: Any) -> bool:
    if is_on(value) or _word(value) == "1":
        return True
    if is_off(value) or _word(value) == "0":
        return False
    raise ValueError("true or false")


flag = BeforeValidator(_parse_flag)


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
