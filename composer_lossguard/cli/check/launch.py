"""Predicts from a training YAML what would stop the launch, or leave an MoE's balancing loss without a gradient."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from composer_lossguard.cli.check.findings import ConfigFinding
from composer_lossguard.cli.check.settings import Training
from composer_lossguard.cli.check.training_yaml import Section
from composer_lossguard.data.quarantine import read_quarantine_for
from composer_lossguard.errors import InputError, OptionError
from composer_lossguard.libraries import foundry_data
from composer_lossguard.options.refusals import Setup, refusals
from composer_lossguard.options.sections import CALLBACK_OPTIONS, GuardOptions, LossOptions
from composer_lossguard.options.values import parse_options
from composer_lossguard.reporting import alerts

_MEGABLOCKS_FFN_TYPES = ("mb_moe", "mb_dmoe")
_MOE_FFN_TYPES = (*_MEGABLOCKS_FFN_TYPES, "torch_dmoe")
_DENSE_FFN_TYPES = (None, "mptmlp", "mptglu", "te_ln_mlp")
_MAY_DIFFER_AT_LAUNCH = "The run will refuse to start, unless that is different where it is launched."


def check_launch(training: Training, dataset_size: int | None) -> Iterator[ConfigFinding]:
    """Check the callbacks' options, and then how they fit each other, the model and this machine."""
    options: dict[str, Any] = {}
    yield from _parse_callbacks(training.config.section("callbacks"), options)

    setup = _describe_setup(training, options)
    for problem in refusals(setup):
        yield ConfigFinding("setup", "callbacks", problem)

    if _uses_megablocks(training):
        if setup.is_megablocks_loss_off:
            yield from _check_float_loss_is_repaired(setup.loss)
        yield from _check_balancing_loss_trains(training, setup)
    if setup.guard:
        yield from _check_alert_variable(setup.guard)
        yield from _check_quarantine_file(setup.guard, dataset_size)


def _parse_callbacks(callbacks: Section, options: dict[str, Any]) -> Iterator[ConfigFinding]:
    """Put the options of this plugin's callbacks into `options`, and yield each bad option."""
    for name in callbacks.names:
        key = f"callbacks.{name}"
        if name not in CALLBACK_OPTIONS:
            continue
        options_class = CALLBACK_OPTIONS[name]
        try:
            options[name] = parse_options(options_class, name, callbacks[name] or {})
        except OptionError as error:
            options[name] = options_class()  # The other checks go on with the defaults.
            yield ConfigFinding("option", key, str(error))


def _describe_setup(training: Training, options: dict[str, Any]) -> Setup:
    """Gather from the YAML the facts that `refusals` judges."""
    config = training.config
    guard = options.get("loss_guard")
    if guard:
        loss = guard.loss
    else:
        loss = options.get("loss_sanitizer")

    ffn = training.model.section("ffn_config")
    has_routers = _has_routers(training)
    has_spare_experts = has_routers
    if has_routers and ffn:
        has_spare_experts = ffn.get("moe_num_experts", 1) > ffn.get("moe_top_k", 1)

    return Setup(
        callbacks=config.section("callbacks").names,
        guard=guard,
        loss=loss,
        has_swa="swa" in config.section("algorithms").names,
        is_compiled=config.get("compile_config") is not None,
        has_routers=has_routers,
        has_spare_experts=has_spare_experts,
        is_megablocks_loss_off=_uses_megablocks(training) and ffn.get("moe_loss_weight") == 0,
        vocabulary=training.vocabulary,
    )


def _uses_megablocks(training: Training) -> bool:
    return training.model.value("ffn_config.ffn_type") in _MEGABLOCKS_FFN_TYPES


def _has_routers(training: Training) -> bool | None:
    """Return whether the model is an MoE, or None if only its code could tell."""
    if training.model.get("name") == "mpt_causal_lm":
        ffn_type = training.model.value("ffn_config.ffn_type")
        if ffn_type in _MOE_FFN_TYPES:
            return True
        if ffn_type in _DENSE_FFN_TYPES:
            return False
        return None

    model_type = training.model_setting("model_type")
    arguments = foundry_data.config_arguments(model_type)
    if any("expert" in argument or argument == "ffn_config" for argument in arguments):  # DBRX counts them there.
        return True
    is_composite = "text_config" in arguments
    if arguments and not is_composite and not training.model_setting("auto_map"):  # That points at code of its own.
        return False
    return None


def _check_float_loss_is_repaired(repair: LossOptions | None) -> Iterator[ConfigFinding]:
    """Check that a callback will repair the float that MegaBlocks returns as its balancing loss at weight 0."""
    key = "model.ffn_config.moe_loss_weight"
    if repair is None:
        problem = "at weight 0 the first step crashes with \"'float' object has no attribute 'detach'\""
        yield ConfigFinding("balancing_loss", key, problem, "Add loss_guard: {} to the callbacks.")
    elif repair.strict:
        problem = "at weight 0 the balancing loss is a float, and the option `strict` forbids repairing it"
        yield ConfigFinding("balancing_loss", key, problem, "Set strict: false.")


def _check_balancing_loss_trains(training: Training, setup: Setup) -> Iterator[ConfigFinding]:
    """Check that reentrant activation checkpointing does not cut MegaBlocks' balancing loss off the graph."""
    fsdp = training.config.section("fsdp_config")
    is_reentrant = fsdp.get("activation_checkpointing") and fsdp.get("activation_checkpointing_reentrant", True)
    target = training.model.get("activation_checkpointing_target") or "mptblock"
    covers_routers = "mptblock" in str(target).lower()
    is_dropped_by_callback = setup.loss is not None and setup.loss.weights.get("lbl") == 0
    should_train = not setup.is_megablocks_loss_off and not is_dropped_by_callback
    is_switched_by_guard = setup.guard is not None and not setup.guard.dry_run
    if should_train and is_reentrant and covers_routers and not is_switched_by_guard:
        key = "fsdp_config.activation_checkpointing_reentrant"
        problem = "under reentrant checkpointing, which is the default, the balancing loss is logged and trains nothing"
        yield ConfigFinding("balancing_loss", key, problem, "Set it to false, or add loss_guard: {}, which does so.")


def _check_alert_variable(guard: GuardOptions) -> Iterator[ConfigFinding]:
    """Check the environment variable that holds the alerts' URL. It may be set only on the cluster, so this warns."""
    if not guard.alerts.url_env:
        return
    problem = alerts.problem_with(guard.alerts.url_env)
    if problem:
        yield ConfigFinding("setup", "callbacks.loss_guard.alerts", problem, _MAY_DIFFER_AT_LAUNCH, "warning")


def _check_quarantine_file(guard: GuardOptions, dataset_size: int | None) -> Iterator[ConfigFinding]:
    """Check that the quarantine file fits the dataset. It may exist only on the cluster, so its absence only warns."""
    if guard.rows.quarantine is None or dataset_size is None:
        return
    key = "callbacks.loss_guard.rows.quarantine"
    path = Path(guard.rows.quarantine).expanduser()
    if not path.exists():
        yield ConfigFinding("setup", key, f"there is no file {path}", _MAY_DIFFER_AT_LAUNCH, "warning")
        return
    try:
        read_quarantine_for(path, dataset_size)
    except InputError as error:
        yield ConfigFinding("setup", key, str(error))
