"""Times the commands on small, usual and ten times larger inputs: python -m benchmarks.cli_speed [COMMAND...]

A figure is the CPU time of the whole command, with its start and its worker processes.
"""

import json
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import yaml

SIZES = (300, 30_000, 300_000)
"""The numbers of steps, incidents or samples."""
LOG_FORMATS = {
    "CSV": ("step,loss\n", "{step},{loss}\n"),
    "CSV with decimal commas": ("step;loss\n", "{step};{with_comma}\n"),
    "JSON Lines": ("", '{{"step": {step}, "loss": {loss}, "lr": 0.001}}\n'),
    "a console log": ("", "[batch={step}/9]:\n\t Train time/batch: {step}\n\t Train loss/train/total: {loss}\n"),
}
LAYERS = 32
STABILITY_INTERVAL = 50
VOCABULARY = 50_000
ROW_LENGTH = 2048

Timing = tuple[str, str, float]
"""A command, its input, and the seconds that it took."""


def cpu_seconds(folder: Path, *arguments: str) -> float:
    """Run `lossguard` in this folder, and return the CPU time that it took."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(
        [sys.executable, "-m", "composer_lossguard", *arguments], cwd=folder, check=True, capture_output=True
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def noisy_losses(steps: int, final_loss: float = 3) -> list[str]:
    """Return a loss curve that goes from 4 to `final_loss`, as a log holds it."""
    noise = np.random.default_rng(0).normal(0, 0.05, steps)
    return [f"{loss:.4f}" for loss in np.linspace(4, final_loss, steps) + noise]


def time_scan(folder: Path, steps: int) -> Iterator[Timing]:
    losses = noisy_losses(steps)
    for name, (header, row) in LOG_FORMATS.items():
        rows = [row.format(step=step, loss=loss, with_comma=loss.replace(".", ",")) for step, loss in enumerate(losses)]
        (folder / "log").write_text(header + "".join(rows))
        yield "scan", f"Steps, as {name}", cpu_seconds(folder, "scan", "log")


def time_report(folder: Path, size: int) -> Iterator[Timing]:
    write_run(folder, steps=size, incidents=1, divergence="warn")
    yield "report", "Steps of a run with the defaults", cpu_seconds(folder, "report", ".")
    yield "report --html", "Steps of a run with the defaults", cpu_seconds(folder, "report", ".", "--html", "page.html")

    # The guard has not looked for a divergence in this run, so the report judges the curve itself.
    write_run(folder, steps=size, incidents=1, divergence="ignore")
    yield "report", "Steps of a run under `minimal`", cpu_seconds(folder, "report", ".")
    write_run(folder, steps=size, incidents=1, divergence="ignore", final_loss=9)
    yield "report", "Steps of a diverged run under `minimal`", cpu_seconds(folder, "report", ".")

    write_run(folder, steps=size, incidents=size // 5, divergence="warn")
    yield "report --html", "Steps, with a fifth skipped", cpu_seconds(folder, "report", ".", "--html", "page.html")


def write_run(folder: Path, steps: int, incidents: int, divergence: str, final_loss: float = 3) -> None:
    """Write the guard's files for a finished run. `divergence` is the option of that name."""
    about = {"status": "finished", "facts": {"options": {"divergence": {"action": divergence}}}}
    (folder / "run.json").write_text(json.dumps(about))

    with (folder / "history.csv").open("w") as history:
        print("batch,loss,grad_norm,lr", file=history)
        for batch, loss in enumerate(noisy_losses(steps, final_loss)):
            print(f"{batch},{loss},{loss},0.001", file=history)

    with (folder / "measurements.csv").open("w") as measurements:
        print("batch,name,part,value", file=measurements)
        for batch in range(0, steps, STABILITY_INTERVAL):
            for layer in range(LAYERS):
                print(
                    f"{batch},attention_logit,blocks.{layer}.attn,{20 + layer + batch / steps:.5g}", file=measurements
                )

    with (folder / "incidents.jsonl").open("w") as log:
        for batch in range(0, 5 * incidents, 5):
            rank = batch % 64
            detail = {"rank": rank, "host": f"node-{rank // 8}", "microbatch": 0, "term": "total"}
            record = {"batch": batch, "cause": "nonfinite_loss", "action": "skip", "ranks": [rank]}
            print(json.dumps({**record, "message": f"batch {batch} skipped", "details": [detail]}), file=log)


def time_check(folder: Path, samples: int) -> Iterator[Timing]:
    from streaming import MDSWriter

    tokens = np.random.default_rng(0).zipf(1.2, samples + ROW_LENGTH) % VOCABULARY
    tokens = tokens.astype(np.int32)
    with MDSWriter(out=str(folder / "data"), columns={"tokens": "ndarray:int32"}) as writer:
        for start in range(samples):
            writer.write({"tokens": tokens[start : start + ROW_LENGTH]})

    config = yaml.safe_load((Path(__file__).parents[1] / "yamls" / "cpu.yaml").read_text())
    config["max_seq_len"] = ROW_LENGTH
    config["model"]["vocab_size"] = VOCABULARY
    config["train_loader"] = {"name": "text", "dataset": {"local": "data", "max_seq_len": ROW_LENGTH}}
    (folder / "train.yaml").write_text(yaml.safe_dump(config))
    yield "check", f"Samples of {ROW_LENGTH:,} tokens, in MDS shards", cpu_seconds(folder, "check", "train.yaml")


COMMANDS = {"scan": time_scan, "report": time_report, "check": time_check}


def main(commands: list[str]) -> None:
    print("| Command | Input | " + " | ".join(f"{size:,}" for size in SIZES) + " |")
    print("| --- " * (2 + len(SIZES)) + "|")
    for name in commands:
        cells: dict[tuple[str, str], list[str]] = {}
        for size in SIZES:
            with tempfile.TemporaryDirectory() as folder:
                for command, subject, seconds in COMMANDS[name](Path(folder), size):
                    cells.setdefault((command, subject), []).append(f"{seconds:.1f} s")
        for (command, subject), times in cells.items():
            print(f"| `{command}` | {subject} | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list(COMMANDS))
