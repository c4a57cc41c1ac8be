"""Lets norm clipping reuse the guard's pass over the gradients, with a bit-identical result."""

from collections.abc import Callable
from typing import Any

from composer import Event, Logger, State
from composer.algorithms import GradientClipping
from torch.nn.utils import clip_grads_with_norm_

from composer_lossguard.base.patching import Patches
from composer_lossguard.host.relay import Relay
from composer_lossguard.step.attempt import Attempt


def share_gradient_pass(patches: Patches, state: State, current: Callable[[], Attempt]) -> None:
    for index, algorithm in enumerate(state.algorithms):
        if isinstance(algorithm, GradientClipping):
            # These run between the verdict and the clipping. Of Composer's own, no other touches gradients.
            between = [other for other in state.algorithms[index + 1 :] if not isinstance(other, Relay)]
            is_undisturbed = all(
                type(other).__module__.startswith("composer.") and not isinstance(other, GradientClipping)
                for other in between
            )
            can_share = is_undisturbed and type(algorithm) is GradientClipping
            patches.wrap(algorithm, "apply", _Clipper(algorithm, can_share, current))


class _Clipper:
    def __init__(self, algorithm: GradientClipping, can_share: bool, current: Callable[[], Attempt]) -> None:
        self._algorithm, self._can_share, self._current = algorithm, can_share, current

    def __call__(self, apply: Callable[..., Any], event: Event, state: State, logger: Logger) -> None:
        attempt, threshold = self._current(), self._algorithm.clipping_threshold
        if attempt.backward_is_spared:
            return  # there may be no gradient at all, which value clipping crashes on
        if not self._can_share or self._algorithm.clipping_type != "norm" or attempt.clipping_norm is None:
            apply(event, state, logger)
        # Safely below the threshold torch multiplies every gradient by exactly 1, and that pass can go too.
        elif not attempt.own_norm + 1e-6 < 0.999 * threshold:
            clip_grads_with_norm_(state.model.parameters(), threshold, attempt.clipping_norm)
