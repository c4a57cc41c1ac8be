"""Makes a router choose its experts by biased logits, while their weights stay those of the unbiased scores."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from composer_lossguard.errors import SetupError
from composer_lossguard.moe.routers import Router
from composer_lossguard.utils.patching import Patches, UncopiedHook

_CHOOSING = (torch.topk, Tensor.topk, torch.max, Tensor.max)


class _AnswerTopK(TorchFunctionMode):
    """Answers the router's own top-k call with the given experts. Hugging Face routers have no method to replace."""

    def __init__(self, choice: Tensor, experts: int) -> None:
        super().__init__()
        self._choice, self._shape = choice, (len(choice), experts)
        self.has_answered = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_choice = func in _CHOOSING and isinstance(result, tuple) and args and args[0].shape == self._shape
        if not is_choice or result[1].numel() != self._choice.numel():
            return result
        self.has_answered = True
        weights = args[0].gather(-1, self._choice)
        return type(result)((weights.view_as(result[0]), self._choice.view_as(result[1])))


class BiasedChoice:
    """Hooks on one router. `choose` gets its logits, one row a token, and gives the experts or None for its own."""

    def __init__(self, router: Router, choose: Callable[[Tensor], Tensor | None], patches: Patches) -> None:
        self._router, self._choose = router, choose
        self._mode: _AnswerTopK | None = None
        self._until_routed = Patches()
        patches.hook(router.on_logits(self._after_gate))
        patches.hook(router.owner.register_forward_hook(UncopiedHook(self._after_router), always_call=True))

    def _after_gate(self, logits: Tensor) -> None:
        self._until_routed.close()
        choice = self._choose(logits.detach().reshape(-1, self._router.experts))
        if choice is not None:
            self._mode = self._until_routed.enter_context(_AnswerTopK(choice, self._router.experts))

    def _after_router(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self._until_routed.close()
        mode, self._mode = self._mode, None
        if mode and not mode.has_answered and output is not None:
            raise SetupError(f"moe_balancer cannot steer the router {self._router.name!r}: it does not choose by top-k")
