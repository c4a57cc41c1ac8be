"""`bad_model`: a model that trains, but is not the one that its config and its loss describe."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from composer_lossguard.checks.health.base import Monitor, MonitoredRun, TakenStep
from composer_lossguard.checks.health.setup_rules import Mistake
from composer_lossguard.libraries.model_heads import untied_heads
from composer_lossguard.libraries.torch import clean_name, parameters_of
from composer_lossguard.moe.blocks import Gate, find_counted_blocks
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.utils.tensors import local_values

# The step at which the loss terms and the routers' gradients are judged.
_JUDGED_AT = 10
# Training in eval mode is reported once it has lasted this many steps.
_STEPS_IN_EVAL_MODE = 3
# A gradient below this share of the whole model's is rounding error.
_NEGLIGIBLE_GRADIENT = 1e-6
# The usual names of buffers that cache a position encoding.
_CACHED_TABLES = ("cos_cached", "freqs_cis", "pe")


class BadModel(Monitor):
    """Checks tied weights, position tables, loss terms, routers and train mode. Each rank looks at its own model."""

    cause = Cause.BAD_MODEL
    section = "bad_model"

    def __init__(self, run: MonitoredRun, memory: Any) -> None:
        super().__init__(run, memory)
        self._model = run.train_state.model
        self._top_1_blocks = [block for block in find_counted_blocks(self._model) if block.states_top_1]
        self._steps_in_eval_mode = 0
        self._detached_values: dict[str, list[float]] | None = None
        """The values of each loss term that has had no gradient in any step so far."""

    def after_step(self, step: TakenStep) -> Iterator[Incident]:
        if step.was_in_train_mode:
            self._steps_in_eval_mode = 0
        else:
            self._steps_in_eval_mode += 1
        if step.count <= _JUDGED_AT:
            self._record_detached_terms(step)

        mistakes: list[Mistake] = []
        # The tables are checked after the first step, because the first forward pass may fill them.
        if step.count == 1:
            mistakes += self._gather_mistakes([*self._check_tied_weights(), *self._check_position_tables()])
        elif step.count == _JUDGED_AT:
            mistakes += self._check_detached_terms()
            mistakes += self._check_routers(step.grad_norm)

        if step.is_due and step.count > 1:
            ranks_in_eval_mode = self.run.ranks.total(self._steps_in_eval_mode >= _STEPS_IN_EVAL_MODE)
            if ranks_in_eval_mode:
                mistakes += self._gather_mistakes(self._check_eval_mode())
        yield from map(self.incident, mistakes)

    def _record_detached_terms(self, step: TakenStep) -> None:
        """Record the value of each term that still has no gradient, and forget the terms that now have one."""
        if self._detached_values is None:
            self._detached_values = {name: [] for name in step.detached_terms}
        for name in list(self._detached_values):
            if name in step.detached_terms:
                self._detached_values[name].append(step.terms.get(name, 0))
            else:
                del self._detached_values[name]

    def _gather_mistakes(self, local_mistakes: Iterable[Mistake]) -> list[Mistake]:
        """Gather the mistakes of all ranks, and return each once."""
        distinct = []
        for mistakes in self.run.ranks.gather(list(local_mistakes)):
            for mistake in mistakes:
                if mistake not in distinct:
                    distinct.append(mistake)
        return distinct

    def _check_tied_weights(self) -> Iterator[Mistake]:
        """Yield a mistake for each output layer that should share the embedding's weight, and does not."""
        for name in map(clean_name, untied_heads(self._model)):
            if not self.run.ignores(name):
                yield Mistake(
                    "untied weights",
                    f"the config ties {name!r} to the embedding, but they are two tensors, and an export keeps one",
                    "Call tie_weights() after the last change to the model, or set tie_word_embeddings: false.",
                )

    def _check_position_tables(self) -> Iterator[Mistake]:
        """Yield a mistake for each position table that was never filled."""
        for wrapped_name, buffer in self._model.named_buffers():
            name = clean_name(wrapped_name)
            _, _, attribute = name.rpartition(".")
            if not self.run.ignores(name) and _is_unfilled_table(attribute, local_values(buffer)):
                yield Mistake(
                    "position table",
                    f"the position table {name!r} holds no valid positions",
                    "If the model begins on the meta device, compute it after that, or set model.init_device: cpu.",
                )

    def _check_eval_mode(self) -> Iterator[Mistake]:
        """Yield a mistake if eval mode makes a difference to this model."""
        if any(map(_depends_on_mode, self._model.modules())):
            yield Mistake(
                "eval mode",
                "the model is being trained in eval mode, which switches off dropout, batch statistics and "
                "activation checkpointing",
                "Find what calls model.eval(), and call model.train() after it.",
            )

    def _check_detached_terms(self) -> Iterator[Mistake]:
        """Yield a mistake for each loss term that varies from step to step, yet has no gradient on any rank."""
        # A constant, such as the 0 of a loss that is switched off, needs no gradient.
        varying = set()
        for name, values in (self._detached_values or {}).items():
            if len(set(values)) > len(values) / 2:
                varying.add(name)

        varying_on_all_ranks = set.intersection(*self.run.ranks.gather(varying))
        for name in sorted(varying_on_all_ranks):
            if not self.run.ignores(name):
                yield Mistake(
                    "term without gradient",
                    f"the loss term {name!r} is added to the total but carries no gradient, so it trains nothing",
                    "Look for .item(), .detach() or torch.no_grad() where it is computed.",
                )

    def _check_routers(self, grad_norm: float) -> Iterator[Mistake]:
        """Yield a mistake for each top-1 router that gets no gradient.

        If it normalises its one expert weight, that is always 1, and only a loss term of its own can train it.
        """
        all_gates = [gate for block in self._top_1_blocks for gate in block.gates]
        gates = {gate.short_name: gate for gate in all_gates if not self.run.ignores(gate.short_name)}
        if not gates:
            return

        norms_by_rank = self.run.ranks.gather(_local_gradient_norms(gates))
        for name in gates:
            norms = [rank_norms[name] for rank_norms in norms_by_rank if name in rank_norms]
            if norms and max(norms) <= _NEGLIGIBLE_GRADIENT * grad_norm:
                yield Mistake(
                    "untrainable router",
                    f"the router {name!r} picks one expert, and gets no gradient",
                    "If it normalises the expert weights, turn that off, or choose two or more experts.",
                )


