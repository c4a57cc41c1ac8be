"""`moe_balancer`: keeps experts evenly loaded without a loss term, by shifting the routers' own weights.

A gate's inputs have a large mean, so there is a direction `v` whose dot product with every token is about 1. Adding a
multiple of `v` to an expert's row of the gate therefore acts as a bias on its logit. After each step that is taken:

    gate.weight[expert] += rate * shift[expert] * v

The shift comes from quantiles.py, and `v` from statistics.py. There is no state but the weights, so checkpoints,
rollbacks, weight averages and exports are balanced without any help.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from composer import Callback, Logger, State
from torch import Tensor
from torch.optim import Optimizer

from composer_lossguard.libraries import fsdp
from composer_lossguard.libraries.algorithms import MoEBalancerAlgorithm
from composer_lossguard.libraries.composer import composer_model, running_trainer, wrap_batch
from composer_lossguard.libraries.ranks import ranks_of
from composer_lossguard.libraries.torch import clean_name, outside_dispatch_modes
from composer_lossguard.moe.legacy_bias import LegacyBias
from composer_lossguard.moe.padding import real_tokens
from composer_lossguard.moe.routers import Router, Routing, find_routers
from composer_lossguard.moe.statistics import RoutingStatistics
from composer_lossguard.options.refusals import Setup, require_allowed
from composer_lossguard.options.sections import BalancerOptions
from composer_lossguard.reporting.stored_state import StoredState
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.text import counted, say


class Balancer(Callback):
    """Does the work of `moe_balancer` for one Trainer. It is built before FSDP wraps the model."""

    def __init__(self, options: BalancerOptions, state: State) -> None:
        self._rate = options.rate
        self._ranks = ranks_of(state)
        self._model = composer_model(state)
        routers = [router for router in find_routers(self._model) if router.experts > router.top_k]
        require_allowed(Setup(["moe_balancer"], has_spare_experts=bool(routers)))

        names = {id(parameter): clean_name(name) for name, parameter in self._model.named_parameters()}
        self._weight_names = {router: names.get(id(router.gate.weight)) for router in routers}
        self._shards: dict[str | None, fsdp.Piece] = {}
        self._statistics = _group_by_shape(routers, self._ranks.device)
        self._legacy_bias = LegacyBias(routers, self._ranks.device)
        stored = StoredState("moe_balancer", {"bias": self._legacy_bias})
        MoEBalancerAlgorithm({}, stored).inject(state)

        self._is_counting = False
        self._step_rate: float | Tensor | None = None
        """The balancer's rate in this step: None until the optimizer has stepped, and 0 after an fp16 overflow."""
        self._metrics: dict[str, Any] = {}
        self._has_reported_frozen_gates = False

        self._optimizer_hooks = Patches()
        self._patches = Patches()
        wrap_batch(self._patches, running_trainer(state), self._run_batch)
        for statistics in self._statistics:
            for layer, router in enumerate(statistics.routers):
                router.watch(self._patches, partial(self._count, statistics, layer))

    def fit_start(self, state: State, logger: Logger) -> None:
        fsdp.drop_gathered_weights(self._model)
        self._shards = {clean_name(piece.name): piece for piece in fsdp.pieces(self._model)}
        self._optimizer_hooks.close()
        for optimizer in state.optimizers:
            self._optimizer_hooks.hook(optimizer.register_step_post_hook(self._note_optimizer_step))

    def close(self, state: State, logger: Logger) -> None:
        self._optimizer_hooks.close()
        self._patches.close()
        self._legacy_bias.close()

    # Counting

    def before_train_batch(self, state: State, logger: Logger) -> None:
        """Start the sums again. This event comes with each attempt, so a step that is run twice is counted once."""
        for statistics in self._statistics:
            statistics.reset()

    def before_forward(self, state: State, logger: Logger) -> None:
        is_real = real_tokens(state.batch, self._model)
        for statistics in self._statistics:
            statistics.begin_microbatch(is_real)
        self._is_counting = True

    @torch.compiler.disable
    def _count(self, statistics: RoutingStatistics, layer: int, routing: Routing) -> None:
        if not self._is_counting:
            return
        with outside_dispatch_modes(), torch.no_grad(), torch.autocast(routing.inputs.device.type, enabled=False):
            statistics.add(layer, routing)

    def after_forward(self, state: State, logger: Logger) -> None:
        """Stop counting, so that evaluations and recomputed forward passes are left out."""
        self._is_counting = False
        for statistics in self._statistics:
            statistics.count_pending()

    # Updating

    def _note_optimizer_step(self, optimizer: Optimizer, *_: Any) -> None:
        # After an fp16 overflow a fused optimizer is still called, and skips its update by this flag on the device.
        found_inf = getattr(optimizer, "found_inf", 0)
        self._step_rate = self._rate * (found_inf == 0)

    def _run_batch(self, train_batch: Callable[..., Any], *args: Any) -> Any:
        """Run Composer's step, and then shift the gates.

        `loss_guard` wraps this method. So a step that it skips shifts nothing, and a rollback undoes the shift too.
        """
        self._step_rate = None
        self._metrics = {"lossguard/moe/max_bias": 0.0}
        losses = train_batch(*args)
        for statistics in self._statistics:
            self._ranks.sum_in_place(statistics.sums)
        if self._step_rate is not None:
            self._update(self._step_rate)
        return losses

    def _update(self, rate: float | Tensor) -> None:
        largest_shifts = []
        frozen = []
        for statistics in self._statistics:
            shifts = rate * statistics.shifts()
            directions = statistics.bias_directions()
            for router, shift, direction in zip(statistics.routers, shifts, directions, strict=True):
                shard = self._shards.get(self._weight_names[router])
                if shard is not None and shard.parameter.requires_grad:
                    self._shift_router(router, shard, shift, direction)
                else:
                    shift.zero_()  # This is a view of `shifts`, so `max_bias` leaves the frozen gate out.
                    frozen.append(router)
            largest_shifts.append(shifts.abs().max())

        # These stay tensors, so that only a logger that wants the numbers waits for the GPU.
        loads = [statistics.max_load() for statistics in self._statistics]
        self._metrics["lossguard/moe/max_load"] = torch.stack(loads).max()
        self._metrics["lossguard/moe/max_bias"] = torch.stack(largest_shifts).max()
        self._report_frozen_gates(frozen)

    def _shift_router(self, router: Router, shard: fsdp.Piece, shift: Tensor, direction: Tensor) -> None:
        legacy_bias = self._legacy_bias.pop(router)
        if legacy_bias is not None:
            shift = shift + legacy_bias
        if router.selection_bias is not None:
            router.selection_bias.add_(shift)
        else:
            shard.add_(torch.outer(shift, direction))

    def _report_frozen_gates(self, frozen: list[Router]) -> None:
        if frozen and not self._has_reported_frozen_gates and self._ranks.rank == 0:
            self._has_reported_frozen_gates = True
            say(
                f"moe_balancer leaves {counted(len(frozen), 'frozen gate')} alone, such as {frozen[0].gate_name!r}. "
                "To balance those experts, train the gates too"
            )

    def batch_end(self, state: State, logger: Logger) -> None:
        logger.log_metrics(self._metrics)


def _group_by_shape(routers: list[Router], device: torch.device) -> list[RoutingStatistics]:
    """Return one set of sums for each kind of router. The models of every known family have only one kind."""
    groups = defaultdict(list)
    for router in routers:
        width = getattr(router.gate, "in_features", None) or router.gate.weight.shape[-1]
        groups[router.family, router.experts, router.top_k, width].append(router)
    return [RoutingStatistics(group, width, device) for (*_, width), group in groups.items()]
