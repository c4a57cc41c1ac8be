"""Keeps experts evenly loaded without a loss term, by a bias on each router's choice of experts."""

from functools import partial
from typing import Any

import torch
from composer import Callback, Logger, State
from torch import Tensor

from composer_lossguard.errors import SetupError
from composer_lossguard.hosts.algorithms import MoEBalancerAlgorithm, expert_biases
from composer_lossguard.hosts.composer import composer_model
from composer_lossguard.hosts.ranks import ranks_of
from composer_lossguard.hosts.savers import has_just_exported, loaded_path
from composer_lossguard.hosts.torch import is_compiled, outside_dispatch_modes
from composer_lossguard.moe import quantiles
from composer_lossguard.moe.biased_choice import BiasedChoice
from composer_lossguard.moe.routers import Router, find_routers, real_tokens, tokens_to_count
from composer_lossguard.options.sections import BalancerOptions
from composer_lossguard.reporting.stored_state import StoredState
from composer_lossguard.step.setup import run_length
from composer_lossguard.step.state_copy import Table, write_in_place
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.text import say

# The bias fades over this share of the release. In the rest the model settles without it.
_FADING_SHARE = 2 / 3


class ExpertBias:
    """The bias of every layer, in float32 and outside the model, and this step's margins.

    It is a `Part` of snapshots and a section of checkpoints. Restoring either also discards the step's margins.
    """

    def __init__(self, routers: list[Router], device: torch.device) -> None:
        self._sizes = {router.name: router.experts for router in routers}
        self.values = torch.zeros(sum(self._sizes.values()), device=device, dtype=torch.float32)
        self.margins = torch.zeros((len(self.values), quantiles.BINS), device=device, dtype=torch.int32)
        self.strength = 1.0
        """The share of the bias that is applied. It falls to 0 in the release."""
        self.is_loaded = False

    def by_layer(self, tensor: Tensor) -> dict[str, Tensor]:
        return dict(zip(self._sizes, tensor.split([*self._sizes.values()]), strict=True))

    def update(self, rate: float) -> Tensor:
        """Moves the bias towards balance, and gives the load of the busiest expert as a multiple of its share."""
        sizes = {*self._sizes.values()}
        # Layers of one size, which is nearly always all of them, are done at once.
        stacks = [self.margins.view(-1, *sizes, quantiles.BINS)] if len(sizes) == 1 else []
        stacks = stacks or [margins[None] for margins in self.by_layer(self.margins).values()]
        if rate:
            self.values += rate * torch.cat([quantiles.shift_to_balance(x).flatten() for x in stacks])
        loads = [quantiles.loads(x).float() for x in stacks]
        return torch.cat([x.amax(-1) / x.mean(-1).clamp(min=1e-9) for x in loads]).max()

    def read(self) -> Table:
        return {"values": self.values, "margins": self.margins}

    def write(self, saved: Table) -> None:
        write_in_place(self.read(), saved)

    def state_dict(self) -> dict[str, Any]:
        layers = {name: values.tolist() for name, values in self.by_layer(self.values).items()}
        return {"layers": layers, "strength": self.strength}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if {name: len(values) for name, values in state["layers"].items()} != self._sizes:
            raise SetupError("the checkpoint's moe_balancer state is for other routers than this model has")
        self.values.copy_(torch.tensor([x for name in self._sizes for x in state["layers"][name]]))
        self.margins.zero_()
        self.strength, self.is_loaded = state["strength"], True


