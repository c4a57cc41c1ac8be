"""What is expected of the current weights' loss and gradient norm. It goes back with them in a rollback."""

from typing import Any

from composer_lossguard.options.sections import SpikeOptions
from composer_lossguard.step.spikes import Spike, SpikeRule
from composer_lossguard.step.trend import Trend

# Spikes that probes have put down to the data this often, at about one height, come from a source of their own.
_TIMES_SEEN, _ALIKE = 3, 0.3


class Curves:
    """The spike rules of the loss and of the gradient norm, and the loss's trend."""

    def __init__(self, options: SpikeOptions) -> None:
        self._options = options
        self.trend = Trend()
        self.age = 0
        """Steps that these weights have been through."""
        self._sources: list[float] = []
        self.begin_again()

    def begin_again(self) -> None:
        """For weights whose curves were not kept."""
        options = self._options
        self.loss = SpikeRule(options.window, options.threshold)
        self.norm = SpikeRule(options.window, options.threshold, logarithmic=True)
        self.trend.begin_again()

    def observe(self, loss: float, grad_norm: float) -> None:
        self.loss.observe(loss)
        self.norm.observe(grad_norm)
        self.trend.observe(loss)
        self.age += 1

    def accept_new_level(self) -> None:
        self.loss.accept_episode()
        self.norm.accept_episode()
        self.trend.begin_again()

    def note_source(self, loss: float) -> None:
        self._sources = [*self._sources[-4 * _TIMES_SEEN :], loss]

    def is_known_source(self, spike: Spike) -> bool:
        return sum(abs(spike.value - loss) <= _ALIKE * abs(loss) for loss in self._sources) >= _TIMES_SEEN

    def _parts(self) -> dict[str, Any]:
        return {"loss": self.loss, "grad_norm": self.norm, "trend": self.trend}

    def state_dict(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        return {**parts, "age": self.age, "sources": list(self._sources)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state.get(name, {}))
        self.age, self._sources = state.get("age", 0), list(state.get("sources", []))
