"""Checks that llm-foundry accepts a training YAML's keys, the names in it and its references."""

import difflib
from collections.abc import Collection, Iterator

from composer_lossguard.cli.check.findings import ConfigFinding
from composer_lossguard.cli.check.training_yaml import Section, Unresolved
from composer_lossguard.errors import InputError
from composer_lossguard.libraries import foundry_config
from composer_lossguard.options.sections import CALLBACK_OPTIONS

# In the first kind of section, `name` picks the class. In the second, each key is a registered name.
_NAMED_SECTIONS = ("model", "optimizer", "scheduler", "train_loader")
_KEYED_SECTIONS = ("algorithms", "callbacks", "loggers")
_PASS_IT = "Write its value into the YAML, or pass it as KEY=VALUE."


def check_keys(config: Section) -> Iterator[ConfigFinding]:
    """Check that no top-level key is unknown, missing or of the wrong type, and that each `${...}` has a value."""
    # The code in code_paths may register a resolver, or a transform that adds a key or takes one out.
    severity = "warning" if "code_paths" in config.names else "error"

    known = foundry_config.top_level_keys()
    for key in config.names:
        if key not in known:
            advice = _advice_on(key, known) or "Remove it, or move it under `variables`."
            yield ConfigFinding("unknown_key", key, "llm-foundry refuses a key that it does not know", advice, severity)
    for key in sorted(foundry_config.required_keys().difference(config.names)):
        yield ConfigFinding("missing_key", key, "llm-foundry refuses a YAML without it", _PASS_IT, severity)
    for key, refusal in foundry_config.type_refusals(config):
        yield ConfigFinding("wrong_type", key, f"llm-foundry will refuse it: {refusal}")

    for key, problem in config.unresolved.items():
        if problem.kind is Unresolved.MISSING_KEY:
            yield ConfigFinding("reference", key, problem.text, "Add that key, or pass it as KEY=VALUE.")
        elif problem.kind is Unresolved.UNKNOWN_RESOLVER:
            yield ConfigFinding("reference", key, problem.text, _PASS_IT, severity)


def check_names(config: Section) -> Iterator[ConfigFinding]:
    """Check that llm-foundry has each model, optimizer, callback and so on that the YAML names."""
    if config.get("code_paths"):
        raise InputError("the code in code_paths may register more, and is not run")
    for section in _NAMED_SECTIONS:
        name = config.section(section).get("name")
        if name is not None:
            yield from _check_name(section, str(name), f"{section}.name")
    for section in _KEYED_SECTIONS:
        for name in config.section(section).names:
            yield from _check_name(section, name, f"{section}.{name}")


def _check_name(section: str, name: str, key: str) -> Iterator[ConfigFinding]:
    known = foundry_config.registered_names(section)
    if name not in known:
        problem = f"llm-foundry has no {name!r} for `{section}`"
        kind = "option" if section == "callbacks" else "unknown_name"
        yield ConfigFinding(kind, key, problem, _advice_on(name, known))


def _advice_on(name: str, known: Collection[str]) -> str:
    """Say where a callback of this plugin belongs, or which known name is nearest. Return "" if none is near."""
    if name in CALLBACK_OPTIONS:
        return "Move it under `callbacks`."
    similar = difflib.get_close_matches(name, sorted(known), n=1)
    if similar:
        return f"The nearest is {similar[0]!r}."
    return ""