class BiasUse:
    """A section of `loss_guard`'s state, by which it can tell a run that was resumed without its balancer."""

    def __init__(self, state: State) -> None:
        self._state, self.was_in_use = state, False

    def state_dict(self) -> dict[str, Any]:
        return {"is_in_use": any(bias.strength for bias in expert_biases(self._state))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.was_in_use |= state["is_in_use"]


class Balancer(Callback):
    """What `moe_balancer` holds for the life of one Trainer."""

    def __init__(self, options: BalancerOptions, state: State) -> None:
        self._options, self._state, self._ranks = options, state, ranks_of(state)
        self._model = composer_model(state)
        routers = [router for router in find_routers(self._model) if router.experts > router.top_k]
        if not routers:
            raise SetupError(
                "moe_balancer found no router that chooses among experts in this model. It knows MegaBlocks, "
                "torch_dmoe, Mixtral and Qwen2-MoE"
            )
        self.bias = bias = ExpertBias(routers, self._ranks.device)
        self._hooks, self._fit_hooks = Patches(), Patches()
        self._is_counting = self._has_stepped = self._has_warned = False
        self._real_tokens: Tensor | None = None
        values, margins = bias.by_layer(bias.values), bias.by_layer(bias.margins)
        for router in routers:
            choose = partial(self._choose, router.top_k, values[router.name], margins[router.name])
            BiasedChoice(router, choose, self._hooks)
        MoEBalancerAlgorithm({}, StoredState("moe_balancer", {"bias": bias}), bias).inject(state)

    def after_load(self, state: State, logger: Logger) -> None:
        if self.bias.is_loaded and not int(state.timestamp.batch) and not self.bias.strength:
            self.bias.values.zero_()  # a new run, from weights that had given their bias up
        if (loaded := loaded_path(state)) and not self.bias.is_loaded and self._ranks.rank == 0:
            say(
                f"{loaded} brought no expert bias, so moe_balancer starts from 0. If it was saved while a bias "
                "was in use, load it whole: load_weights_only leaves the bias out"
            )

    def eval_start(self, state: State, logger: Logger) -> None:
        if is_compiled(state.model):
            raise SetupError("moe_balancer cannot steer routers inside torch.compile. Remove one of the two")

    def fit_start(self, state: State, logger: Logger) -> None:
        self.eval_start(state, logger)
        self._fit_hooks.close()
        for optimizer in state.optimizers:  # a step that the guard or the fp16 scaler skips never gets there
            self._fit_hooks.hook(optimizer.register_step_post_hook(self._note_update))
        self._follow_release()

    def _note_update(self, *_: Any) -> None:
        self._has_stepped = True

    def before_train_batch(self, state: State, logger: Logger) -> None:
        """A step that is run again is counted once."""
        self.bias.margins.zero_()

    def before_forward(self, state: State, logger: Logger) -> None:
        self._is_counting, self._real_tokens = True, real_tokens(state.batch, self._model)

    def after_forward(self, state: State, logger: Logger) -> None:
        """So that a pass which activation checkpointing recomputes is not counted."""
        self._is_counting = False

    def _choose(self, top_k: int, bias: Tensor, margins: Tensor, logits: Tensor) -> Tensor | None:
        biased = logits.float() + self.bias.strength * bias.to(logits.device)
        best = biased.topk(top_k + 1).indices
        if self._is_counting:
            with outside_dispatch_modes():
                quantiles.count_margins(margins, biased, best, tokens_to_count(biased, self._real_tokens))
        return best[:, :top_k].contiguous() if self.bias.strength else None

    def batch_end(self, state: State, logger: Logger) -> None:
        bias, self._is_counting = self.bias, False
        self._ranks.sum_in_place(bias.margins)
        max_load = bias.update(self._options.rate if self._has_stepped and bias.strength == 1 else 0)
        bias.margins.zero_()
        self._follow_release()
        # As tensors, so that only a logger that wants the numbers waits for the GPU.
        metrics: dict[str, Any] = {"lossguard/moe/max_bias": bias.strength * bias.values.abs().max()}
        metrics.update({"lossguard/moe/max_load": max_load} if self._has_stepped else {})
        logger.log_metrics(metrics)
        self._has_stepped = False

    def _follow_release(self) -> None:
        release, steps = self._options.release, run_length(self._state)
        # Composer's own figure moves only once an epoch in a run that is measured in epochs.
        elapsed = int(self._state.timestamp.batch) / steps if steps else float(self._state.get_elapsed_duration() or 0)
        faded = (elapsed - (1 - release)) / (_FADING_SHARE * release) if release else 0.0
        self.bias.strength = min(1.0, max(0.0, 1 - faded))

    def batch_start(self, state: State, logger: Logger) -> None:
        if not self._has_warned and has_just_exported(state):
            self.fit_end(state, logger)

    def fit_end(self, state: State, logger: Logger) -> None:
        """The weights leave the run, and the bias does not go with them."""
        if self.bias.strength and not self._has_warned and self._ranks.rank == 0:
            self._has_warned = True
            say(
                f"the weights of batch {int(state.timestamp.batch)} were trained with an expert bias that they "
                "do not hold, so without moe_balancer they choose other experts and do worse. Ship the weights from "
                "the end of a run whose moe_balancer.release is above 0"
            )

    def close(self, state: State, logger: Logger) -> None:
        self._fit_hooks.close()
        self._hooks.close()
