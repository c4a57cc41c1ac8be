"""`skip_backward`: spares all ranks the backward passes of a step that is already lost."""

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from composer_lossguard.hosts import fsdp
from composer_lossguard.hosts.ranks import Ranks, all_equal
from composer_lossguard.hosts.torch import forget_forward
from composer_lossguard.step.loss_terms import Loss


class BackwardSkipper:
    """For one attempt."""

    def __init__(self, wrapper: nn.Module, ranks: Ranks, microbatch_count: int) -> None:
        self._wrapper, self._ranks, self._count = wrapper, ranks, microbatch_count
        self._counts_agree = True
        self.is_skipping = False

    def before_backward(self, loss: Loss, total: Tensor) -> Loss:
        # Every rank has a first microbatch. Past that, a collective is safe only if all have equally many.
        if self._counts_agree and not self.is_skipping:
            sums = self._ranks.sum({"bad": ~total.isfinite(), "count": self._count, "squares": self._count**2})
            self._counts_agree = all_equal(sums["count"], sums["squares"], self._ranks.count)
            self.is_skipping = self._counts_agree and sums["bad"] > 0
        return Loss({name: _cut(term) for name, term in loss.terms.items()}, loss.form) if self.is_skipping else loss

    def after_backward(self) -> None:
        if self.is_skipping:
            if isinstance(self._wrapper, DistributedDataParallel):
                forget_forward(self._wrapper)
            fsdp.forget_forward(self._wrapper)


def _cut(term: Tensor) -> Tensor:
    """The same value, with a backward pass that ends here."""
    return term.detach().requires_grad_().clone()
