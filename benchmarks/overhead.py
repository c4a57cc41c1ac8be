"""Measures what the guard adds to a healthy step: python -m benchmarks.overhead [SETUP ...]

Each arm has a Trainer of its own. They take single steps in turn, in a new order each round, so that a drift in the
machine's speed hits them alike. Each figure compares an arm with no guard in the same rounds, on rank 0, and has a 95%
bootstrap interval. Snapshots and the checks that come on an interval are averaged in.

    Wall time   The ratio of the steps' durations.
    CPU time    The ratio of the process's CPU time. Other work on the machine disturbs it less.
    Own time    The CPU time that the guard adds to the training thread, outside the model's forward pass, its loss,
                its backward pass and the optimizer's update. It leaves out waiting, and is what a GPU would wait for.
    After sync  The part of the own time that follows the verdict, when a GPU has no work queued.

On a GPU only the wall time is given, because a thread that waits for CUDA spins, which counts as CPU time. The table
goes to stdout, and the libraries' warnings to stderr.
"""

import argparse
import gc
import os
import random
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from composer.callbacks import NaNMonitor

# A process that has initialised CUDA cannot fork ranks. With this, importing a library that looks for a GPU does not.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import numpy as np
import torch
import transformers
from composer import Callback, Event, Logger, State, Trainer
from composer.algorithms import GradientClipping
from composer.models import HuggingFaceModel
from composer.utils import dist
from torch import Tensor, nn

from composer_lossguard import LossGuard, MoEBalancer
from tests.support.ranks import on_ranks

BASELINE = "no-guard"
BALANCER = "balancer"
NAN_MONITOR = "nan_monitor"
# The options of `loss_guard` in each arm. The control has no guard either, so it shows the noise.
ARMS: dict[str, dict[str, str] | None] = {
    BASELINE: None,
    "control": None,
    "minimal": {"preset": "minimal"},
    "defaults": {},
    "unattended": {"preset": "unattended"},
    BALANCER: None,
    NAN_MONITOR: None,
}
LAYOUTS = ("ddp", "fsdp1", "fsdp2")
BOOTSTRAP_DRAWS = 2000

MODEL_CODE_BEGINS = (Event.BEFORE_FORWARD, Event.BEFORE_LOSS, Event.BEFORE_BACKWARD)
MODEL_CODE_ENDS = (Event.AFTER_FORWARD, Event.AFTER_LOSS, Event.AFTER_BACKWARD)


@dataclass(frozen=True)
class Setup:
    """A Llama or an MoE, the batch of one rank, and how long to measure."""

    width: int
    layers: int
    steps: int
    warm_up_steps: int = 50
    """Steps that are not timed. The guard's checks come more often early in a run."""
    heads: int = 4
    vocabulary: int = 4096
    microbatches: int = 1
    microbatch_rows: int = 1
    length: int = 128
    small_tensors: int = 0
    experts: int = 0
    """With experts the model is a Llama 4, which chooses 2 of them."""
    layouts: Sequence[str] = ("ddp",)
    arms: Sequence[str] = (NAN_MONITOR, "minimal", "defaults", "unattended")
    targets: Mapping[str, float] = field(default_factory=dict)
    """The own time that each arm aims at, in milliseconds."""


_TINY_TARGETS = {"minimal": 0.6, "defaults": 1, "unattended": 1.5}
SETUPS = {
    # These four have almost no arithmetic, so that the guard's fixed cost stands out from the noise.
    "tiny": Setup(width=8, layers=4, steps=200, targets=_TINY_TARGETS),
    "tiny-later": Setup(width=8, layers=4, steps=200, warm_up_steps=400, targets=_TINY_TARGETS),
    "32-layers": Setup(
        width=8,
        layers=32,
        steps=20,
        warm_up_steps=20,
        vocabulary=256,
        microbatches=8,
        length=16,
        layouts=("fsdp1", "fsdp2"),
        targets=dict.fromkeys(_TINY_TARGETS, 3),
    ),
    "32-layers-moe": Setup(
        width=8,
        layers=32,
        steps=20,
        warm_up_steps=4,
        vocabulary=256,
        microbatches=8,
        length=16,
        experts=8,
        layouts=("fsdp1",),
        arms=(BALANCER,),
        targets={BALANCER: 3},
    ),
    "5M": Setup(width=256, layers=4, steps=100, microbatch_rows=4),
    "5M-4-microbatches": Setup(width=256, layers=4, steps=100, microbatches=4, microbatch_rows=2),
    "5000-tensors": Setup(width=8, layers=4, steps=100, small_tensors=5000),
    "1B": Setup(
        width=1536,
        layers=32,
        steps=50,
        warm_up_steps=20,
        heads=12,
        vocabulary=32000,
        microbatches=8,
        length=1024,
        layouts=("fsdp1", "fsdp2"),
    ),
}
DEFAULT_SETUPS = {"cpu": ["tiny", "tiny-later", "32-layers", "32-layers-moe"], "gpu": ["1B"]}


