"""Expert load and final loss with `moe_balancer`, an auxiliary loss, and neither: python -m benchmarks.balance TEXT"""

import argparse
import logging
import multiprocessing
import statistics
import time
import warnings
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from composer import Callback, Event, Logger, State, Trainer
from composer.algorithms import GradientClipping
from composer.optim import CosineAnnealingWithWarmupScheduler
from llmfoundry.models.mpt import MPTConfig, MPTForCausalLM

from benchmarks.text_model import Text, Wrapped
from composer_lossguard import MoEBalancer

STEPS, ROWS, LENGTH, SEEDS = 400, 32, 32, range(5)
ROUTERS = {"top-2 of 16": (16, 2), "top-1 of 8": (8, 1)}
ARMS = ("no balancing", "auxiliary loss", "moe_balancer", "moe_balancer from step 200")


def two_sources(path: Path) -> Text:
    """The file and Python's documentation, in turns. Experts have more to gain from two kinds of text."""
    sources = path.read_text(encoding="utf-8"), "".join(topics.values())
    starts = range(0, min(map(len, sources)), 1000)
    return Text("".join(source[start : start + 1000] for start in starts for source in sources), LENGTH)


def moe(vocabulary: int, experts: int, top_k: int) -> Wrapped:
    ffn = {"ffn_type": "torch_dmoe", "mlp_type": "glu", "ffn_hidden_size": 32, "moe_jitter_eps": None}
    ffn |= {"moe_num_experts": experts, "moe_top_k": top_k}
    ffn |= {"moe_normalize_expert_weights": None, "uniform_expert_assignment": False}
    shape = {"d_model": 48, "n_heads": 2, "n_layers": 2, "max_seq_len": LENGTH, "vocab_size": vocabulary}
    config = MPTConfig(**shape, no_bias=True, attn_config={"attn_impl": "torch"}, ffn_config=ffn)
    return Wrapped(MPTForCausalLM(config))


class Load(Callback):
    """Records the busiest expert's load, from what the experts are given. It can add the usual auxiliary loss."""

    def __init__(self, model: Any, aux_weight: float) -> None:
        self._aux_weight, self._routed = aux_weight, list[Any]()
        self.busiest: list[float] = []
        for block in model.model.transformer.blocks:
            block.ffn.experts.register_forward_pre_hook(lambda _, inputs: self._routed.append(inputs))

    def after_loss(self, state: State, logger: Logger) -> None:
        peaks = []
        for _, scores, _, chosen in self._routed:
            load = chosen.flatten().bincount(minlength=scores.shape[-1]).float()
            peaks.append(float(load.max() / load.mean()))
            if self._aux_weight:
                state.loss = state.loss + self._aux_weight * (load / load.mean()) @ scores.mean(0) / len(self._routed)
        self.busiest.append(max(peaks))
        self._routed.clear()


class Late(MoEBalancer):
    """As if it had been added at a resume: until then it counts nothing, so its bias stays 0."""

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        if event is not Event.BEFORE_FORWARD or int(state.timestamp.batch) >= STEPS // 2:
            super().run_event(event, state, logger)


def train(path: Path, router: str, arm: str, seed: int) -> tuple[list[float], float, float]:
    """The load at each step, the loss of the final weights in a model without the plugin, and the seconds a step."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    text = two_sources(path)
    model = moe(text.size, *ROUTERS[router])
    load = Load(model, 0.01 * (arm == ARMS[1]))
    trainer = Trainer(
        model=model,
        train_dataloader=text.batches(STEPS, ROWS, seed),
        max_duration=f"{STEPS}ba",
        device_train_microbatch_size=ROWS,
        optimizers=torch.optim.AdamW(model.parameters(), 0.01, betas=(0.9, 0.95), weight_decay=0),
        schedulers=CosineAnnealingWithWarmupScheduler("40ba", alpha_f=0.1),
        algorithms=[GradientClipping("norm", 1.0)],
        callbacks=[load, *{ARMS[2]: [MoEBalancer()], ARMS[3]: [Late()]}.get(arm, [])],
        device="cpu",
        seed=seed,
        progress_bar=False,
    )
    began = time.process_time()
    trainer.fit()
    seconds = (time.process_time() - began) / STEPS
    shipped = moe(text.size, *ROUTERS[router]).eval()
    shipped.load_state_dict(model.state_dict())
    with torch.no_grad():
        return load.busiest, float(shipped(text.held_out()).loss), seconds


def plot(runs: dict[tuple[str, str], Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes, router = figure.subplots(), next(iter(ROUTERS))
    for arm in ARMS:
        axes.plot(torch.tensor([x[0] for x in runs[router, arm]]).mean(0), label=arm, lw=2 if arm == ARMS[2] else 1)
    axes.axvspan(0.85 * STEPS, STEPS, color="0.92", lw=0, label="the bias is given up")
    axes.set(xlabel="Step", ylabel="Busiest expert, over its share", ylim=(1, None), xlim=(0, STEPS))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        results = iter(pool.starmap(train, [(args.text, *job) for job in product(ROUTERS, ARMS, SEEDS)], chunksize=1))
    runs = {key: [next(results) for _ in SEEDS] for key in product(ROUTERS, ARMS)}
    print("| Router | Method | Load | Load at the end | Loss | Over the auxiliary loss | Step | Steps to a load of 2 |")
    for (router, arm), seeds in runs.items():
        loads, losses, seconds = zip(*seeds, strict=True)
        middle, end = (torch.tensor(loads)[:, span].mean() for span in (slice(220, 340), slice(-20, None)))
        costs = [loss / other[1] - 1 for loss, other in zip(losses, runs[router, ARMS[1]], strict=True)]
        revived = max(next((at for at, y in enumerate(x[STEPS // 2 :]) if y < 2), STEPS) for x in loads)
        cells = [router, arm, f"{middle:.2f}", f"{end:.2f}", f"{statistics.fmean(losses):.3f}"]
        cells += [f"{statistics.fmean(costs):+.1%} ({max(costs):+.1%})", f"{1000 * min(seconds):.0f} ms"]
        print("| " + " | ".join(cells) + f" | {revived if arm == ARMS[3] else ''} |")
    if args.plot:
        plot(runs, args.plot)


if __name__ == "__main__":
    main()
