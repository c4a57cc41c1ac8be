"""`bad_model`, for an MoE: a balancing loss that is switched on, and does not train as its weight says."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from composer_lossguard.checks.health.base import Monitor, MonitoredRun, TakenStep
from composer_lossguard.checks.health.setup_rules import Mistake
from composer_lossguard.checks.health.term_uses import Edge, edges_of, find_uses
from composer_lossguard.libraries import foundry, megablocks
from composer_lossguard.libraries.transformers import is_model_output
from composer_lossguard.loss.terms import Loss
from composer_lossguard.moe.aux_loss import AUX_LOSS, aux_loss_of, find_aux_weight
from composer_lossguard.moe.blocks import are_all_frozen, find_counted_blocks
from composer_lossguard.moe.zloss import ZLOSS
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.utils.tensors import tensors_in

# The step at which a mistake that every microbatch has shown is reported.
_REPORTED_AT = 3


@dataclass(frozen=True)
class _ForwardPass:
    """Where a balancing term is in the autograd graph of one forward pass, before `loss()` can change it in place."""

    has_gradient: bool
    term: set[Edge]
    """The balancing term. Each use of one of these edges adds it to the total once."""
    total_with_term: set[Edge]
    """The model's own loss, if that holds the term."""
    router_logits: set[Edge]
    """What a user would compute a balancing term of their own from."""
    outputs: set[Edge]
    """All of the model's outputs. Empty if they may hold a loss that the user's own forward pass has put together."""


class BalancingTerm(Monitor):
    """Follows the autograd graph from the total back to the model's outputs. It runs no backward pass."""

    cause = Cause.BAD_MODEL
    section = "balancing_term"

    def __init__(self, run: MonitoredRun, memory: Any) -> None:
        super().__init__(run, memory)
        model = run.train_state.model
        self._has_trained_gates = not are_all_frozen(find_counted_blocks(model))
        aux_weight = find_aux_weight(model)
        megablocks_arguments = foundry.megablocks_arguments(model)
        if megablocks_arguments is not None:
            self._name = "lbl"
            self._option = "moe_loss_weight"
            weight = megablocks_arguments.moe_loss_weight
        elif aux_weight is not None:
            self._name = AUX_LOSS
            self._option = aux_weight.name
            weight = aux_weight.value
        else:
            self._name = AUX_LOSS
            self._option = ""
            weight = 0
        is_dropped = run.options.loss.weights.get(self._name) == 0
        self._is_on = bool(weight) and not is_dropped and not run.ignores(self._name)
        self._is_watching = self._is_on
        self._forward: _ForwardPass | None = None
        self._findings: set[Mistake | None] = set()
        """The distinct findings of this rank's microbatches. None stands for a microbatch with no mistake."""

    def after_forward(self, outputs: Any) -> None:
        if not self._is_watching:
            return
        if self._name == AUX_LOSS:
            self._forward = _read_hugging_face(outputs)
        else:
            self._forward = _read_megablocks(outputs)

    def before_backward(self, loss: Loss) -> None:
        if self._forward is not None:
            self._findings.add(self._find_mistake(self._forward, loss))
        self.release()

    def release(self) -> None:
        self._forward = None

    def gathers_at(self, count: int) -> bool:
        return count == _REPORTED_AT and self._is_on

    def after_step(self, step: TakenStep) -> Iterator[Incident]:
        if not self.gathers_at(step.count):
            return
        self._is_watching = False
        findings = set().union(*self.run.ranks.gather(self._findings))
        all_microbatches_agree = len(findings) == 1
        if not all_microbatches_agree:
            return
        mistake = findings.pop()
        if mistake is not None:
            yield self.incident(mistake)

    def _find_mistake(self, forward: _ForwardPass, loss: Loss) -> Mistake | None:
        """Return what is wrong with the way in which one microbatch's loss uses the balancing term, if anything."""
        if not forward.has_gradient and self._has_trained_gates:
            return self._without_gradient()
        if not forward.has_gradient or not forward.outputs:
            return None

        guard_zloss = edges_of(term for name, term in loss.terms.items() if name == ZLOSS)
        uses = find_uses(loss.trained.values(), ends=forward.outputs | forward.term | guard_zloss)
        uses_of_term = [use for use in uses if use.edge in forward.term]
        uses_total_with_term = any(use.edge in forward.total_with_term for use in uses)
        uses_router_logits = any(use.edge in forward.router_logits for use in uses)
        if any(use.is_subtracted for use in uses_of_term):
            return None  # the user takes the model's term out, to give it another weight
        times_added = len(uses_of_term)
        if uses_total_with_term:
            times_added += 1
        if times_added > 1:
            return self._added_twice()
        if times_added == 0 and not uses_router_logits:
            return self._left_out()
        return None

    def _without_gradient(self) -> Mistake:
        return Mistake(
            "balancing term without gradient",
            f"the balancing loss {self._name!r} is logged but has no gradient, so it trains nothing",
            "If checkpointing is reentrant, set fsdp_config.activation_checkpointing_reentrant: false, or "
            "use_reentrant=False in the model's own checkpointing.",
        )

    def _left_out(self) -> Mistake:
        return Mistake(
            "balancing term left out",
            f"{self._option} switches the balancing loss {self._name!r} on, but the total leaves it out",
            f"Add it to the total in loss(), or set {self._option}: 0 and add moe_balancer: {{}} to the callbacks.",
        )

    def _added_twice(self) -> Mistake:
        return Mistake(
            "balancing term added twice",
            f"the balancing loss {self._name!r} is added to the total twice, on top of what {self._option} sets",
            "The model's own total holds it already. To only log it, have loss() return a `total` beside it.",
        )


def _output_edges(outputs: Any) -> set[Edge]:
    """Return the graph edges of a Hugging Face model's outputs, or none for any other kind of output."""
    if not is_model_output(outputs):
        return set()
    return edges_of(tensor for _, tensor in tensors_in(outputs))


def _read_hugging_face(outputs: Any) -> _ForwardPass | None:
    """Return where a Hugging Face model's balancing term is in the graph, or None if its outputs hold none."""
    aux_loss = aux_loss_of(outputs)
    if aux_loss is None:
        return None
    model_loss = outputs.get("loss")
    total_with_term = set()
    if isinstance(model_loss, Tensor):
        total_with_term = edges_of([model_loss])
    return _ForwardPass(
        has_gradient=aux_loss.requires_grad,
        term=edges_of([aux_loss]),
        total_with_term=total_with_term,
        router_logits=edges_of(tensor for _, tensor in tensors_in(outputs.get("router_logits"))),
        outputs=_output_edges(outputs),
    )


def _read_megablocks(outputs: Any) -> _ForwardPass | None:
    """Return where MegaBlocks' balancing term will enter the graph, or None if no layer has saved its scores.

    MegaBlocks computes the term inside `loss()`, from scores that each layer has saved in a global list.
    """
    scores = megablocks.saved_scores()
    if not scores:
        return None
    return _ForwardPass(
        has_gradient=all(layer_scores.requires_grad for layer_scores in scores),
        term=edges_of(scores[-1:]),
        total_with_term=set(),
        router_logits=set(),
        outputs=_output_edges(outputs),
    )
