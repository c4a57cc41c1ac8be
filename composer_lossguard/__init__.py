"""A training guard for Composer and llm-foundry."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from composer_lossguard.errors import LossError, LossGuardError, OptionError, SetupError, TrainingHalted

if TYPE_CHECKING:
    from composer_lossguard.callbacks import FaultInjector, LossGuard, LossSanitizer, MoEBalancer, MoEMonitor

__version__ = "0.4.0"

__all__ = [
    "FaultInjector",
    "LossError",
    "LossGuard",
    "LossGuardError",
    "LossSanitizer",
    "MoEBalancer",
    "MoEMonitor",
    "OptionError",
    "SetupError",
    "TrainingHalted",
]


def __getattr__(name: str) -> Any:
    # The callbacks import torch, which the command line must start without.
    if name in __all__:
        return getattr(import_module("composer_lossguard.callbacks"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
