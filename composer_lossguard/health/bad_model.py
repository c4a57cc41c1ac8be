"""`bad_model`: a model that trains, but is not the one that its config and its loss describe."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from composer_lossguard.health.base import Monitor, MonitoredRun, TakenStep
from composer_lossguard.health.setup_rules import Mistake
from composer_lossguard.libraries.torch import clean_name
from composer_lossguard.libraries.transformers import untied_heads
from composer_lossguard.moe.routers import find_routers
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.utils.tensors import local_values

# The step at which the loss terms and the routers' gradients are judged.
_JUDGED_AT = 10
_STEPS_IN_EVAL_MODE = 3
# A gradient below this share of the whole model's is rounding error.
_NO_GRADIENT = 1e-6
_CACHED_TABLES = ("cos_cached", "freqs_cis", "pe")


def _is_wrong_table(name: str, table: Tensor) -> bool:
    """For buffers that a model computes in `__init__`, and that `to_empty` leaves as whatever was in memory."""
    if name == "inv_freq" and table.ndim == 1 and len(table) > 1:  # they fall from about 1 towards 0
        values = table.float()
        falls = values[1:].le(values[:-1]).float().mean() > 0.75 and values[-1] < values[0]
        return not (falls and 1e-4 < values[0] < 10 and values.min() >= 0)
    if name == "position_ids" and table.numel() > 1 and table.numel() == table.shape[-1]:
        return bool((table.flatten().diff() != 1).any())
    return name in _CACHED_TABLES and table.numel() > 1 and not table.any()


def _depends_on_mode(module: nn.Module) -> bool:
    rates = (value for name, value in vars(module).items() if "drop" in name and type(value) is float)
    has_dropout = any(rates) or (isinstance(module, nn.Dropout) and module.p > 0)
    return has_dropout or bool(vars(module).get("track_running_stats") or vars(module).get("gradient_checkpointing"))


class BadModel(Monitor):
    """Each rank looks at its own model, and a mistake that any of them finds is reported."""

    cause = Cause.BAD_MODEL
    section = "bad_model"

    def __init__(self, run: MonitoredRun, memory: Any) -> None:
        super().__init__(run, memory)
        self._model = run.train_state.model
        self._routers = find_routers(self._model)
        self._steps_in_eval_mode = 0
        self._detached: dict[str, list[float]] | None = None

    def after_step(self, step: TakenStep) -> Iterator[Incident]:
        self._steps_in_eval_mode = 0 if step.was_in_train_mode else self._steps_in_eval_mode + 1
        if step.count <= _JUDGED_AT:
            earlier = {x: [] for x in step.detached_terms} if self._detached is None else self._detached
            self._detached = {x: [*earlier[x], step.terms.get(x, 0)] for x in earlier if x in step.detached_terms}
        found: list[Mistake] = []
        if step.count == 1:  # and not before it, since a first forward pass may fill a table
            found += self._from_any_rank([*self._untied(), *self._wrong_tables()])
        elif step.count == _JUDGED_AT:
            found += [*self._terms_without_gradient(), *self._untrainable_routers(step.grad_norm)]
        is_in_eval_mode = self._steps_in_eval_mode >= _STEPS_IN_EVAL_MODE
        if step.is_due and step.count > 1 and self.run.ranks.total(is_in_eval_mode):
            found += self._from_any_rank([*self._eval_mode()])
        yield from map(self.incident, found)

    def _from_any_rank(self, own: list[Mistake]) -> list[Mistake]:
        return list(dict.fromkeys(mistake for mistakes in self.run.ranks.gather(own) for mistake in mistakes))

    def _untied(self) -> Iterator[Mistake]:
        for name in map(clean_name, untied_heads(self._model)):
            if not self.run.ignores(name):
                yield Mistake(
                    "untied weights",
                    f"the config ties {name!r} to the embedding, but they are two tensors, and an export keeps one",
                    "Call tie_weights() after the last change to the model, or set tie_word_embeddings: false.",
                )

    def _wrong_tables(self) -> Iterator[Mistake]:
        for path, table in self._model.named_buffers():
            name = clean_name(path)
            if not self.run.ignores(name) and _is_wrong_table(name.rpartition(".")[2], local_values(table)):
                yield Mistake(
                    "position table",
                    f"the position table {name!r} was never filled, so the model cannot tell where a token is",
                    "Compute it again after the model leaves the meta device, or set model.init_device: cpu.",
                )

    def _eval_mode(self) -> Iterator[Mistake]:
        if any(map(_depends_on_mode, self._model.modules())):
            yield Mistake(
                "eval mode",
                "the model is being trained in eval mode, which switches off dropout, batch statistics and "
                "activation checkpointing",
                "Call model.train() in the callback that calls model.eval().",
            )

    def _terms_without_gradient(self) -> Iterator[Mistake]:
        # A constant, such as the 0 of a loss that is switched off, needs no gradient.
        varying = {name for name, values in (self._detached or {}).items() if len(set(values)) > len(values) / 2}
        for name in sorted(set.intersection(*self.run.ranks.gather(varying))):
            if not self.run.ignores(name):
                yield Mistake(
                    "term without gradient",
                    f"the loss term {name!r} is added to the total but carries no gradient, so it trains nothing",
                    "Look for .item(), .detach() or torch.no_grad() where it is computed.",
                )

    def _untrainable_routers(self, grad_norm: float) -> Iterator[Mistake]:
        """Only a loss term of the router's own can train one whose single expert weight is normalised to 1."""
        gates = {
            router.gate_name: router.gate
            for router in self._routers
            if router.top_k == 1 and router.normalizes_weights and not self.run.ignores(router.gate_name)
        }
        gradients = {name: getattr(getattr(gate, "weight", None), "grad", None) for name, gate in gates.items()}
        if not gates:
            return
        local = {name: local_values(x).float() for name, x in gradients.items() if x is not None}
        norms = self.run.ranks.gather({name: float(torch.linalg.vector_norm(x)) for name, x in local.items()})
        for name in gates:
            if (shares := [x[name] for x in norms if name in x]) and max(shares) <= _NO_GRADIENT * grad_norm:
                yield Mistake(
                    "untrainable router",
                    f"the router {name!r} gets no gradient: it picks one expert, whose weight is normalised to 1",
                    "Choose two or more experts, or turn the normalisation of expert weights off.",
                )
