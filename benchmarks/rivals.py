"""Runs other guards inside Composer, if they are installed: pip install --no-deps zclip arc-training"""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from composer import Algorithm, Event, Logger, State


class Rival(Algorithm):
    """Acts between the backward pass and the update."""

    def match(self, event: Event, state: State) -> bool:
        return event is Event.AFTER_TRAIN_BATCH


class ZClip(Rival):
    def __init__(self) -> None:
        self._clipper = import_module("zclip").ZClip()

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        self._clipper.step(state.model)


class Arc(Rival):
    def __init__(self) -> None:
        self._controller: Any = None

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if self._controller is None:
            make = import_module("arc").Controller
            self._controller = make(state.model, state.optimizers[0], scheduler=state.schedulers[0])
        if self._controller.step(state.loss).should_skip:
            state.model.zero_grad(set_to_none=True)


_PACKAGES: dict[str, tuple[str, type[Rival]]] = {"ZClip": ("zclip", ZClip), "arc-training": ("arc", Arc)}
RIVALS = {name: rival for name, (package, rival) in _PACKAGES.items() if find_spec(package)}
