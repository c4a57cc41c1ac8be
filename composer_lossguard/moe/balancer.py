"""`moe_balancer`: keeps experts evenly loaded without a loss term, by shifting the routers' own weights.

After each step that is taken:

    gate.weight[expert] += shift[expert] * direction[expert]

quantiles.py finds the shifts, and gate_update.py limits them and gives the directions. The balance is in the weights
alone, so checkpoints, rollbacks, weight averages and exports have it without any help. fine_tune.py decides once
whether the routers are levelled at all.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from composer import Callback, Logger, State
from torch.optim import Optimizer

from composer_lossguard.errors import SetupError
from composer_lossguard.libraries import fsdp
from composer_lossguard.libraries.algorithms import MoEBalancerAlgorithm
from composer_lossguard.libraries.composer import composer_model, running_trainer, wrap_batch
from composer_lossguard.libraries.ranks import ranks_of
from composer_lossguard.libraries.torch import clean_name, is_compiled
from composer_lossguard.moe.blocks import Gate, find_blocks
from composer_lossguard.moe.fine_tune import is_fine_tune
from composer_lossguard.moe.gate_update import bias_directions
from composer_lossguard.moe.legacy_bias import LegacyBias
from composer_lossguard.moe.router_group import RouterGroup
from composer_lossguard.moe.routers import COMPILE_NOTICE, Router, RouterWatch, Routing
from composer_lossguard.moe.statistics import RoutingStatistics
from composer_lossguard.moe.trained_gates import Groups, groups_of
from composer_lossguard.options.refusals import Setup, require_allowed
from composer_lossguard.options.sections import BalancerOptions
from composer_lossguard.reporting.stored_state import Stored, StoredState
from composer_lossguard.step.setup import run_length
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.text import counted, say


@dataclass
class Decision(Stored):
    """What the balancer has made of the run. A resume keeps it, since by then any router looks trained."""

    is_fine_tune: bool | None = None
    """None until it is decided, which `force` makes needless."""


class Balancer(Callback):
    """Does the work of `moe_balancer` for one Trainer."""

    def __init__(self, options: BalancerOptions, state: State) -> None:
        self._options = options
        self._ranks = ranks_of(state)
        self._model = composer_model(state)
        self._blocks = find_blocks(self._model)
        require_allowed(Setup(["moe_balancer"], has_spare_experts=bool(self._blocks)))

        gates = [gate for block in self._blocks for gate in block.gates]
        self._first_gates = _first_with_same_weight(gates)
        """For each gate, the first one with its weight. Layers that share a weight are balanced together."""
        self._watch = RouterWatch(self._model, self._blocks, self._count)
        self._groups: list[RouterGroup] = []
        self._rows: dict[Gate, tuple[RoutingStatistics, int]] = {}
        """Where each router is counted. Until the ranks have agreed on a router, it has statistics of its own."""
        self._are_groups_final = False
        self._legacy_bias = LegacyBias(gates, self._ranks.device)
        self._decision = Decision()
        stored = StoredState("moe_balancer", {"bias": self._legacy_bias, "decision": self._decision})
        MoEBalancerAlgorithm({}, stored).inject(state)

        self._has_stepped = False
        self._metrics: dict[str, Any] = {}
        self._said: set[str] = set()

        self._optimizer_hooks = Patches()
        self._patches = Patches()
        wrap_batch(self._patches, running_trainer(state), self._run_batch)
        self._watch.install(self._patches)

    def fit_start(self, state: State, logger: Logger) -> None:
        fsdp.drop_gathered_weights(self._model)
        self._groups = []
        self._rows = {}
        self._are_groups_final = False
        if is_compiled(state.model) and self._should_say("compile"):
            say(f"moe_balancer {COMPILE_NOTICE}")
        self._optimizer_hooks.close()
        for optimizer in state.optimizers:
            self._optimizer_hooks.hook(optimizer.register_step_post_hook(self._note_optimizer_step))

    def _should_say(self, topic: str) -> bool:
        """Return True once for each topic, on rank 0."""
        is_new = topic not in self._said
        self._said.add(topic)
        return is_new and self._ranks.rank == 0

    def close(self, state: State, logger: Logger) -> None:
        self._optimizer_hooks.close()
        self._patches.close()
        self._legacy_bias.close()

    # Counting

    def before_train_batch(self, state: State, logger: Logger) -> None:
        """Start the sums again. This event comes with each attempt, so a step that is run twice is counted once."""
        for statistics in self._all_statistics():
            statistics.reset()

    def before_forward(self, state: State, logger: Logger) -> None:
        self._watch.start(state.batch)

    def _count(self, routing: Routing) -> None:
        gate = self._first_gates[routing.gate]
        if gate not in self._rows:
            self._rows[gate] = (RoutingStatistics(1, gate.experts, gate.width, self._ranks.device), 0)
        statistics, layer = self._rows[gate]
        with torch.no_grad(), torch.autocast(self._ranks.device.type, enabled=False):
            statistics.add(layer, routing)

    def after_forward(self, state: State, logger: Logger) -> None:
        self._watch.stop()
        for statistics in self._all_statistics():
            statistics.count_pending()

    def _all_statistics(self) -> set[RoutingStatistics]:
        return {statistics for statistics, _ in self._rows.values()}

    # Agreeing on the routers, between the first step's backward pass and its update

    def after_train_batch(self, state: State, logger: Logger) -> None:
        with self._ranks.inside_batch():
            if not self._are_groups_final:
                self._form_groups(self._agree_on_routers(), groups_of(*state.optimizers))
            if self._decision.is_fine_tune is None and not self._options.force:
                self._decide(state)
        for group in self._groups:
            group.before_update()

    def _agree_on_routers(self) -> dict[Gate, Router]:
        """Return the routers that any rank has confirmed and that have experts to spare, or refuse the model."""
        sightings = self._watch.sightings
        for other in self._ranks.gather(sightings):
            sightings.update(other)
        problem = self._watch.problem()
        if problem is not None:
            raise SetupError(f"moe_balancer {problem}")
        # A layer that only some batches reach joins when it has run.
        self._are_groups_final = self._watch.has_seen_every_block

        routers: dict[Gate, Router] = {}
        for gate, first_gate in self._first_gates.items():
            router = sightings.routers.get(gate.name)
            if router is not None and router.top_k < gate.experts:
                routers.setdefault(first_gate, router)
        require_allowed(Setup(["moe_balancer"], has_spare_experts=bool(routers)))
        return routers

    def _form_groups(self, routers: dict[Gate, Router], optimizer_groups: Groups) -> None:
        """Group the routers by their shape, and move what has been counted of each into its group."""
        if len(routers) == sum(len(group.gates) for group in self._groups):
            return
        pieces = {clean_name(piece.name): piece for piece in fsdp.pieces(self._model)}
        biases = {bias.name: bias for block in self._blocks for bias in block.biases}
        trained = self._trained_gates(list(routers), pieces, optimizer_groups)

        by_shape: dict[Any, dict[Gate, Router]] = defaultdict(dict)
        for gate, router in routers.items():
            by_shape[gate.experts, gate.width, router.bias_name is None][gate] = router
        self._groups = [RouterGroup(alike, trained, pieces, biases, self._ranks) for alike in by_shape.values()]

        for group in self._groups:
            for layer, gate in enumerate(group.gates):
                if gate in self._rows:
                    statistics, old_layer = self._rows[gate]
                    group.statistics.sums[layer] = statistics.sums[old_layer]
                self._rows[gate] = (group.statistics, layer)

    def _trained_gates(self, gates: list[Gate], pieces: dict[str, fsdp.Piece], optimizer_groups: Groups) -> set[Gate]:
        """Return the gates that the optimizer trains, and tell the user of the others."""
        trained = set()
        frozen = []
        for gate in gates:
            piece = pieces.get(gate.name)
            if piece is not None and piece.parameter.requires_grad and id(piece.parameter) in optimizer_groups:
                trained.add(gate)
            else:
                frozen.append(gate)
        if frozen and self._should_say("frozen"):
            say(
                f"moe_balancer leaves {counted(len(frozen), 'frozen gate')} alone, such as {frozen[0].short_name!r}. "
                "To balance those experts, have the optimizer train the gates too"
            )
        return trained

    def _decide(self, state: State) -> None:
        """Decide whether the run is a fine-tune. To be safe, one whose length is unknown counts as short."""
        stacks = [group.weights for group in self._groups if group.weights is not None]
        length = run_length(state)
        # A length in tokens or samples can be told once a batch has been counted.
        if not stacks or (length is None and state.timestamp.batch == 0):
            return
        optimizer_groups = groups_of(*state.optimizers)
        gate_groups = [optimizer_groups[id(piece.parameter)] for stack in stacks for piece in stack.pieces.values()]
        peak_lr = max(float(group.get("initial_lr", group.get("lr")) or 0) for group in gate_groups)
        steps_left = max(0, (length or 0) - int(state.timestamp.batch))
        weights = [weight for stack in stacks for weight in stack.gather()]
        self._decision.is_fine_tune = is_fine_tune(self._model, weights, peak_lr, steps_left, self._ranks)

    # Updating

    def _note_optimizer_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._has_stepped = True
        optimizer_groups = groups_of(optimizer)
        # After an fp16 overflow a fused optimizer is still called, and skips its update by this flag on the device.
        is_taken = getattr(optimizer, "found_inf", 0) == 0
        for group in self._groups:
            if group.weights is not None:
                group.statistics.add_learning_rates(group.weights.learning_rates(optimizer_groups), is_taken)

    def _run_batch(self, train_batch: Callable[..., Any], *args: Any) -> Any:
        """Run Composer's step, and then shift the gates.

        `loss_guard` wraps this method. So a step that it skips shifts nothing, and a rollback undoes the shift too.
        """
        self._has_stepped = False
        self._metrics = {"lossguard/moe/max_bias": 0.0}
        losses = train_batch(*args)
        for group in self._groups:
            if self._has_stepped:
                group.after_update()
            self._ranks.sum_in_place(group.statistics.sums)
        if self._has_stepped:
            self._update()
        return losses

    @torch.no_grad()
    def _update(self) -> None:
        # The metrics stay tensors, so that only a logger that wants the numbers waits for the GPU.
        load = torch.stack([group.statistics.max_load() for group in self._groups]).max()
        self._metrics["lossguard/moe/max_load"] = load
        if self._legacy_bias.is_pending:
            self._move_legacy_bias()
        if self._options.force or self._decision.is_fine_tune is False:
            largest_shifts = [group.level(self._options.rate) for group in self._groups]
            self._metrics["lossguard/moe/max_bias"] = torch.stack(largest_shifts).max()
        elif self._decision.is_fine_tune and self._should_say("fine-tune"):
            say(
                f"moe_balancer leaves the routers alone, at a load of {float(load):.1f}. They are already trained, and "
                "levelling them would cost loss that a run of this length and learning rate cannot make up. To level "
                "them all the same, set moe_balancer.force: true"
            )

    def _move_legacy_bias(self) -> None:
        """Move the bias of an older checkpoint into the weights. That keeps the routing, so it needs no limit."""
        for group in self._groups:
            if group.weights is not None:
                shifts = torch.zeros_like(group.statistics.biases)
                for layer in group.weights.pieces:
                    shifts[layer, :, 0] = self._legacy_bias.pop(group.gates[layer])
                group.weights.add_(shifts * bias_directions(group.statistics))

    def batch_end(self, state: State, logger: Logger) -> None:
        logger.log_metrics(self._metrics)


def _first_with_same_weight(gates: list[Gate]) -> dict[Gate, Gate]:
    first_by_weight: dict[int, Gate] = {}
    for gate in gates:
        first_by_weight.setdefault(id(gate.tensor), gate)
    return {gate: first_by_weight[id(gate.tensor)] for gate in gates}