@dataclass(frozen=True)
class StepTime:
    """The seconds that one step took."""

    wall: float
    cpu: float
    outside_model: float
    """The training thread's CPU time outside the model's code and the optimizer's update."""
    after_sync: float
    """The part of that from AFTER_TRAIN_BATCH on. The guard fires that event as soon as it has the verdict."""


class Stopwatch:
    """Adds up the calling thread's CPU time while it runs."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._started_at = 0.0

    def start(self) -> None:
        self._started_at = time.thread_time()

    def stop(self) -> None:
        self.seconds = self.read()

    def read(self) -> float:
        """Return the seconds so far. Call it while the stopwatch runs."""
        return self.seconds + time.thread_time() - self._started_at


class UntimedAdamW(torch.optim.AdamW):
    """Stops the stopwatch during the update, but not during the closure, in which the guard works."""

    def __init__(self, model: nn.Module, stopwatch: Stopwatch, fused: bool) -> None:
        super().__init__(model.parameters(), lr=1e-4, fused=fused)
        self._stopwatch = stopwatch

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        self._stopwatch.stop()
        super().step()
        self._stopwatch.start()
        return loss


class SteppedRun(Callback):
    """Runs a Trainer in a thread of its own, one timed step at a time."""

    def __init__(self, device: str) -> None:
        self.stopwatch = Stopwatch()
        self.times: list[StepTime] = []
        self._device = device
        self._may_step = threading.Semaphore(0)
        self._is_waiting = threading.Semaphore(0)

    def start(self, trainer: Trainer) -> None:
        """Begin the fit, and return when it is about to take its first step."""
        trainer.engine.run_event = partial(self._run_event, trainer.engine.run_event)
        threading.Thread(target=self._fit, args=[trainer], daemon=True).start()
        self._is_waiting.acquire()

    def take_step(self) -> None:
        self._may_step.release()
        self._is_waiting.acquire()

    def _fit(self, trainer: Trainer) -> None:
        try:
            if self._device == "gpu":
                torch.cuda.set_device(dist.get_local_rank())  # Each thread has its own current device.
            trainer.fit()
        except BaseException:
            traceback.print_exc()
            os._exit(1)  # The main thread would wait for ever.

    def _run_event(self, run_event: Callable[[Event], Any], event: Event) -> Any:
        """Keep the stopwatch running through every event, and stop it for the model's code between them."""
        if event in MODEL_CODE_ENDS:
            self.stopwatch.start()
        if event is Event.AFTER_TRAIN_BATCH:
            self._seconds_at_sync = self.stopwatch.read()
        result = run_event(event)
        if event in MODEL_CODE_BEGINS:
            self.stopwatch.stop()
        return result

    def before_dataloader(self, state: State, logger: Logger) -> None:
        """End the last step's timing, wait for this run's turn, and begin the next step's."""
        if state.timestamp.batch > 0:
            self._end_timing()
        self._is_waiting.release()
        self._may_step.acquire()
        dist.barrier()
        self._wall_start = time.perf_counter()
        self._cpu_start = time.process_time()
        self.stopwatch.seconds = 0.0
        self.stopwatch.start()

    def _end_timing(self) -> None:
        self.stopwatch.stop()
        if self._device == "gpu":
            torch.cuda.synchronize()
        wall = time.perf_counter() - self._wall_start
        cpu = time.process_time() - self._cpu_start
        own = self.stopwatch.seconds
        self.times.append(StepTime(wall, cpu, own, own - self._seconds_at_sync))


class WithSmallTensors(nn.Module):
    """Adds many tiny parameters to a layer."""

    def __init__(self, layer: nn.Module, count: int, width: int) -> None:
        super().__init__()
        self.layer = layer
        self.extras = nn.ParameterList(torch.randn(width) for _ in range(count))

    def forward(self, hidden: Tensor) -> Tensor:
        return self.layer(hidden) + torch.stack(list(self.extras)).mean(0)


