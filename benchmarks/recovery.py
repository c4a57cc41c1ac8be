"""Shows what the guard is worth under faults: python -m benchmarks.recovery TEXT_FILE [--plot FILE]

A small character-level Llama meets batches of random characters, NaN steps, and one corruption of its
weights. A second set of runs leaves the NaN steps out, since those alone ruin any unguarded run.
"""

import argparse
import logging
import multiprocessing
import random
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from composer import Callback, Logger, State, Trainer
from composer.algorithms import GradientClipping
from composer.optim import CosineAnnealingWithWarmupScheduler

from benchmarks.text_model import Characters, llama
from composer_lossguard import FaultInjector, LossGuard

STEPS, ROWS, SEEDS = 1500, 16, (0, 1, 2)
CORRUPT_BATCHES, NAN_STEPS, CORRUPTION_AT = 15, 5, 930
EVALUATE_EVERY = 50


@dataclass(frozen=True)
class Arm:
    name: str
    faults: str
    clips: bool = True
    is_guarded: bool = False


ARMS = [Arm("clean", "none")] + [
    arm
    for faults in ("all", "all but NaN")
    for arm in (Arm("unguarded", faults, clips=False), Arm("clipping only", faults), Arm("guarded", faults, True, True))
]


class CorruptWeights(Callback):
    """Adds noise of three times its own size to one layer's matrices. Every value stays finite."""

    def batch_start(self, state: State, logger: Logger) -> None:
        if int(state.timestamp.batch) == CORRUPTION_AT:
            for name, weight in state.model.named_parameters():
                if ".layers.0." in name and weight.ndim == 2:
                    weight.data.add_(3 * weight.data.std() * torch.randn_like(weight))


class Validate(Callback):
    def __init__(self, text: Characters) -> None:
        self._batch = text.held_out()
        self.curve: list[float] = []
        self.final = float("nan")

    @torch.no_grad()
    def batch_end(self, state: State, logger: Logger) -> None:
        if int(state.timestamp.batch) % EVALUATE_EVERY == 0:
            self.curve.append(state.model({key: rows[::8] for key, rows in self._batch.items()}).loss.item())
        if int(state.timestamp.batch) == STEPS:
            self.final = state.model(self._batch).loss.item()


def run(arm: Arm, seed: int, path: Path) -> tuple[float, list[float]]:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    text = Characters(path)
    model, batches, validate = llama(text.size, 64, 2), text.batches(STEPS, ROWS, seed), Validate(text)
    callbacks: list[Callback] = [validate]
    bad_steps = random.Random(seed).sample(range(100, STEPS), CORRUPT_BATCHES + NAN_STEPS)
    if arm.faults != "none":
        for step in bad_steps[:CORRUPT_BATCHES]:
            noise = torch.randint_like(batches[step]["input_ids"], text.size)
            batches[step] = {"input_ids": noise, "labels": noise}
        callbacks.append(CorruptWeights())
    if arm.faults == "all":
        callbacks.append(FaultInjector(faults=[{"kind": "nan_loss", "batch": x} for x in bad_steps[CORRUPT_BATCHES:]]))
    with tempfile.TemporaryDirectory() as folder:
        if arm.is_guarded:
            callbacks.append(LossGuard(spikes={"action": "skip"}, rollback={"max_rollbacks": 3}, folder=folder))
        trainer = Trainer(
            model=model,
            train_dataloader=batches,
            max_duration=f"{STEPS}ba",
            device_train_microbatch_size=ROWS,
            optimizers=torch.optim.AdamW(model.parameters(), lr=3e-3),
            schedulers=CosineAnnealingWithWarmupScheduler("50ba", alpha_f=0.1),
            algorithms=[GradientClipping("norm", 1.0)] if arm.clips else [],
            callbacks=callbacks,
            device="cpu",
            seed=seed,
            progress_bar=False,
        )
        trainer.fit()
        trainer.close()
    return validate.final, validate.curve


def plot(curves: dict[Arm, list[list[float]]], path: Path) -> None:
    figure, panels = plt.subplots(1, 2, figsize=(10, 3.6), sharey=True, layout="constrained")
    colours = {"clean": "black", "unguarded": "#d55e00", "clipping only": "#e69f00", "guarded": "#1f62b5"}
    steps = range(EVALUATE_EVERY, STEPS + 1, EVALUATE_EVERY)
    for panel, faults in zip(panels, ("all", "all but NaN"), strict=True):
        for arm in (arm for arm in ARMS if arm.faults in ("none", faults)):
            for seed, curve in zip(SEEDS, curves[arm], strict=True):
                label = arm.name if seed == SEEDS[0] else None
                panel.plot(steps, curve, color=colours[arm.name], linewidth=1, label=label)
                if finite := [point for point in zip(steps, curve, strict=True) if point[1] == point[1]][-1:]:
                    panel.plot(*finite[0], "x" if finite[0][0] < STEPS else "", color=colours[arm.name])
        panel.axvline(CORRUPTION_AT, color="grey", linestyle=":", linewidth=1, label="weights corrupted")
        panel.set(title=f"Faults: {faults}", xlabel="batch")
    panels[0].set(ylabel="validation loss (x: NaN from here on)")
    panels[0].legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--plot", type=Path, default=Path("recovery.png"))
    args = parser.parse_args()
    logging.getLogger("composer_lossguard").setLevel(logging.ERROR)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        results = iter(pool.starmap(run, [(arm, seed, args.text) for arm in ARMS for seed in SEEDS], chunksize=1))
    by_arm = {arm: [next(results) for _ in SEEDS] for arm in ARMS}
    clean = statistics.fmean(final for final, _ in by_arm[ARMS[0]])
    print("| Faults | Run | Validation loss by seed | Mean | Against clean |\n| --- | --- | --- | --- | --- |")
    for arm, runs in by_arm.items():
        mean = statistics.fmean(final for final, _ in runs)
        finals = ", ".join(f"{final:.4f}" for final, _ in runs)
        print(f"| {arm.faults} | {arm.name} | {finals} | {mean:.4f} | {mean / clean - 1:+.2%} |")
    plot({arm: [curve for _, curve in runs] for arm, runs in by_arm.items()}, args.plot)


if __name__ == "__main__":
    main()
