"""Measures what the guard adds to a healthy step: python -m benchmarks.overhead [SETUP ...]

Four trainers live in each of 2 ranks and take single steps in turn, in a new order each round, so that a
drift in the machine's speed hits them alike. The result is the ratio of the total times from step 50 on, so that
snapshots and the checks on an interval are averaged in. The guard's own code is also timed directly, as the CPU time
of the training thread outside the passes and the optimizer. That leaves out the wait for gloo, and is what a GPU pays.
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
from composer.models import HuggingFaceModel
from composer.utils import dist

from benchmarks.text_model import llama
from composer_lossguard import LossGuard
from tests.support.ranks import on_ranks

WARM_UP = 50
ARMS = ("unguarded", "unguarded again", "defaults", "preset")


@dataclass(frozen=True)
class Setup:
    width: int
    layers: int
    rows: int
    microbatches: int
    rounds: int
    small_tensors: int = 0


SETUPS = {
    "5M": Setup(256, 4, rows=4, microbatches=1, rounds=100),
    "5M-4-microbatches": Setup(256, 4, rows=8, microbatches=4, rounds=100),
    # Almost no arithmetic, so that the guard's fixed cost stands out from the noise.
    "tiny": Setup(8, 4, rows=1, microbatches=1, rounds=300),
    "5000-tensors": Setup(8, 4, rows=1, microbatches=1, rounds=100, small_tensors=5000),
}


class SmallTensors(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module, count: int) -> None:
        super().__init__()
        self.inner, self.extras = inner, torch.nn.ParameterList(torch.randn(8) for _ in range(count))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.inner(hidden) + torch.stack([*self.extras]).mean(0)


class Turn(Callback):
    """Holds its trainer's thread before each step, and times the step."""

    def __init__(self) -> None:
        self.go, self.done = threading.Semaphore(0), threading.Semaphore(0)
        self.seconds: list[float] = []
        self.cpu_outside_passes: list[float] = []

    def before_dataloader(self, state: State, logger: Logger) -> None:
        self.done.release()
        self.go.acquire()
        dist.barrier()
        self.cpu_outside_passes.append(-time.thread_time())
        self._start = time.perf_counter()

    def begin_pass(self, *_: object) -> None:
        self.cpu_outside_passes[-1] += time.thread_time()

    def end_pass(self, *_: object) -> None:
        self.cpu_outside_passes[-1] -= time.thread_time()

    def fit_start(self, state: State, logger: Logger) -> None:
        state.optimizers[0].register_step_post_hook(self.end_pass)

    before_forward, after_backward, after_train_batch = begin_pass, end_pass, begin_pass

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        self.cpu_outside_passes[-1] += time.thread_time()
        self.seconds.append(time.perf_counter() - self._start)

    def take(self) -> None:
        self.go.release()
        self.done.acquire()


def time_steps(setup: Setup, folder: str) -> tuple[list[list[float]], list[float]]:
    steps = WARM_UP + setup.rounds
    ids = torch.randint(
        4096, (steps + 1, setup.rows, 128), generator=torch.Generator().manual_seed(dist.get_global_rank())
    )
    turns = []
    for callbacks in ([], [], [LossGuard(folder=folder)], [LossGuard(preset="unattended", folder=folder + "/preset")]):
        torch.manual_seed(0)
        model, turn = HuggingFaceModel(llama(4096, setup.width, setup.layers).model), Turn()
        if setup.small_tensors:
            model.model.model.norm = SmallTensors(model.model.model.norm, setup.small_tensors)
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
    outside = [statistics.fmean(x.cpu_outside_passes[WARM_UP:steps]) for x in turns]
    return [x.seconds[WARM_UP:] for x in turns], outside


def ratio_with_interval(arm: list[float], base: list[float]) -> str:
    chance, pairs = random.Random(0), [*zip(arm, base, strict=True)]
    drawn = (chance.choices(pairs, k=len(pairs)) for _ in range(1000))
    ratios = sorted(sum(a for a, _ in sample) / sum(b for _, b in sample) for sample in drawn)
    return f"{sum(arm) / sum(base):.3f} ({ratios[25]:.3f} to {ratios[974]:.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setups", nargs="*", default=list(SETUPS), help=", ".join(SETUPS))
    print(
        "| Setup | Step | " + " | ".join(ARMS[1:]) + " | Own code: defaults | Own code: preset |\n" + "| --- " * 7 + "|"
    )
    for name in parser.parse_args().setups:
        with tempfile.TemporaryDirectory() as folder:
            (base, *others), outside = on_ranks(2, partial(time_steps, SETUPS[name], folder))[0]
        step = statistics.fmean(base)
        cells = [name, f"{step * 1000:.0f} ms", *(ratio_with_interval(arm, base) for arm in others)]
        own = [seconds - statistics.fmean(outside[:2]) for seconds in outside[2:]]
        cells += [f"{seconds * 1000:.1f} ms ({seconds / step:.1%})" for seconds in own]
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    main()
