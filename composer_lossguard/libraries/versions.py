"""Refuses a Composer or a torch that lacks what is relied on. It imports on every version that pip accepts."""

import composer
import torch
from packaging.version import Version

from composer_lossguard.errors import SetupError
from composer_lossguard.libraries import composer as composer_library

_GUARD_NEEDS = {composer: "0.31", torch: "2.7"}


def _refuse(missing: list[str]) -> None:
    if missing:
        raise SetupError(
            f"lossguard relies on {', '.join(missing)}, which Composer {composer.__version__} with torch "
            f"{torch.__version__} lacks. Install a version from the support table in docs/guarantees.md"
        )


def require_sanitizer_versions() -> None:
    _refuse(composer_library.missing_methods("_train_microbatches", "_train_loop"))


def require_guard_versions(callback: str) -> None:
    if any(Version(library.__version__).release < Version(least).release for library, least in _GUARD_NEEDS.items()):
        raise SetupError(
            f"{callback} needs Composer {_GUARD_NEEDS[composer]} and torch {_GUARD_NEEDS[torch]} or later, as "
            f"llm-foundry 0.21 installs them, and found {composer.__version__} and {torch.__version__}. "
            "loss_sanitizer, which repairs the loss, works on these"
        )
    from composer_lossguard.libraries import fsdp, savers, train_state
    from composer_lossguard.libraries import torch as torch_host

    _refuse(
        [name for part in (composer_library, train_state, savers, torch_host, fsdp) for name in part.missing_names()]
    )
