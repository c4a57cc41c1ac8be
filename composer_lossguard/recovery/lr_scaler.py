"""Scales the learning rates while a step runs. Schedulers and checkpoints only ever see their own."""

from typing import Any

from composer_lossguard.hosts.train_state import TrainState


class RateScaler:
    def __init__(self, train_state: TrainState, lr_scale: float) -> None:
        self._train_state, self._lr_scale = train_state, lr_scale
        self._written: list[tuple[dict[str, Any], str, Any, Any]] = []

    def scheduled(self) -> float:
        """The highest of the groups' own rates."""
        self.release()
        return max((float(group.get("lr") or 0) for group in self._train_state.groups), default=0.0)

    def apply(self, cut: float) -> None:
        """`lr_scale` acts as a new `lr`, and a cut as a schedule: decoupled weight decay follows `lr / initial_lr`."""
        self.release()
        for key, factor in (("lr", self._lr_scale * cut), ("initial_lr", self._lr_scale)):
            for group in self._train_state.groups if factor != 1 else ():
                if (own := group.get(key)) is not None:
                    group[key] = own * factor
                    self._written.append((group, key, own, group[key]))

    def release(self) -> None:
        while self._written:
            group, key, own, scaled = self._written.pop()
            if group[key] is scaled:  # otherwise a callback has set a rate of its own
                group[key] = own
