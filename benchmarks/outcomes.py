"""How runs end at each learning rate, with and without a guard: python -m benchmarks.outcomes TEXT_FILE"""

import argparse
import logging
import math
import multiprocessing
import statistics
import tempfile
import warnings
from itertools import product
from pathlib import Path

import torch
from composer import Algorithm, Event, Logger, State, Trainer
from composer.algorithms import GradientClipping
from composer.optim import CosineAnnealingWithWarmupScheduler

from benchmarks.text_model import Characters, llama
from composer_lossguard import LossGuard

STEPS, ROWS, LENGTH, SEEDS = 500, 16, 32, (0, 1, 2)
RATES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
ARMS = ("no guard", "clipping only", "mean + 6 sigma", "ZClip's rule", "preset: unattended")


def gradient_norm(state: State) -> float:
    return float(torch.nn.utils.get_total_norm([p.grad for p in state.model.parameters() if p.grad is not None]))


class OnGradients(Algorithm):
    def match(self, event: Event, state: State) -> bool:
        return event is Event.AFTER_TRAIN_BATCH


class SixSigma(OnGradients):
    """Skips a step whose loss or gradient norm is above the mean + 6 sigma of the last 128."""

    def __init__(self) -> None:
        self._seen: list[tuple[float, float]] = []

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        assert isinstance(state.loss, torch.Tensor)
        now, past = (float(state.loss), gradient_norm(state)), self._seen[-128:]
        self._seen.append(now)
        limits = [statistics.fmean(x) + 6 * statistics.stdev(x) for x in zip(*past, strict=True)] if past[63:] else []
        if any(value > limit for value, limit in zip(now, limits, strict=False)):
            state.model.zero_grad(set_to_none=True)


class ZScoreClip(OnGradients):
    """Clips a norm whose z-score is above 2.5, on moving averages of 0.97, after 25 steps."""

    def __init__(self) -> None:
        self._first: list[float] = []
        self._mean = self._variance = 0.0

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        norm = gradient_norm(state)
        if len(self._first) < 25:
            self._first.append(norm)
            self._mean, self._variance = statistics.fmean(self._first), statistics.pvariance(self._first)
            return
        norm = min(norm, self._mean + 2.5 * math.sqrt(self._variance))
        torch.nn.utils.clip_grad_norm_(state.model.parameters(), norm)
        self._mean += 0.03 * (norm - self._mean)
        self._variance += 0.03 * ((norm - self._mean) ** 2 - self._variance)


def final_loss(path: Path, has_qk_norm: bool, arm: str, rate: float, seed: int) -> float:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    text = Characters(path, LENGTH)
    model = llama(text.size, 64, 2, has_qk_norm)
    # Every arm but the first clips at 1 too. These events run algorithms from the last to the first.
    rivals = {"mean + 6 sigma": [SixSigma()], "ZClip's rule": [ZScoreClip()]}.get(arm, [])
    with tempfile.TemporaryDirectory() as folder:
        Trainer(
            model=model,
            train_dataloader=text.batches(STEPS, ROWS, seed),
            max_duration=f"{STEPS}ba",
            device_train_microbatch_size=ROWS,
            optimizers=torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.95), weight_decay=0),
            schedulers=CosineAnnealingWithWarmupScheduler("125ba", alpha_f=0.1),
            algorithms=[] if arm == "no guard" else [GradientClipping("norm", 1.0), *rivals],
            callbacks=[LossGuard(preset="unattended", folder=folder)] if arm.startswith("preset") else [],
            device="cpu",
            seed=seed,
            progress_bar=False,
        ).fit()
    with torch.no_grad():
        return float(model.eval()(text.held_out()).loss)


def plot(losses: dict[tuple[str, float], list[float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for arm in dict.fromkeys(arm for arm, _ in losses):
        each = [losses[arm, rate] for rate in RATES]
        (line,) = axes.plot(
            RATES, [*map(statistics.fmean, each)], "o-", label=arm, lw=2.5 if arm == ARMS[-1] else 1.2, ms=4
        )
        axes.fill_between(RATES, [*map(min, each)], [*map(max, each)], color=line.get_color(), alpha=0.12, lw=0)
    axes.set(xscale="log", xlabel="Peak learning rate", ylabel="Final validation loss")
    axes.set_xticks(RATES, [f"{rate:g}" for rate in RATES])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--qk-norm", action="store_true", help="train Qwen3, with clipping only and with the preset")
    args = parser.parse_args()
    arms = (ARMS[1], ARMS[-1]) if args.qk_norm else ARMS
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    jobs = [(args.text, args.qk_norm, *job) for job in product(arms, RATES, SEEDS)]
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        results = iter(pool.starmap(final_loss, jobs, chunksize=1))
    losses = {key: [next(results) for _ in SEEDS] for key in product(arms, RATES)}
    print("| Rate | " + " | ".join(arms) + " |\n" + "| --- " * (len(arms) + 1) + "|")
    for rate in RATES:
        cells = (f"{statistics.fmean(losses[arm, rate]):.3f} ({max(losses[arm, rate]):.3f})" for arm in arms)
        print(f"| {rate:g} | " + " | ".join(cells) + " |")
    if args.plot:
        plot(losses, args.plot)


if __name__ == "__main__":
    main()