def _local_gradient_norms(gates: dict[str, Gate]) -> dict[str, float]:
    """Return the norm of this rank's share of each gate's gradient, for the gates that have one."""
    norms = {}
    for name, gate in gates.items():
        weight = parameters_of(gate.owner).get(gate.attribute)
        gradient = getattr(weight, "grad", None)
        if gradient is not None:
            norms[name] = float(torch.linalg.vector_norm(local_values(gradient).float()))
    return norms


def _is_unfilled_table(name: str, buffer: Tensor) -> bool:
    """Return whether a buffer has the name of a position table, and values that no such table has.

    A model computes these in `__init__`, and `to_empty` leaves them as whatever was in memory.
    """
    if buffer.numel() <= 1:
        return False
    if name == "inv_freq" and buffer.ndim == 1:
        return not _are_rotary_frequencies(buffer.float())
    if name == "position_ids" and buffer.numel() == buffer.shape[-1]:
        counts_up = (buffer.flatten().diff() == 1).all()
        return not counts_up
    return name in _CACHED_TABLES and not buffer.any()


def _are_rotary_frequencies(values: Tensor) -> bool:
    """Return whether the values fall from about 1 towards 0, as the frequencies of a rotary embedding do."""
    share_falling = (values[1:] <= values[:-1]).float().mean()
    falls = share_falling > 0.75 and values[-1] < values[0]
    return bool(falls and 1e-4 < values[0] < 10 and values.min() >= 0)


def _depends_on_mode(module: nn.Module) -> bool:
    """Return whether the module has dropout, batch statistics or activation checkpointing."""
    if isinstance(module, nn.Dropout) and module.p > 0:
        return True
    attributes = vars(module)
    for name, value in attributes.items():
        is_dropout_rate = "drop" in name and type(value) is float
        if is_dropout_rate and value != 0:
            return True
    return bool(attributes.get("track_running_stats") or attributes.get("gradient_checkpointing"))
