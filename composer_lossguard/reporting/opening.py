"""The run's first console line: what is on, and where the log goes."""

from collections.abc import Sequence

from composer_lossguard.options.sections import GuardOptions


def describe_options(options: GuardOptions, rolls_back_from: str | None, places: Sequence[str]) -> str:
    rollback = options.rollback
    sections = ("tokens", "rows", "spikes", "divergence", "stability", "health")
    parts = [
        f"non-finite steps: {options.action}",
        *(f"{x}: {getattr(options, x).action}" for x in sections),
        f"replay: {options.replay}",
    ]
    if rolls_back_from:
        lowering = f", lr_factor {rollback.lr_factor:g}" if rollback.lr_factor < 1 else ""
        parts.append(f"rollback: up to {rollback.max_rollbacks} times from {rolls_back_from}{lowering}")
    else:
        parts.append("rollback: off")
    parts += [f"lr_scale: {options.lr_scale:g}"] * (options.lr_scale != 1)
    parts += [f"alerts: to the URL in {options.alerts.url_env}"] * bool(options.alerts.url_env)
    copies = f", and is copied to {' and '.join(places[1:])}" if places[1:] else ", and stays on this node"
    mode = f"{options.preset}, as a dry run" if options.dry_run else options.preset
    return f"on, with preset {mode} ({'; '.join(parts)}). The log goes to {places[0]}{copies}"