def build_model(setup: Setup, device: str) -> HuggingFaceModel:
    """Build the same Llama each time, with each layer marked as a unit for FSDP."""
    settings = {
        "vocab_size": setup.vocabulary,
        "hidden_size": setup.width,
        "intermediate_size": setup.width * 11 // 4,
        "num_hidden_layers": setup.layers,
        "num_attention_heads": setup.heads,
        "num_key_value_heads": setup.heads,
        "head_dim": setup.width // setup.heads,
        "use_cache": False,
    }
    if setup.experts:
        config = transformers.Llama4TextConfig(**settings, num_local_experts=setup.experts, num_experts_per_tok=2)
    else:
        config = transformers.LlamaConfig(**settings)
    torch.manual_seed(0)
    with torch.device("cuda" if device == "gpu" else "cpu"):
        llama = transformers.AutoModelForCausalLM.from_config(config)
        for name, weight in llama.named_parameters():
            if ".experts." in name:  # Llama 4 leaves these as whatever was in memory.
                nn.init.normal_(weight, std=config.initializer_range)
        if setup.small_tensors:
            llama.model.norm = WithSmallTensors(llama.model.norm, setup.small_tensors, setup.width)
    model = HuggingFaceModel(llama)
    for module in (llama, *llama.model.layers):
        module._fsdp_wrap = True
    return model


def build_batches(setup: Setup) -> list[dict[str, Tensor]]:
    """Return this rank's batches. To save time, all but the last two of the warm-up have a single microbatch."""
    generator = torch.Generator().manual_seed(dist.get_global_rank())
    batches = []
    # The last batch is never trained on. It keeps the fit from ending.
    for step in range(setup.warm_up_steps + setup.steps + 1):
        microbatches = 1 if step < setup.warm_up_steps - 2 else setup.microbatches
        shape = (microbatches * setup.microbatch_rows, setup.length)
        ids = torch.randint(setup.vocabulary, shape, generator=generator)
        batches.append({"input_ids": ids, "labels": ids})
    return batches


def parallelism_config(layout: str, device: str) -> dict[str, Any] | None:
    """Prepare this process for the layout, and return the Trainer's setting for it."""
    if layout == "ddp":
        return None
    os.environ["FSDP_VERSION"] = layout.removeprefix("fsdp")
    if device == "gpu":
        return {"fsdp": {"mixed_precision": "PURE"}}
    if layout == "fsdp1":
        torch.cuda.current_device = lambda: torch.device("cpu")  # FSDP1 asks for it even on a CPU.
    return {"fsdp": {"mixed_precision": "FULL"}}


def start_run(arm: str, setup: Setup, layout: str, device: str, folder: str) -> SteppedRun:
    """Build one arm's Trainer, and leave it waiting before its first step."""
    run = SteppedRun(device)
    callbacks: list[Callback] = [run]
    guard_options = ARMS[arm]
    if guard_options is not None:
        callbacks.append(LossGuard(folder=f"{folder}/{arm}", **guard_options))
    if arm == BALANCER:
        callbacks.append(MoEBalancer())
    if arm == NAN_MONITOR:
        callbacks.append(NaNMonitor())

    model = build_model(setup, device)
    batches = build_batches(setup)
    trainer = Trainer(
        model=model,
        train_dataloader=batches,
        max_duration=f"{len(batches)}ba",
        device_train_microbatch_size=setup.microbatch_rows,
        optimizers=UntimedAdamW(model, run.stopwatch, fused=device == "gpu"),
        # So low that every step is clipped. A step below the threshold is cheaper with the guard than without.
        algorithms=[GradientClipping("norm", 0.01)],
        parallelism_config=parallelism_config(layout, device),
        callbacks=callbacks,
        device=device,
        precision="amp_bf16" if device == "gpu" else "fp32",
        progress_bar=False,
    )
    run.start(trainer)
    return run


def time_arms(arms: Sequence[str], setup: Setup, layout: str, device: str, folder: str) -> dict[str, list[StepTime]]:
    """Step the arms in turn on this rank, and return the times of each one's steps after the warm-up."""
    runs = {arm: start_run(arm, setup, layout, device, folder) for arm in arms}
    shuffler = random.Random(0)  # Every rank draws the same order.
    for step in range(setup.warm_up_steps + setup.steps):
        if step == setup.warm_up_steps:
            # A full collection would walk every arm's objects, and be charged to whichever was running.
            gc.collect()
            gc.freeze()
        for arm in shuffler.sample(arms, len(arms)):
            runs[arm].take_step()
    return {arm: run.times[setup.warm_up_steps :] for arm, run in runs.items()}


def resampled_means(arm: Sequence[float], baseline: Sequence[float]) -> np.ndarray:
    """Return the means of both for each bootstrap draw of the rounds. The two steps of a round stay together."""
    rounds = np.random.default_rng(0).integers(len(arm), size=(BOOTSTRAP_DRAWS, len(arm)))
    return np.array([arm, baseline])[:, rounds].mean(-1)


