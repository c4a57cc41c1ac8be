"""`lossguard demo`: two real llm-foundry runs at too high a rate, one guarded and one not."""

import math
import os
import re
import shutil
import socket
import statistics
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import yaml
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from composer_lossguard.cli.logs import read_curve
from composer_lossguard.cli.logs.columns import Wanted
from composer_lossguard.cli.report.page import write_page
from composer_lossguard.cli.report.summary import read_run
from composer_lossguard.cli.terminal import plain, say, show_table, terminal
from composer_lossguard.errors import InputError, LossGuardError
from composer_lossguard.utils.text import counted

_MARKER = ".lossguard-demo"
_RUNS = ("guarded", "unguarded")
_AVERAGED = 10


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def train_command(config: str, ranks: int) -> list[str]:
    address = ["--master_addr", "127.0.0.1", "--master_port", str(free_port())]
    return ["composer", "-n", str(ranks), *address, "-c", "llmfoundry", "train", config]


def offline_environment(folder: Path, uses_gpus: bool = False) -> dict[str, str]:
    """This Python's own `composer`, one thread a rank, and caches that stay inside `folder`."""
    return {
        **os.environ,
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
        **({"NCCL_SOCKET_IFNAME": "lo"} if uses_gpus else {"CUDA_VISIBLE_DEVICES": ""}),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONUNBUFFERED": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "HF_HOME": str(folder.absolute() / "cache"),
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_OFFLINE": "1",
    }


@dataclass(frozen=True)
class Outcome:
    """How one of the two runs ended."""

    exit_code: int
    losses: list[float]
    nonfinite_weights: float
    """Their share in the last checkpoint."""

    @property
    def first_loss(self) -> float:
        return statistics.fmean(self.losses[:_AVERAGED])

    @property
    def last_loss(self) -> float:
        return statistics.fmean([*filter(math.isfinite, self.losses)][-_AVERAGED:])

    @property
    def is_healthy(self) -> bool:
        return self.exit_code == 0 and self.nonfinite_weights == 0 and self.last_loss < self.first_loss

    def column(self) -> dict[str, str]:
        return {
            "Ended": f"after {len(self.losses)} batches, {'in a crash' if self.exit_code else 'normally'}",
            f"Loss, first {_AVERAGED} batches": f"{self.first_loss:.3f}",
            f"Loss, last {_AVERAGED} finite batches": f"{self.last_loss:.3f}",
            "Batches with a non-finite loss": str(sum(not math.isfinite(loss) for loss in self.losses)),
            "Weights in the last checkpoint": (
                f"{self.nonfinite_weights:.0%} non-finite" if self.nonfinite_weights else "all finite"
            ),
        }


def run_demo(out: Path) -> None:
    if find_spec("llmfoundry") is None:
        raise LossGuardError("the demo trains through llm-foundry. Install composer-lossguard with its foundry extra")
    import torch

    gpus = min(2, torch.cuda.device_count())
    batches, where = _prepare(out, ranks=gpus or 2), counted(gpus, "GPU") if gpus else "2 CPU ranks"
    say(f"Training a small MPT on {where}, twice, at far too high a learning rate, with two faults injected.")
    outcomes = [_train(out, name, batches, gpus) for name in _RUNS]
    columns = [outcome.column() for outcome in outcomes]
    show_table(("", "With loss_guard", "Without"), ([row, *(x[row] for x in columns)] for row in columns[0]))
    write_page(read_run(out / "guarded"), out / "report.html")
    say(f"The report is {out / 'report.html'}. Both configurations and logs are beside it.")
    if not outcomes[0].is_healthy:
        raise LossGuardError(f"the guarded run did not end well; see {out / 'guarded.log'}")


def _prepare(out: Path, ranks: int) -> int:
    """Write the data and both configurations, and return the length of a run."""
    from composer_lossguard.cli.demo.data import write_data

    if out.exists() and not (out / _MARKER).exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not from an earlier demo. Give --out a new or empty folder")
    for name in _RUNS:
        shutil.rmtree(out / name, ignore_errors=True)
    out.mkdir(parents=True, exist_ok=True)
    (out / _MARKER).touch()
    write_data(out)
    text = (files("composer_lossguard.cli.demo") / "demo.yaml").read_text().replace("rank: 1", f"rank: {ranks - 1}")
    (out / "guarded.yaml").write_text(text)
    config = yaml.safe_load(text)
    del config["callbacks"]["loss_guard"]
    (out / "unguarded.yaml").write_text(yaml.safe_dump({**config, "run_name": "unguarded"}, sort_keys=False))
    return int(config["max_duration"].removesuffix("ba"))


def _train(out: Path, name: str, batches: int, gpus: int) -> Outcome:
    log_path = out / f"{name}.log"
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with (
        Progress(*columns, console=terminal()) as progress,
        log_path.open("w", encoding="utf-8") as log,
        subprocess.Popen(
            train_command(f"{name}.yaml", ranks=gpus or 2),
            cwd=out,
            env=offline_environment(out, uses_gpus=gpus > 0),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as process,
    ):
        task = progress.add_task(f"{name:9}", total=batches)
        for line in process.stdout or ():
            log.write(line)
            if finished := re.match(r"\[batch=(\d+)/", line):
                progress.update(task, completed=int(finished[1]))
            elif message := re.search(r"\blossguard: .*", line):
                progress.console.print(plain(message[0], "yellow"), soft_wrap=True)
    checkpoint = out / name / "checkpoints" / "latest-rank0.pt"
    if not checkpoint.exists():
        raise LossGuardError(f"the {name} run failed before its first checkpoint; see {log_path}")
    losses = read_curve(log_path, Wanted()).values
    return Outcome(process.returncode, [losses[step] for step in sorted(losses)], _nonfinite_share(checkpoint))


def _nonfinite_share(checkpoint: Path) -> float:
    import torch

    # The demo has just written this file, so it may be unpickled.
    weights = torch.load(checkpoint, map_location="cpu", weights_only=False)["state"]["model"].values()
    return sum(int((~weight.isfinite()).sum()) for weight in weights) / sum(weight.numel() for weight in weights)
