"""`skip_backward`: spares all ranks the backward passes of a step that is already lost."""

from composer import State
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from composer_lossguard.agreement.ranks import Ranks
from composer_lossguard.agreement.verdict import all_equal
from composer_lossguard.host import fsdp
from composer_lossguard.host.torch import forget_forward
from composer_lossguard.repair.terms import Loss
from composer_lossguard.step.attempt import Attempt


class BackwardSparer:
    def __init__(self, state: State, ranks: Ranks) -> None:
        self._state, self._ranks = state, ranks
        self._counts_agree = True

    def before_backward(self, attempt: Attempt, loss: Loss) -> None:
        is_first = len(attempt.losses.totals) == 1
        # Every rank has a first microbatch. Past that, a collective is safe only if all have equally many.
        if is_first or (self._counts_agree and not attempt.backward_is_spared):
            count = len(attempt.microbatches)
            bad, total, squares = self._ranks.sum([~attempt.losses.totals[-1].isfinite(), count, count**2])
            self._counts_agree = all_equal(total, squares, self._ranks.count)
            attempt.backward_is_spared = self._counts_agree and bad > 0
        if attempt.backward_is_spared:
            self._state.loss = Loss({name: _cut(term) for name, term in loss.terms.items()}, loss.form).for_composer()

    def after_backward(self, attempt: Attempt) -> None:
        if attempt.backward_is_spared:
            model = self._state.model
            if isinstance(model, DistributedDataParallel):
                forget_forward(model)
            fsdp.forget_forward(model)


def _cut(term: Tensor) -> Tensor:
    """The same value, with a backward pass that ends here."""
    return term.detach().requires_grad_().clone()
