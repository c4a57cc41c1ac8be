"""Measures what the guard adds to a healthy step: python -m benchmarks.overhead [SETUP ...]

Four trainers live in each of 2 ranks and take single steps in turn, in a new order each round, so that a
drift in the machine's speed hits them alike. The result is the median of each round's ratio to the first.
"""

import argparse
import random
import statistics
import tempfile
import threading
import time
from dataclasses import dataclass
from functools import partial

import torch
from composer import Callback, Logger, State, Trainer
from composer.algorithms import GradientClipping
from composer.callbacks import NaNMonitor
from composer.utils import dist

from benchmarks.text_model import llama
from composer_lossguard import LossGuard
from tests.support.ranks import on_ranks

WARM_UP = 4
ARMS = ("unguarded", "unguarded again", "nan_monitor", "loss_guard")


@dataclass(frozen=True)
class Setup:
    width: int
    layers: int
    rows: int
    microbatches: int
    rounds: int


SETUPS = {
    "5M": Setup(256, 4, rows=4, microbatches=1, rounds=120),
    "50M": Setup(640, 9, rows=4, microbatches=1, rounds=24),
    "5M-16-microbatches": Setup(256, 4, rows=16, microbatches=16, rounds=40),
    # Almost no arithmetic, so that the guard's fixed cost stands out from the noise.
    "tiny": Setup(8, 4, rows=1, microbatches=1, rounds=300),
}


class Turn(Callback):
    """Holds its trainer's thread before each step, and times the step."""

    def __init__(self) -> None:
        self.go, self.done = threading.Semaphore(0), threading.Semaphore(0)
        self.seconds: list[float] = []

    def before_dataloader(self, state: State, logger: Logger) -> None:
        self.done.release()
        self.go.acquire()
        dist.barrier()
        self._start = time.perf_counter()

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        self.seconds.append(time.perf_counter() - self._start)

    def take(self) -> None:
        self.go.release()
        self.done.acquire()


def time_steps(setup: Setup, folder: str) -> tuple[int, list[list[float]]]:
    steps = WARM_UP + setup.rounds
    ids = torch.randint(
        4096, (steps + 1, setup.rows, 128), generator=torch.Generator().manual_seed(dist.get_global_rank())
    )
    turns = []
    for callbacks in ([], [], [NaNMonitor()], [LossGuard(folder=folder)]):
        torch.manual_seed(0)
        model, turn = llama(4096, setup.width, setup.layers), Turn()
        trainer = Trainer(
            model=model,
            train_dataloader=[{"input_ids": rows, "labels": rows} for rows in ids],
            max_duration=f"{steps + 1}ba",
            device_train_microbatch_size=setup.rows // setup.microbatches,
            optimizers=torch.optim.AdamW(model.parameters(), lr=1e-4),
            # So low that every step is clipped. A step below the threshold is cheaper with the guard than without.
            algorithms=[GradientClipping("norm", 0.01)],
            callbacks=[turn, *callbacks],
            device="cpu",
            progress_bar=False,
        )
        threading.Thread(target=trainer.fit, daemon=True).start()
        turn.done.acquire()
        turns.append(turn)
    order = random.Random(0)
    for _ in range(steps):
        for turn in order.sample(turns, len(turns)):
            turn.take()
    return sum(parameter.numel() for parameter in model.parameters()), [turn.seconds[WARM_UP:] for turn in turns]


def median_with_interval(ratios: list[float]) -> str:
    chance = random.Random(0)
    medians = sorted(statistics.median(chance.choices(ratios, k=len(ratios))) for _ in range(1000))
    return f"{statistics.median(ratios):.3f} ({medians[25]:.3f} to {medians[974]:.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setups", nargs="*", default=list(SETUPS), help=", ".join(SETUPS))
    print("| Parameters | Microbatches | Rounds | Step | " + " | ".join(ARMS[1:]) + " |\n" + "| --- " * 7 + "|")
    for setup in (SETUPS[name] for name in parser.parse_args().setups):
        with tempfile.TemporaryDirectory() as folder:
            parameters, (base, *others) = on_ranks(2, partial(time_steps, setup, folder), timeout=3600)[0]
        cells = [
            f"{parameters / 1e6:.1f}M",
            setup.microbatches,
            setup.rounds,
            f"{statistics.median(base) * 1000:.0f} ms",
        ]
        cells += [median_with_interval([a / b for a, b in zip(arm, base, strict=True)]) for arm in others]
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    main()
