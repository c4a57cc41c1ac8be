"""How runs end at each learning rate, with and without a guard: python -m benchmarks.outcomes TEXT_FILE"""

import argparse
import logging
import multiprocessing
import statistics
import tempfile
import warnings
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import torch
import transformers
from composer import Trainer
from composer.algorithms import GradientClipping
from composer.optim import CosineAnnealingWithWarmupScheduler

from benchmarks.rivals import RIVALS
from benchmarks.text_model import Text, Wrapped, llama
from composer_lossguard import LossGuard, TrainingHalted

PRESET = "preset: unattended"


@dataclass(frozen=True)
class Task:
    rates: tuple[float, ...] = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
    arms: tuple[str, ...] = ("clipping only", PRESET)
    seeds: tuple[int, ...] = (0, 1, 2)
    steps: int = 500
    rows: int = 16


TASKS = {
    "llama": Task(arms=("no guard", "clipping only", *RIVALS, PRESET)),
    "qwen3": Task(),
    "distilbert/distilgpt2": Task(rates=(1e-4, 3e-3, 1e-2), seeds=(0,), steps=150, rows=2),
    "EleutherAI/pythia-14m": Task(rates=(1e-4, 3e-3, 1e-2), seeds=(1,), steps=200, rows=4),
}


def model_and_text(name: str, path: Path) -> tuple[Wrapped, Text]:
    if "/" not in name:
        text = Text(path, 32)
        return llama(text.size, 64, 2, has_qk_norm=name == "qwen3"), text
    text = Text(path, 32, transformers.AutoTokenizer.from_pretrained(name))
    return Wrapped(transformers.AutoModelForCausalLM.from_pretrained(name)), text


def first_and_final_loss(name: str, path: Path, arm: str, rate: float, seed: int) -> tuple[float, float]:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    task, (model, text) = TASKS[name], model_and_text(name, path)

    @torch.no_grad()
    def validation_loss() -> float:
        return float(model.eval()(text.held_out(64 * task.rows)).loss)

    first = validation_loss()
    # Every arm but the first clips at 1 too. This event runs algorithms from the last to the first.
    rivals = [RIVALS[arm]()] if arm in RIVALS else []
    with tempfile.TemporaryDirectory() as folder, suppress(TrainingHalted):
        Trainer(
            model=model,
            train_dataloader=text.batches(task.steps, task.rows, seed),
            max_duration=f"{task.steps}ba",
            device_train_microbatch_size=task.rows,
            optimizers=torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.95), weight_decay=0, fused=True),
            schedulers=CosineAnnealingWithWarmupScheduler(f"{task.steps // 4}ba", alpha_f=0.1),
            algorithms=[] if arm == "no guard" else [GradientClipping("norm", 1.0), *rivals],
            callbacks=[LossGuard(preset="unattended", folder=folder)] if arm == PRESET else [],
            device="cpu",
            seed=seed,
            progress_bar=False,
        ).fit()
    return first, validation_loss()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", choices=TASKS, default="llama", help="qwen3 has QK norm; the others are fine-tuned")
    args = parser.parse_args()
    task = TASKS[args.model]
    arms = task.arms
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    jobs = [(args.model, args.text, *job) for job in product(arms, task.rates, task.seeds)]
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        first, final = zip(*pool.starmap(first_and_final_loss, jobs, chunksize=1), strict=True)
    results = iter(final)
    losses = {key: [next(results) for _ in task.seeds] for key in product(arms, task.rates)}
    print(f"Before training: {statistics.fmean(first):.3f}\n")
    print("| Rate | " + " | ".join(arms) + " |\n" + "| --- " * (len(arms) + 1) + "|")
    for rate in task.rates:
        cells = (f"{statistics.fmean(losses[arm, rate]):.3f} ({max(losses[arm, rate]):.3f})" for arm in arms)
        print(f"| {rate:g} | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
