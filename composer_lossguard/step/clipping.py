"""Lets norm clipping reuse the guard's pass over the gradients, with a bit-identical result."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from composer import Algorithm
from composer.algorithms import GradientClipping
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_

from composer_lossguard.hosts.algorithms import InjectedAlgorithm
from composer_lossguard.step.attempt import Attempt
from composer_lossguard.utils.patching import Patches


def share_gradient_pass(
    patches: Patches,
    algorithms: Sequence[Algorithm],
    parameters: Callable[[], list[Tensor]],
    current: Callable[[], Attempt],
) -> None:
    def clip(algorithm: GradientClipping, can_share: bool, apply: Callable[..., Any], *args: Any) -> None:
        attempt, threshold = current(), algorithm.clipping_threshold
        if attempt.skipper and attempt.skipper.is_skipping:
            return  # there may be no gradient at all, which value clipping crashes on
        if not can_share or algorithm.clipping_type != "norm" or attempt.clipping_norm is None:
            apply(*args)
        # Safely below the threshold torch multiplies every gradient by exactly 1, and that pass can go too.
        elif not attempt.own_norm + 1e-6 < 0.999 * threshold:
            clip_grads_with_norm_(parameters(), threshold, attempt.clipping_norm)

    for index, algorithm in enumerate(algorithms):
        if isinstance(algorithm, GradientClipping):
            # These run between the verdict and the clipping. Of Composer's own, no other touches gradients.
            between = [other for other in algorithms[index + 1 :] if not isinstance(other, InjectedAlgorithm)]
            is_undisturbed = all(
                type(other).__module__.startswith("composer.") and not isinstance(other, GradientClipping)
                for other in between
            )
            patches.wrap(
                algorithm, "apply", partial(clip, algorithm, is_undisturbed and type(algorithm) is GradientClipping)
            )
