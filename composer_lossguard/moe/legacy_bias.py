"""The expert bias that checkpoints of release 0.3 hold beside the model, until it has been moved into the weights."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from composer_lossguard.errors import SetupError
from composer_lossguard.moe.blocks import Gate
from composer_lossguard.utils.patching import Patches, UncopiedHook


class LegacyBias:
    """The balancer's section of a checkpoint. It is empty unless an older checkpoint has just been loaded.

    Moving a bias into a gate takes the gate's inputs, which only a step provides. Until then a hook adds the bias to
    the logits, so that the first step is routed as the checkpoint's were.
    """

    def __init__(self, gates: list[Gate], device: torch.device) -> None:
        self._gates = {gate.router_name: gate for gate in gates}
        self._device = device
        self._biases: dict[str, Tensor] = {}
        self._hooks = Patches()

    @property
    def is_pending(self) -> bool:
        return bool(self._biases)

    def pop(self, gate: Gate) -> Tensor | float:
        """Return the router's bias, or 0 if it has none, and stop adding it to the logits."""
        return self._biases.pop(gate.router_name, 0.0)

    def close(self) -> None:
        self._hooks.close()

    def _add_to_logits(self, name: str, gate: nn.Module, args: Any, logits: Tensor) -> Tensor:
        if name not in self._biases:
            return logits
        return logits + self._biases[name].to(logits)

    def state_dict(self) -> dict[str, Any]:
        layers = {name: bias.tolist() for name, bias in self._biases.items()}
        return {"layers": layers, "strength": 1.0}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._hooks.close()
        self._biases = {}
        for name, values in state["layers"].items():
            gate = self._gates.get(name)
            if gate is None or gate.experts != len(values):
                raise SetupError("the checkpoint's moe_balancer state is for other routers than this model has")
            # The strength is the share of the bias that was still applied, as it faded at the end of a run.
            self._biases[name] = state["strength"] * torch.tensor(values, device=self._device)
            hook = UncopiedHook(partial(self._add_to_logits, name))
            self._hooks.hook(gate.owner.register_forward_hook(hook, prepend=True))
