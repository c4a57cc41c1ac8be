"""Predicts from a training YAML what would stop the launch, or cut an MoE's balancing loss off."""

import difflib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from composer_lossguard.cli.check.config import ConfigFinding
from composer_lossguard.cli.check.settings import Training
from composer_lossguard.data.quarantine import read_quarantine_for
from composer_lossguard.errors import InputError, OptionError
from composer_lossguard.libraries import foundry_data
from composer_lossguard.moe.families import FAMILIES
from composer_lossguard.options.refusals import Setup, refusals
from composer_lossguard.options.sections import CALLBACK_OPTIONS, GuardOptions, LossOptions
from composer_lossguard.options.values import parse_options
from composer_lossguard.reporting import alerts

_MEGABLOCKS = ("mb_moe", "mb_dmoe")
_DENSE = (None, "mptmlp", "mptglu", "te_ln_mlp")
_ELSEWHERE = "The run will refuse to start, unless that is different where it is launched."


def in_launch(training: Training, samples: int) -> Iterator[ConfigFinding]:
    """Check the callbacks' options, and then how they fit each other and the model."""
    config = training.config
    callbacks = config.section("callbacks")
    options: dict[str, Any] = {}
    for name in callbacks.names:
        key = f"callbacks.{name}"
        if name in CALLBACK_OPTIONS:
            try:
                options[name] = parse_options(CALLBACK_OPTIONS[name], name, callbacks[name] or {})
            except OptionError as error:
                options[name] = CALLBACK_OPTIONS[name]()
                yield ConfigFinding("option", key, str(error))
        elif near := difflib.get_close_matches(name, CALLBACK_OPTIONS, 1, 0.85):
            yield ConfigFinding("option", key, f"there is no callback {name!r}", f"The nearest is {near[0]!r}.")

    guard = options.get("loss_guard")
    ffn = training.model.section("ffn_config")
    has_routers = _has_routers(training)
    has_spare_experts = has_routers
    if has_routers and ffn:
        has_spare_experts = ffn.get("moe_num_experts", 1) > ffn.get("moe_top_k", 1)
    setup = Setup(
        callbacks=callbacks.names,
        guard=guard,
        loss=guard.loss if guard else options.get("loss_sanitizer"),
        has_swa="swa" in config.section("algorithms").names,
        is_compiled=config.get("compile_config") is not None,
        has_routers=has_routers,
        has_spare_experts=has_spare_experts,
        is_megablocks_loss_off=ffn.get("ffn_type") in _MEGABLOCKS and ffn.get("moe_loss_weight") == 0,
        vocabulary=training.vocabulary,
    )
    for problem in refusals(setup):
        yield ConfigFinding("setup", "callbacks", problem)
    if ffn.get("ffn_type") in _MEGABLOCKS:
        yield from _in_megablocks(training, setup.loss, setup.is_megablocks_loss_off)
    if guard:
        yield from _in_environment(guard, samples)


def _has_routers(training: Training) -> bool | None:
    """Return whether the model is an MoE that lossguard knows, or None if only its code could tell."""
    if training.model.get("name") == "mpt_causal_lm":
        ffn_type = training.model.value("ffn_config.ffn_type")
        if ffn_type in _DENSE:
            return False
        return True if ffn_type in (*_MEGABLOCKS, "torch_dmoe") else None
    model_type = training.model_setting("model_type")
    if model_type in FAMILIES:
        return True
    is_stock = foundry_data.config_arguments(model_type) and not training.model_setting("auto_map")
    return False if is_stock else None


def _in_megablocks(training: Training, repair: LossOptions | None, is_loss_off: bool) -> Iterator[ConfigFinding]:
    key = "model.ffn_config.moe_loss_weight"
    if is_loss_off and repair is None:
        problem = "at weight 0 the first step crashes with \"'float' object has no attribute 'detach'\""
        yield ConfigFinding("balancing_loss", key, problem, "Add loss_guard: {} to the callbacks.")
    if is_loss_off and repair is not None and repair.strict:
        problem = "at weight 0 the balancing loss is a float, and the option `strict` forbids repairing it"
        yield ConfigFinding("balancing_loss", key, problem, "Set strict: false.")

    fsdp = training.config.section("fsdp_config")
    is_reentrant = fsdp.get("activation_checkpointing") and fsdp.get("activation_checkpointing_reentrant", True)
    covers_routers = "mptblock" in str(training.model.get("activation_checkpointing_target") or "mptblock").lower()
    is_dropped = repair is not None and repair.weights.get("lbl") == 0
    if is_reentrant and covers_routers and not is_loss_off and not is_dropped:
        problem = "under reentrant checkpointing, which is the default, the balancing loss is logged and trains nothing"
        yield ConfigFinding(
            "balancing_loss", "fsdp_config.activation_checkpointing_reentrant", problem, "Set it to false."
        )


def _in_environment(guard: GuardOptions, samples: int) -> Iterator[ConfigFinding]:
    """Check the variable and the file that the guard's options name. They may exist only on the cluster."""
    if guard.alerts.url_env and (problem := alerts.problem_with(guard.alerts.url_env)):
        yield ConfigFinding("setup", "callbacks.loss_guard.alerts", problem, _ELSEWHERE, "warning")
    if guard.rows.quarantine is None:
        return
    key = "callbacks.loss_guard.rows.quarantine"
    path = Path(guard.rows.quarantine).expanduser()
    if not path.exists():
        yield ConfigFinding("setup", key, f"there is no file {path}", _ELSEWHERE, "warning")
        return
    try:
        read_quarantine_for(path, samples)
    except InputError as error:
        yield ConfigFinding("setup", key, str(error))
