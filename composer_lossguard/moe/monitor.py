"""`moe_monitor`: measures how an MoE model's routers spread their tokens, and notices when one collapses."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from composer import Callback, Logger, State
from torch import Tensor

from composer_lossguard.libraries.algorithms import MoEMonitorAlgorithm, has_balancer
from composer_lossguard.libraries.composer import composer_model, on_failure
from composer_lossguard.libraries.ranks import ranks_of
from composer_lossguard.libraries.stores import open_reporter
from composer_lossguard.libraries.torch import is_compiled, outside_dispatch_modes
from composer_lossguard.moe.padding import mask_for, real_tokens
from composer_lossguard.moe.routers import Router, Routing, find_routers
from composer_lossguard.options.refusals import Setup, require_allowed
from composer_lossguard.options.sections import MonitorOptions
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.reporting.reporter import IncidentCounts, IncidentReporter
from composer_lossguard.reporting.stored_state import Stored, StoredState
from composer_lossguard.utils.patching import Patches

_PREFIX = "moe"
# With fewer assignments per expert than this, chance alone concentrates the load.
_MIN_ASSIGNMENTS = 4


@dataclass(frozen=True)
class Load:
    """How many tokens each expert of one layer got."""

    counts: Sequence[int]
    top_k: int

    @property
    def max_load(self) -> float:
        return max(self.counts) * len(self.counts) / sum(self.counts)

    @property
    def dead_experts(self) -> int:
        return sum(count == 0 for count in self.counts)

    @property
    def experts_in_effect(self) -> float:
        """How many equally loaded experts would have the same entropy."""
        total = sum(self.counts)
        return math.exp(-sum(count / total * math.log(count / total) for count in self.counts if count))

    @property
    def entropy(self) -> float:
        """1 for an even load, 0 when one expert gets everything."""
        return math.log(self.experts_in_effect) / math.log(len(self.counts)) if len(self.counts) > 1 else 1.0

    def is_concentrated(self, threshold: float) -> bool:
        experts, assignments = len(self.counts), sum(self.counts)
        if experts <= self.top_k or assignments < _MIN_ASSIGNMENTS * experts:
            return False
        # Each token goes to top_k experts whatever the router does. Only the others are its choice.
        return self.experts_in_effect - self.top_k <= threshold * (experts - self.top_k)


@dataclass
class Streaks(Stored):
    """The monitor's part of a checkpoint."""

    streaks: dict[str, int] = field(default_factory=dict)
    """For each layer, how many measurements in a row were concentrated."""


def _advice(state: State, router: Router) -> str:
    """Return what to do about a collapsed router, or nothing where the general advice holds: to add the balancer."""
    if router.is_frozen:
        return "Its gate is frozen, so nothing can balance it: if that matters, train the gate with moe_balancer."
    if has_balancer(state):
        return "moe_balancer has not kept up with this router: to hold its logits down, set loss.router_zloss."
    return ""


