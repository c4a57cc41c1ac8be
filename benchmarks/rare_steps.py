"""Times what does not happen in every step: python -m benchmarks.rare_steps [LAYERS ...]

The model is a Llama of width 8, so that the guard's Python stands out from the arithmetic. It trains on one rank, on
batches of 4 rows. Each figure is CPU time that the guard adds, the least of a few runs.
"""

import argparse
import gc
import logging
import math
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import torch
from composer import Callback, Logger, State, Trainer

from benchmarks.overhead import Setup, build_batches, build_model
from composer_lossguard import LossGuard

_STEPS = 16
_EVENT_STEP = 14
_ROWS = 4
_REPEATS = 2


class StepTimer(Callback):
    """Notes the CPU time at the start of each step. A step includes the checkpoint that follows it."""

    def __init__(self) -> None:
        self.starts: list[float] = []

    def before_dataloader(self, state: State, logger: Logger) -> None:
        self.starts.append(time.process_time())

    def duration(self, step: int) -> float:
        return self.starts[step + 1] - self.starts[step]


class NaNRow(Callback):
    """Makes the embedding of one row NaN in one step, also when that row is run again."""

    def fit_start(self, state: State, logger: Logger) -> None:
        self._state = state
        self._bad_row = state.train_dataloader[_EVENT_STEP]["input_ids"][1]
        state.model.model.get_input_embeddings().register_forward_hook(self._spoil)

    def _spoil(self, module: torch.nn.Module, args: Any, output: torch.Tensor) -> torch.Tensor:
        is_bad = (args[0] == self._bad_row).all(-1)
        return output * torch.where(is_bad, math.nan, 1.0)[:, None, None]


@dataclass(frozen=True)
class Case:
    guard: dict[str, Any]
    has_nan: bool = False
    saves: bool = False
    read: Callable[["Timing"], float] = field(default=lambda timing: timing.event_step)


@dataclass(frozen=True)
class Timing:
    start: float
    """From the call of `fit()` to the first step."""
    ordinary_step: float
    event_step: float


_UNATTENDED = {"preset": "unattended"}
CASES = {
    "The start of a fit, with the defaults": Case({}, read=lambda timing: timing.start),
    "The same under `unattended`": Case(_UNATTENDED, read=lambda timing: timing.start),
    "A NaN step that is skipped": Case({}, has_nan=True),
    "The same under `unattended`, which finds and drops the row": Case(_UNATTENDED, has_nan=True),
    "A snapshot": Case({**_UNATTENDED, "rollback": {"interval": _EVENT_STEP + 1}}),
    "The check before a save": Case({}, saves=True),
}


def run(layers: int, case: Case, is_guarded: bool) -> Timing:
    setup = Setup(
        width=8, layers=layers, steps=_STEPS, warm_up_steps=0, vocabulary=256, microbatch_rows=_ROWS, length=16
    )
    model = build_model(setup, "cpu")
    timer = StepTimer()
    with tempfile.TemporaryDirectory() as folder:
        callbacks: list[Callback] = [timer]
        if is_guarded:
            callbacks.append(LossGuard(folder=f"{folder}/log", **case.guard))
        if is_guarded and case.has_nan:
            callbacks.append(NaNRow())
        trainer = Trainer(
            model=model,
            train_dataloader=build_batches(setup),
            max_duration=f"{_STEPS}ba",
            device_train_microbatch_size=_ROWS,
            optimizers=torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True),
            callbacks=callbacks,
            save_folder=f"{folder}/saved" if case.saves else None,
            save_interval=f"{_EVENT_STEP + 1}ba",
            device="cpu",
            progress_bar=False,
        )
        gc.freeze()  # Composer collects garbage as a fit starts, which would drown the rest.
        began = time.process_time()
        trainer.fit()
        trainer.close()
    ordinary_step = median(map(timer.duration, range(_EVENT_STEP)))
    return Timing(timer.starts[0] - began, ordinary_step, timer.duration(_EVENT_STEP))


def added_time(layers: int, case: Case) -> str:
    """Return what the guard adds, in milliseconds and in unguarded steps."""
    guarded = [run(layers, case, is_guarded=True) for _ in range(_REPEATS)]
    stock = [run(layers, case, is_guarded=False) for _ in range(_REPEATS)]
    added = min(map(case.read, guarded)) - min(map(case.read, stock))
    step = min(timing.ordinary_step for timing in stock)
    return f"{1000 * added:,.0f} ms, or {added / step:.1f} steps"


def print_table(sizes: Sequence[int]) -> None:
    print("| Event | " + " | ".join(f"{layers} layers" for layers in sizes) + " |")
    print("| --- " * (1 + len(sizes)) + "|")
    for name, case in CASES.items():
        print(f"| {name} | " + " | ".join(added_time(layers, case) for layers in sizes) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", type=int, default=[22, 222], help="each layer has 9 weights")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    print_table(arguments.layers)


if __name__ == "__main__":
    main()
