"""Scales the learning rates while a step runs. Between steps, schedulers, callbacks and checkpoints see their own."""

from typing import Any

from composer_lossguard.hosts.train_state import TrainState


class _Scaled(float):
    """A rate with the guard's factor in it. So is a multiple of it, which a callback may set inside the step."""

    def __mul__(self, other: Any) -> Any:
        return _Scaled(product) if type(product := float(self) * other) is float else product

    def __truediv__(self, other: Any) -> Any:
        return _Scaled(quotient) if type(quotient := float(self) / other) is float else quotient

    __rmul__ = __mul__


class LRScaler:
    """`lr_scale` acts as a new `lr`, and a cut as a schedule: decoupled weight decay follows `lr / initial_lr`."""

    def __init__(self, train_state: TrainState, lr_scale: float) -> None:
        self._train_state, self._lr_scale = train_state, lr_scale
        self._written: list[tuple[dict[str, Any], str, Any, Any, float]] = []

    def scheduled(self) -> float:
        """The highest of the groups' own rates."""
        self.release()
        return max((float(group.get("lr") or 0) for group in self._train_state.groups), default=0.0)

    def apply(self, cut: float) -> None:
        self.release()
        for key, factor in (("lr", self._lr_scale * cut), ("initial_lr", self._lr_scale)):
            if factor == 1:
                continue
            for group in self._train_state.groups:
                if (own := group.get(key)) is not None:
                    group[key] = _Scaled(own * factor) if isinstance(own, int | float) else own * factor
                    self._written.append((group, key, own, group[key], factor))

    def release(self) -> None:
        while self._written:
            group, key, own, scaled, factor = self._written.pop()
            if group[key] is scaled:
                group[key] = own
            elif isinstance(group[key], _Scaled):  # any other value is a rate that a callback has set outright
                group[key] = float(group[key]) / factor