class RouterMonitor(Callback):
    """Counts the choices of every router on one step in `interval`."""

    _reporter: IncidentReporter

    def __init__(self, options: MonitorOptions, state: State, shared: Callable[[], IncidentReporter | None]) -> None:
        """`shared` gives `loss_guard`'s reporter, if the run has one."""
        self._options, self._ranks, self._shared_reporter = options, ranks_of(state), shared
        self._own_reporter: IncidentReporter | None = None
        self._routers: list[Router] = []
        self._counts: list[Tensor] = []
        self._real_tokens: Tensor | None = None
        self._hooks, self.streaks, self._records = Patches(), Streaks(), IncidentCounts()
        stored = StoredState("moe_monitor", {"routers": self.streaks, "records": self._records})
        MoEMonitorAlgorithm({}, stored).inject(state)
        on_failure(state, self._fit_failed)

    def fit_start(self, state: State, logger: Logger) -> None:
        if (reporter := self._shared_reporter()) is None:
            reporter = self._own_reporter or open_reporter(
                state, logger, self._ranks, self._options.folder, self._records
            )
            self._own_reporter = reporter
            reporter.begin_fit()
        self._reporter, self._routers = reporter, find_routers(composer_model(state))
        if not self._routers:
            reporter.note("moe_monitor found no router that it knows in this model, so it has nothing to log")
        require_allowed(Setup(["moe_monitor"], has_routers=bool(self._routers), is_compiled=is_compiled(state.model)))

    def before_train_batch(self, state: State, logger: Logger) -> None:
        """A step that is run again is counted once."""
        routers = self._routers if (int(state.timestamp.batch) + 1) % self._options.interval == 0 else []
        self._counts = [torch.zeros(x.experts, dtype=torch.int64, device=self._ranks.device) for x in routers]

    def before_forward(self, state: State, logger: Logger) -> None:
        self._hooks.close()
        if self._counts:
            self._real_tokens = real_tokens(state.batch, composer_model(state))
            for router, counts in zip(self._routers, self._counts, strict=True):
                router.watch(self._hooks, partial(self._count, counts, router.top_k))

    def after_forward(self, state: State, logger: Logger) -> None:
        """So that a pass which activation checkpointing recomputes is not counted."""
        self._hooks.close()

    def fit_end(self, state: State, logger: Logger) -> None:
        if self._own_reporter:
            self._own_reporter.end("finished")

    def _fit_failed(self, error: BaseException) -> None:
        self._hooks.close()
        if self._own_reporter:
            self._own_reporter.fail(error)

    def close(self, state: State, logger: Logger) -> None:
        self._hooks.close()
        if self._own_reporter:
            self._own_reporter.close()

    def _count(self, counts: Tensor, top_k: int, routing: Routing) -> None:
        with outside_dispatch_modes(), torch.no_grad():
            choices = routing.choices
            if choices is None:
                choices = routing.logits.topk(top_k).indices
            # A choice among NaNs says nothing about the router.
            is_counted = mask_for(routing.logits, self._real_tokens) & routing.logits.isfinite().all(-1)
            counts.index_add_(0, choices.flatten(), is_counted.long().repeat_interleave(top_k))

    def batch_end(self, state: State, logger: Logger) -> None:
        if not self._counts:
            return
        batch = int(state.timestamp.batch) - 1
        totals, self._counts = self._ranks.sum_in_place(torch.cat(self._counts)), []
        layers = zip(self._routers, totals.cpu().split([router.experts for router in self._routers]), strict=True)
        loads = {router.name: Load(counts.tolist(), router.top_k) for router, counts in layers if counts.any()}
        if loads:
            self._log(loads)
            self._reporter.measure(batch, "expert_load", {name: load.max_load for name, load in loads.items()})
            self._watch_for_collapse(loads, batch, state)

    def _log(self, loads: dict[str, Load]) -> None:
        metrics = {}
        for figure, worst in (("max_load", max), ("dead_experts", max), ("entropy", min)):
            by_layer = {f"{_PREFIX}/{name}/{figure}": getattr(load, figure) for name, load in loads.items()}
            metrics[f"{_PREFIX}/{figure}"] = worst(by_layer.values())
            if self._options.per_layer:
                metrics.update(by_layer)
        self._reporter.metrics(metrics)

    def _watch_for_collapse(self, loads: dict[str, Load], batch: int, state: State) -> None:
        options, streaks = self._options, self.streaks.streaks
        for name, load in loads.items():
            streaks[name] = streaks.get(name, 0) + 1 if load.is_concentrated(options.collapse_threshold) else 0
        collapsed = [name for name in loads if streaks[name] == options.patience]
        if not collapsed:
            return
        first = loads[collapsed[0]]
        text = (
            f"the router {collapsed[0]!r} has used about {first.experts_in_effect:.1f} of its {len(first.counts)} "
            f"experts for {options.patience} measurements in a row"
            + (f", and {len(collapsed) - 1} more layers are as bad" if collapsed[1:] else "")
        )
        details = [
            {"layer": name, **{key: getattr(loads[name], key) for key in ("max_load", "dead_experts", "entropy")}}
            for name in collapsed
        ]
        router = next(router for router in self._routers if router.name == collapsed[0])
        advice = _advice(state, router)
        self._reporter.incident(Incident(Cause.ROUTER_COLLAPSE, text, details=details, batch=batch, advice=advice))