def format_ratio(arm: Sequence[float], baseline: Sequence[float]) -> str:
    arm_means, baseline_means = resampled_means(arm, baseline)
    low, high = np.percentile(arm_means / baseline_means, [2.5, 97.5])
    return f"{sum(arm) / sum(baseline):.3f} ({low:.3f} to {high:.3f})"


def format_difference(arm: Sequence[float], baseline: Sequence[float]) -> str:
    arm_means, baseline_means = resampled_means(arm, baseline)
    low, high = 1000 * np.percentile(arm_means - baseline_means, [2.5, 97.5])
    milliseconds = 1000 * (np.mean(arm) - np.mean(baseline))
    return f"{milliseconds:.2f} ms ({low:.2f} to {high:.2f})"


def compare(arm: list[StepTime], baseline: list[StepTime], device: str) -> list[str]:
    """Return the table's cells for one arm: the unguarded step's duration, the two ratios and the own times."""
    baseline_wall = [step.wall for step in baseline]
    cells = [f"{1000 * np.mean(baseline_wall):.0f} ms", format_ratio([step.wall for step in arm], baseline_wall)]
    if device == "gpu":
        return [*cells, "", "", ""]
    cpu = format_ratio([step.cpu for step in arm], [step.cpu for step in baseline])
    own = format_difference([step.outside_model for step in arm], [step.outside_model for step in baseline])
    after_sync = format_difference([step.after_sync for step in arm], [step.after_sync for step in baseline])
    return [*cells, cpu, own, after_sync]


def print_row(cells: Sequence[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def measure(name: str, setup: Setup, layout: str, arms: Sequence[str], device: str) -> None:
    """Time the arms against no guard, and print a row for each."""
    if device == "gpu":
        ranks = torch.cuda.device_count()
        backend = "nccl"
        groups = [[arm] for arm in arms]  # A GPU has room for only two copies of a large model's training state.
    else:
        ranks = 2
        backend = "gloo"
        groups = [arms]

    for group in groups:
        with tempfile.TemporaryDirectory() as folder:
            work = partial(time_arms, [BASELINE, *group], setup, layout, device, folder)
            times = on_ranks(ranks, work, backend=backend)[0]
        for arm in group:
            target = f"{setup.targets[arm]:g} ms" if arm in setup.targets else ""
            print_row([name, layout, arm, *compare(times[arm], times[BASELINE], device), target])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("setups", nargs="*", help=f"any of {', '.join(SETUPS)}. By default: {DEFAULT_SETUPS}")
    parser.add_argument("--device", choices=list(DEFAULT_SETUPS), default="cpu", help="2 CPU ranks, or every GPU")
    parser.add_argument("--layout", choices=LAYOUTS, help="measure only this layout, in place of each setup's own")
    parser.add_argument("--steps", type=int, help="how many steps of each arm to time")
    parser.add_argument("--warm-up-steps", type=int, help="how many steps to take before that")
    parser.add_argument(
        "--arms",
        nargs="+",
        choices=[arm for arm in ARMS if arm != BASELINE],
        help="what to compare with no guard, in place of each setup's own. `control` is a second run with no guard",
    )
    arguments = parser.parse_args()
    for name in arguments.setups:
        if name not in SETUPS:
            parser.error(f"there is no setup called {name}. Choose from {', '.join(SETUPS)}")
    if arguments.steps is not None and arguments.steps < 2:
        parser.error("--steps must be at least 2")
    if arguments.warm_up_steps is not None and arguments.warm_up_steps < 0:
        parser.error("--warm-up-steps cannot be negative")
    if arguments.device == "gpu" and torch.cuda.device_count() == 0:
        parser.error("--device gpu needs a GPU, and torch finds none")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    header = ["Setup", "Layout", "Arm", "Unguarded step", "Wall time", "CPU time", "Own time", "After sync", "Target"]
    print_row(header)
    print_row(["---"] * len(header))
    for name in arguments.setups or DEFAULT_SETUPS[arguments.device]:
        setup = SETUPS[name]
        if arguments.steps is not None:
            setup = replace(setup, steps=arguments.steps)
        if arguments.warm_up_steps is not None:
            setup = replace(setup, warm_up_steps=arguments.warm_up_steps)
        if arguments.layout is not None:
            setup = replace(setup, layouts=[arguments.layout])
        for layout in setup.layouts:
            measure(name, setup, layout, arguments.arms or setup.arms, arguments.device)


if __name__ == "__main__":
    main()
