"""Expert load and final loss with `moe_balancer`, an auxiliary loss, and neither: python -m benchmarks.balance TEXT"""

import argparse
import logging
import multiprocessing
import warnings
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from composer import Callback, Event, Logger, State, Trainer
from composer.algorithms import GradientClipping
from composer.optim import CosineAnnealingWithWarmupScheduler
from llmfoundry.models.mpt import MPTConfig, MPTForCausalLM

from benchmarks.text_model import Wrapped, two_sources
from composer_lossguard import MoEBalancer

STEPS = 400
ROWS = 32
LENGTH = 32
NONE = "No balancing"
AUX_LOSS = "Auxiliary loss"
BALANCER = "moe_balancer"
LATE = "moe_balancer from step 200"


@dataclass(frozen=True)
class Model:
    name: str
    experts: int
    top_k: int
    layers: int = 2
    width: int = 48
    lr: float = 0.01
    seeds: int = 3
    methods: tuple[str, ...] = (NONE, AUX_LOSS, BALANCER)


MODELS = [
    Model("Top-2 of 16", 16, 2, methods=(NONE, AUX_LOSS, BALANCER, LATE)),
    Model("Top-1 of 8", 8, 1),
    Model("Top-2 of 8, 6 layers of width 128", 8, 2, layers=6, width=128, lr=0.004, seeds=1),
]


@dataclass(frozen=True)
class Result:
    loads: list[float]
    """The busiest expert's, at each step."""
    shipped_load: float
    shipped_loss: float


def build(model: Model, vocabulary: int) -> Wrapped:
    ffn = {
        "ffn_type": "torch_dmoe",
        "mlp_type": "glu",
        "ffn_hidden_size": 32,
        "moe_jitter_eps": None,
        "moe_num_experts": model.experts,
        "moe_top_k": model.top_k,
        "moe_normalize_expert_weights": None,
        "uniform_expert_assignment": False,
    }
    config = MPTConfig(
        d_model=model.width,
        n_heads=2,
        n_layers=model.layers,
        max_seq_len=LENGTH,
        vocab_size=vocabulary,
        no_bias=True,
        attn_config={"attn_impl": "torch"},
        ffn_config=ffn,
    )
    return Wrapped(MPTForCausalLM(config))


class Load(Callback):
    """Records the busiest expert's load, from what the experts are given. It can add the usual auxiliary loss."""

    def __init__(self, net: Any, aux_weight: float = 0) -> None:
        self._aux_weight = aux_weight
        self._routed: list[Any] = []
        self.history: list[float] = []
        for block in net.model.transformer.blocks:
            block.ffn.experts.register_forward_pre_hook(lambda _, inputs: self._routed.append(inputs))

    def _loads(self) -> torch.Tensor:
        counts = [chosen.flatten().bincount(minlength=scores.shape[-1]) for _, scores, _, chosen in self._routed]
        by_layer = torch.stack(counts).float()
        return by_layer / by_layer.mean(-1, keepdim=True)

    def busiest(self) -> float:
        return float(self._loads().max())

    def after_loss(self, state: State, logger: Logger) -> None:
        if self._aux_weight:
            mean_scores = torch.stack([scores.mean(0) for _, scores, _, _ in self._routed])
            state.loss = state.loss + self._aux_weight * (self._loads() * mean_scores).sum(-1).mean()
        self.history.append(self.busiest())
        self._routed.clear()


class LateBalancer(MoEBalancer):
    """Acts as if it had been added at a resume: until then it counts nothing, and so shifts nothing."""

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        if event is not Event.BEFORE_FORWARD or int(state.timestamp.batch) >= STEPS // 2:
            super().run_event(event, state, logger)


def train(path: Path, model: Model, method: str, seed: int) -> Result:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    text = two_sources(path, LENGTH)
    net = build(model, text.size)
    load = Load(net, aux_weight=0.01 if method == AUX_LOSS else 0)
    balancers = {BALANCER: [MoEBalancer()], LATE: [LateBalancer()]}
    trainer = Trainer(
        model=net,
        train_dataloader=text.batches(STEPS, ROWS, seed),
        max_duration=f"{STEPS}ba",
        device_train_microbatch_size=ROWS,
        optimizers=torch.optim.AdamW(net.parameters(), model.lr, betas=(0.9, 0.95), weight_decay=0),
        schedulers=CosineAnnealingWithWarmupScheduler("40ba", alpha_f=0.1),
        algorithms=[GradientClipping("norm", 1.0)],
        callbacks=[load, *balancers.get(method, [])],
        device="cpu",
        seed=seed,
        progress_bar=False,
    )
    trainer.fit()

    shipped = build(model, text.size).eval()
    shipped.load_state_dict(net.state_dict())
    shipped_load = Load(shipped)
    with torch.no_grad():
        loss = float(shipped(text.held_out()).loss)
    return Result(load.history, shipped_load.busiest(), loss)


def print_table(results: dict[tuple[Model, str], list[Result]]) -> None:
    print("| Model | Method | Load, last 100 steps | Load of the final weights | Loss | Over the auxiliary loss's |")
    for (model, method), runs in results.items():
        late_loads = [fmean(run.loads[-100:]) for run in runs]
        shipped_loads = [run.shipped_load for run in runs]
        pairs = zip(runs, results[model, AUX_LOSS], strict=True)
        costs = [run.shipped_loss / with_aux_loss.shipped_loss - 1 for run, with_aux_loss in pairs]
        cells = [
            model.name,
            method,
            f"{fmean(late_loads):.2f}",
            f"{fmean(shipped_loads):.2f} ({max(shipped_loads):.2f})",
            f"{fmean(run.shipped_loss for run in runs):.3f}",
            f"{fmean(costs):+.1%} ({max(costs):+.1%})",
        ]
        print("| " + " | ".join(cells) + " |")
    late_runs = results[MODELS[0], LATE]
    waits = [[load < 2 for load in run.loads[STEPS // 2 :]].index(True) for run in late_runs]
    print(f"Switched on at step {STEPS // 2}, the balancer brings the load below 2 within {max(waits)} steps.")


def plot(results: dict[tuple[Model, str], list[Result]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    for method in MODELS[0].methods:
        loads = torch.tensor([run.loads for run in results[MODELS[0], method]]).mean(0)
        axes.plot(loads, label=method, lw=2 if method == BALANCER else 1)
    axes.set(xlabel="Step", ylabel="Busiest expert, over its share", ylim=(1, None), xlim=(0, STEPS))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=2)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        jobs = {}
        for model in MODELS:
            for method in model.methods:
                arguments = [(args.text, model, method, seed) for seed in range(model.seeds)]
                jobs[model, method] = pool.starmap_async(train, arguments, chunksize=1)
        results = {key: job.get() for key, job in jobs.items()}
    print_table(results)
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
