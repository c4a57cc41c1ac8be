"""`lossguard demo`: two real llm-foundry runs at too high a rate, one guarded and one not."""

import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import TextIO

import yaml
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from composer_lossguard.cli.demo.outcome import Outcome, read_outcome
from composer_lossguard.cli.report.page import write_page
from composer_lossguard.cli.report.summary import read_run
from composer_lossguard.cli.terminal import plain, say, show_table, terminal
from composer_lossguard.errors import InputError, LossGuardError
from composer_lossguard.utils.text import counted

# This file marks a folder as the demo's, which a later demo may overwrite.
_MARKER = ".lossguard-demo"
_MAX_RANKS = 2
_BATCH_HEADER = re.compile(r"\[batch=(?P<finished>\d+)/")
_GUARD_MESSAGE = re.compile(r"\blossguard: .*")


def run_demo(out: Path) -> None:
    """Train both runs in the folder `out`, compare them in a table, and write the guarded run's report."""
    if find_spec("llmfoundry") is None:
        raise LossGuardError("the demo trains through llm-foundry. Install composer-lossguard with its foundry extra")
    import torch

    from composer_lossguard.cli.demo.data import write_data

    uses_gpus = torch.cuda.device_count() > 0
    if uses_gpus:
        ranks = min(_MAX_RANKS, torch.cuda.device_count())
        devices = counted(ranks, "GPU")
    else:
        ranks = _MAX_RANKS
        devices = f"{ranks} CPU ranks"

    _claim_folder(out)
    write_data(out)
    batches = _write_configs(out, ranks)
    say(f"Training a small MPT on {devices}, twice, at far too high a learning rate, with two faults injected.")
    guarded = _train(out, "guarded", batches, ranks, uses_gpus)
    unguarded = _train(out, "unguarded", batches, ranks, uses_gpus)

    _show_comparison(guarded, unguarded)
    write_page(read_run(out / "guarded"), out / "report.html")
    say(f"The report is {out / 'report.html'}. Both configurations and logs are beside it.")
    if not guarded.is_healthy:
        raise LossGuardError(f"the guarded run did not end well; see {out / 'guarded.log'}")


def _claim_folder(out: Path) -> None:
    """Create the folder, or clear an earlier demo's runs out of it. Raise InputError if it holds anything else."""
    if out.exists() and not (out / _MARKER).exists():
        is_empty_folder = out.is_dir() and not any(out.iterdir())
        if not is_empty_folder:
            raise InputError(f"{out} exists and is not from an earlier demo. Give --out a new or empty folder")
    for name in ("guarded", "unguarded"):
        shutil.rmtree(out / name, ignore_errors=True)
    out.mkdir(parents=True, exist_ok=True)
    (out / _MARKER).touch()


def _write_configs(out: Path, ranks: int) -> int:
    """Write guarded.yaml and unguarded.yaml, and return the number of batches in a run."""
    template = (files("composer_lossguard.cli.demo") / "demo.yaml").read_text()
    text = template.replace("rank: 1", f"rank: {ranks - 1}")  # With a single GPU, there is no rank 1 to inject into.
    (out / "guarded.yaml").write_text(text)

    config = yaml.safe_load(text)
    del config["callbacks"]["loss_guard"]
    config["run_name"] = "unguarded"
    (out / "unguarded.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return int(config["max_duration"].removesuffix("ba"))


def _train(out: Path, name: str, batches: int, ranks: int, uses_gpus: bool) -> Outcome:
    """Train NAME.yaml in a subprocess, with its output in NAME.log, and return how the run ended."""
    log_path = out / f"{name}.log"
    with (
        log_path.open("w", encoding="utf-8") as log,
        subprocess.Popen(
            train_command(f"{name}.yaml", ranks),
            cwd=out,
            env=offline_environment(out, uses_gpus),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as process,
    ):
        _follow_output(process.stdout or (), log, name, batches)

    checkpoint = out / name / "checkpoints" / "latest-rank0.pt"
    if not checkpoint.exists():
        raise LossGuardError(f"the {name} run failed before its first checkpoint; see {log_path}")
    return read_outcome(process.returncode, log_path, checkpoint)


def _follow_output(lines: Iterable[str], log: TextIO, name: str, batches: int) -> None:
    """Copy a run's output to its log. The terminal gets only a progress bar and the guard's messages."""
    columns = [TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()]
    with Progress(*columns, console=terminal()) as progress:
        task = progress.add_task(f"{name:9}", total=batches)
        for line in lines:
            log.write(line)
            header = _BATCH_HEADER.match(line)
            message = _GUARD_MESSAGE.search(line)
            if header:
                progress.update(task, completed=int(header["finished"]))
            elif message:
                progress.console.print(plain(message[0], "yellow"), soft_wrap=True)


def _show_comparison(guarded: Outcome, unguarded: Outcome) -> None:
    """Print the two outcomes side by side."""
    with_guard = guarded.describe()
    without_guard = unguarded.describe()
    rows = [(heading, with_guard[heading], without_guard[heading]) for heading in with_guard]
    show_table(("", "With loss_guard", "Without"), rows)


def train_command(config: str, ranks: int) -> list[str]:
    """Return the command that trains a YAML through llm-foundry, with ranks that meet on the loopback interface."""
    address = ["--master_addr", "127.0.0.1", "--master_port", str(free_port())]
    return ["composer", "-n", str(ranks), *address, "-c", "llmfoundry", "train", config]


def free_port() -> int:
    """Return a port on the loopback interface that nothing uses at the moment."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def offline_environment(folder: Path, uses_gpus: bool = False) -> dict[str, str]:
    """Return the environment for a run that needs no network.

    The run finds this Python's own `composer`, uses one thread a rank, and keeps its caches inside `folder`.
    """
    environment = {
        **os.environ,
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONUNBUFFERED": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "HF_HOME": str(folder.absolute() / "cache"),
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_OFFLINE": "1",
    }
    if uses_gpus:
        environment["NCCL_SOCKET_IFNAME"] = "lo"
    else:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment
