"""`moe_monitor`: measures how an MoE model's routers spread their tokens, and notices when one collapses."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from composer import Callback, Logger, State
from torch import Tensor, nn

from composer_lossguard.libraries.algorithms import MoEMonitorAlgorithm, has_balancer
from composer_lossguard.libraries.composer import composer_model, on_failure
from composer_lossguard.libraries.ranks import ranks_of
from composer_lossguard.libraries.stores import open_reporter
from composer_lossguard.libraries.torch import is_compiled
from composer_lossguard.moe.blocks import Gate, find_blocks
from composer_lossguard.moe.padding import is_counted
from composer_lossguard.moe.routers import RouterWatch, Routing
from composer_lossguard.options.refusals import Setup, require_allowed
from composer_lossguard.options.sections import MonitorOptions
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.console import Notices
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.reporting.reporter import IncidentCounts, IncidentReporter
from composer_lossguard.reporting.stored_state import Stored, StoredState
from composer_lossguard.step.containment import Containment
from composer_lossguard.utils.patching import Patches

_PREFIX = "moe"
# The figures of a Load that are logged, each with the function that picks the worst layer's.
_FIGURES = {"max_load": max, "dead_experts": max, "entropy": min}
# With fewer assignments per expert than this, chance alone concentrates the load.
_MIN_ASSIGNMENTS = 4


@dataclass(frozen=True)
class Load:
    """How many tokens each expert of one layer got."""

    counts: Sequence[int]
    top_k: int

    @property
    def max_load(self) -> float:
        """The busiest expert's tokens, as a multiple of an even share."""
        return max(self.counts) * len(self.counts) / sum(self.counts)

    @property
    def dead_experts(self) -> int:
        """The number of experts that got no token."""
        return self.counts.count(0)

    @property
    def experts_in_effect(self) -> float:
        """The number of equally loaded experts that would have the same entropy."""
        total = sum(self.counts)
        shares = [count / total for count in self.counts if count]
        entropy = -sum(share * math.log(share) for share in shares)
        return math.exp(entropy)

    @property
    def entropy(self) -> float:
        """The normalised entropy: 1 for an even load, and 0 when one expert gets everything."""
        experts = len(self.counts)
        if experts <= 1:
            return 1.0
        return math.log(self.experts_in_effect) / math.log(experts)

    def is_concentrated(self, threshold: float) -> bool:
        """Return whether the router uses no more than this share of the experts that it could use beyond `top_k`."""
        experts = len(self.counts)
        assignments = sum(self.counts)
        if experts <= self.top_k or assignments < _MIN_ASSIGNMENTS * experts:
            return False
        # Each token goes to top_k experts whatever the router does. Only the others are its choice.
        return self.experts_in_effect - self.top_k <= threshold * (experts - self.top_k)


@dataclass
class Streaks(Stored):
    """The monitor's part of a checkpoint."""

    streaks: dict[str, int] = field(default_factory=dict)
    """For each layer, how many measurements in a row were concentrated."""


def _advice(state: State, gate: Gate) -> str:
    """Return what to do about a collapsed router, or "" to use the general advice, which is the balancer."""
    if gate.is_frozen:
        return "Its gate is frozen, so nothing can balance it: if that matters, train the gate with moe_balancer."
    if has_balancer(state):
        return "moe_balancer has not kept up with this router: to hold its logits down, set loss.router_zloss."
    return ""


class RouterMonitor(Callback):
    """Counts the choices of every router on one step in `interval`."""

    _reporter: IncidentReporter

    def __init__(self, options: MonitorOptions, state: State, shared: Callable[[], IncidentReporter | None]) -> None:
        """Set the monitor up. `shared` returns `loss_guard`'s reporter, or None in a run without the guard."""
        self._options = options
        self._ranks = ranks_of(state)
        self._containment = Containment("moe_monitor", self._ranks, Notices(self._ranks.rank))
        self._shared_reporter = shared
        self._own_reporter: IncidentReporter | None = None
        self._gates: list[Gate] = []
        self._watch: RouterWatch | None = None
        self._has_watched = False
        self._has_told_problem = False
        self._counts: dict[Gate, Tensor] = {}
        """The tokens that each expert of each gate has got in this step, and then all tokens. Empty if not measured."""
        self._hooks = Patches()

        self.streaks = Streaks()
        self._records = IncidentCounts()
        stored = StoredState("moe_monitor", {"routers": self.streaks, "records": self._records})
        MoEMonitorAlgorithm({}, stored).inject(state)
        on_failure(state, self._fit_failed)

    def fit_start(self, state: State, logger: Logger) -> None:
        self._reporter = self._reporter_for_fit(state, logger)
        self._watch = self._containment.build(partial(self._build_watch, composer_model(state)))
        self._has_watched = False
        require_allowed(Setup(["moe_monitor"], has_routers=bool(self._gates), is_compiled=is_compiled(state.model)))

    def _build_watch(self, model: nn.Module) -> RouterWatch:
        blocks = find_blocks(model)
        self._gates = [gate for block in blocks for gate in block.gates]
        return RouterWatch(model, blocks, self._count, self._containment.call)

    def before_train_batch(self, state: State, logger: Logger) -> None:
        """Start the counts from zero if this step is measured. So a step that is run again is counted once."""
        self._counts = {}
        is_measured = (int(state.timestamp.batch) + 1) % self._options.interval == 0
        if is_measured and self._containment.is_on:
            for gate in self._gates:
                self._counts[gate] = torch.zeros(gate.experts + 1, dtype=torch.int64, device=self._ranks.device)

    def before_forward(self, state: State, logger: Logger) -> None:
        """Hook the routers, if this step is measured. The first pass is watched in any case, to confirm them."""
        self._hooks.close()
        if self._watch is not None and (self._counts or not self._has_watched):
            self._containment.call(self._start_watch, self._watch, state)

    def _start_watch(self, watch: RouterWatch, state: State) -> None:
        watch.install(self._hooks)
        watch.start(state.batch)
        self._hooks.callback(watch.stop)

    def after_forward(self, state: State, logger: Logger) -> None:
        """Remove the hooks, so that a pass which activation checkpointing recomputes is not counted."""
        if self._watch is None or not self._watch.is_on:
            return
        self._hooks.close()
        self._has_watched = True
        if not self._has_told_problem:
            self._containment.call(self._tell_problem, self._watch)

    def _tell_problem(self, watch: RouterWatch) -> None:
        problem = watch.problem()
        if problem is not None:
            self._has_told_problem = True
            self._reporter.note(f"moe_monitor {problem}")

    def batch_end(self, state: State, logger: Logger) -> None:
        """Log the loads of a measured step, and report the routers that have collapsed."""
        if not self._counts:
            return
        loads = self._reduce_loads()
        if loads:
            self._containment.call(self._report, loads, state)

    def _report(self, loads: dict[str, Load], state: State) -> None:
        batch = int(state.timestamp.batch) - 1
        self._log(loads)
        self._reporter.measure(batch, "expert_load", {name: load.max_load for name, load in loads.items()})
        was_collapsed = [name for name, streak in self.streaks.streaks.items() if streak >= self._options.patience]
        collapsed = self._update_streaks(loads)
        ended = {name: loads[name].max_load for name in was_collapsed if self.streaks.streaks[name] == 0}
        if ended:
            self._reporter.measure(batch, "collapse_ended", ended)
        if collapsed:
            self._reporter.incident(self._collapse_incident(collapsed, batch, state))

    def fit_end(self, state: State, logger: Logger) -> None:
        if self._own_reporter:
            self._own_reporter.end("finished")

    def close(self, state: State, logger: Logger) -> None:
        self._hooks.close()
        if self._own_reporter:
            self._own_reporter.close()

    def _fit_failed(self, error: BaseException) -> None:
        self._hooks.close()
        if self._own_reporter:
            self._own_reporter.fail(error)

    def _reporter_for_fit(self, state: State, logger: Logger) -> IncidentReporter:
        """Return `loss_guard`'s reporter. In a run without one, begin the fit on a reporter of the monitor's own."""
        shared_reporter = self._shared_reporter()
        if shared_reporter is not None:
            return shared_reporter
        if self._own_reporter is None:
            self._own_reporter = open_reporter(state, logger, self._ranks, self._options.folder, self._records)
        self._own_reporter.begin_fit()
        return self._own_reporter

    @torch.no_grad()
    def _count(self, routing: Routing) -> None:
        """Add one call of a router to its counts, if this step is measured."""
        counts = self._counts.get(routing.gate)
        if counts is None:
            return
        ones = is_counted(routing.scores, routing.is_real).long()
        counts.index_add_(0, routing.choices.flatten(), ones[:, None].expand(routing.choices.shape).flatten())
        counts[-1] += ones.sum()

    def _reduce_loads(self) -> dict[str, Load]:
        """All-reduce this step's counts and clear them. Return the load of each router that got any token."""
        has_failed = torch.full((1,), int(self._containment.own_error is not None), device=self._ranks.device)
        all_counts = self._ranks.sum_in_place(torch.cat([has_failed, *self._counts.values()])).cpu()
        self._counts = {}
        failures, totals = all_counts.tensor_split([1])
        if failures.item():
            self._containment.agree()
            return {}

        sizes = [gate.experts + 1 for gate in self._gates]
        counted = {}
        for gate, total in zip(self._gates, totals.split(sizes), strict=True):
            *counts, tokens = total.tolist()
            if tokens:
                counted[gate] = Load(counts, top_k=round(sum(counts) / tokens))

        # A layer may have a gate for each task, or for each kind of token.
        gates_in_layer = Counter(gate.router_name for gate in counted)
        loads = {}
        for gate, load in counted.items():
            is_alone = gates_in_layer[gate.router_name] == 1
            loads[gate.router_name if is_alone else gate.short_name] = load
        return loads

    def _log(self, loads: dict[str, Load]) -> None:
        """Log each figure for the worst layer, and under `per_layer` for every layer."""
        metrics = {}
        for figure, worst in _FIGURES.items():
            by_layer = {f"{_PREFIX}/{name}/{figure}": getattr(load, figure) for name, load in loads.items()}
            metrics[f"{_PREFIX}/{figure}"] = worst(by_layer.values())
            if self._options.per_layer:
                metrics.update(by_layer)
        self._reporter.metrics(metrics)

    def _update_streaks(self, loads: dict[str, Load]) -> dict[str, Load]:
        """Extend or end each layer's streak, and return the loads of those whose streak has just reached `patience`."""
        streaks = self.streaks.streaks
        collapsed = {}
        for name, load in loads.items():
            if load.is_concentrated(self._options.collapse_threshold):
                streaks[name] = streaks.get(name, 0) + 1
            else:
                streaks[name] = 0
            if streaks[name] == self._options.patience:
                collapsed[name] = load
        return collapsed

    def _collapse_incident(self, collapsed: dict[str, Load], batch: int, state: State) -> Incident:
        """Return one incident for all the collapsed layers. Its text and its advice are about the first."""
        first_name, first_load = next(iter(collapsed.items()))
        text = (
            f"the router {first_name!r} has used about {first_load.experts_in_effect:.1f} of its "
            f"{len(first_load.counts)} experts for {self._options.patience} measurements in a row"
        )
        if len(collapsed) > 1:
            text += f", and {len(collapsed) - 1} more layers are as bad"

        details = []
        for name, load in collapsed.items():
            figures = {figure: getattr(load, figure) for figure in _FIGURES}
            details.append({"layer": name, **figures})
        first_gate = next(gate for gate in self._gates if first_name in (gate.router_name, gate.short_name))
        advice = _advice(state, first_gate)
        return Incident(Cause.ROUTER_COLLAPSE, text, details=details, batch=batch, advice=advice)
