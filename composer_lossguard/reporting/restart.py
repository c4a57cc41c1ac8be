"""Works out the YAML settings that get a run going again after it has ended badly."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.facts import Facts
from composer_lossguard.reporting.incidents import Detail, Incident

_LR_FACTOR = 0.25
# After too many skips, allow this many times as many in a row as the run has had, and at least `_LEAST_SKIPS`.
_MORE_SKIPS = 10
_LEAST_SKIPS = 100

Settings = dict[str, Any]
"""Keys of a training YAML, nested as they are there."""


@dataclass
class Checkpointing:
    """How a run saves and loads, as far as a restart must heed it."""

    save_folder: str | None = None
    saves_weights_only: bool = False
    has_partial_load: bool = False
    """Whether the YAML loads only weights, or ignores keys, as that of a fine-tune does."""
    own_checkpoint: str | None = None
    """The checkpoint that the YAML's `load_path` names, if this start has loaded it."""


def where_to_start(end: Incident, checkpointing: Checkpointing, checkpoint: str | None) -> Settings:
    """Return the settings that restart a run from `checkpoint`, or from its beginning.

    In the old folder, autoresume would load the latest one in its place, and without autoresume Composer would refuse
    to write beside later ones. A new folder solves both, and keeps autoresume working.
    """
    settings: Settings = {}
    if checkpoint is not None:
        settings["load_path"] = checkpoint
    elif checkpointing.own_checkpoint is not None and is_damaged_load(end.details):
        settings["load_path"] = None
    if checkpoint not in (None, checkpointing.own_checkpoint):
        if checkpointing.saves_weights_only or checkpointing.has_partial_load:
            settings["load_weights_only"] = checkpointing.saves_weights_only
        if checkpointing.has_partial_load:
            settings["load_ignore_keys"] = None
    if checkpointing.save_folder is not None:
        settings["save_folder"] = checkpointing.save_folder.removesuffix("/.").rstrip("/") + "/restart"
    return settings


def to_get_past(end: Incident, causes_seen: Collection[Cause], facts: Facts, skipped_steps: int) -> Settings:
    """Return the settings that keep a restarted run from ending in the same way."""
    guard_options = _to_skip_more(end, facts, skipped_steps)
    was_unstable = any(cause.traits.is_unstable for cause in (end.cause, *causes_seen))
    if was_unstable and not facts.is_lr_cleared and not end.cause.traits.is_health:
        guard_options |= to_lower_lr(facts)

    settings: Settings = {}
    if end.cause is Cause.SCALE_COLLAPSE:
        settings["precision"] = "amp_bf16"
    if guard_options:
        settings["callbacks"] = {"loss_guard": guard_options}
    return settings


def is_damaged_load(details: Sequence[Detail]) -> bool:
    """Return whether an incident with these details is about the state that the run began from."""
    return any("is_before_first_step" in detail for detail in details)


def as_yaml(settings: Settings) -> list[str]:
    """Return the settings as lines of YAML."""
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, width=float("inf")).splitlines()


def as_phrase(settings: Settings) -> str:
    """Return the settings as YAML on one line, for use in a sentence."""
    in_braces = yaml.safe_dump(settings, sort_keys=False, default_flow_style=True).strip()
    return in_braces[1:-1]


def _to_skip_more(end: Incident, facts: Facts, skipped_steps: int) -> Settings:
    """Return the options with which the run skips the steps that halted it, since it will meet them again."""
    traits = end.cause.traits
    can_be_skipped = traits.severity > 0 and not traits.is_fatal
    if not can_be_skipped:
        return {}
    if traits.is_nonfinite and facts.option("action") == "raise":
        return {"action": "skip"}
    if end.cause is Cause.BAD_TOKEN and facts.option("tokens.action") == "raise":
        return {"tokens": {"action": "skip"}}
    if not facts.good_steps:
        return {}  # A run that has never taken a step would only skip for longer.
    return {"max_consecutive_skips": max(_LEAST_SKIPS, _MORE_SKIPS * skipped_steps), "max_skip_fraction": 1.0}


def to_lower_lr(facts: Facts) -> Settings:
    """Return the guard's options that put the learning rate well below today's, with any cut by a rollback."""
    lr_scale = _LR_FACTOR * facts.lr_cut * (facts.option("lr_scale") or 1)
    options: Settings = {"lr_scale": float(f"{lr_scale:.3g}")}
    if facts.lr_cut < 1:
        options["rollback"] = {"keep_cut": False}  # The checkpoint may hold a part of the cut.
    return options
