"""How fast `lossguard check` reads tokenized shards, beside merely reading them: python -m benchmarks.check_speed"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import yaml
from streaming import LocalDataset, MDSWriter

VOCABULARY, LENGTH = 50_000, 2048


def measure(folder: Path, samples: int) -> str:
    chance, data = np.random.default_rng(0), folder / f"data{samples}"
    with MDSWriter(out=str(data), columns={"tokens": "ndarray:int32"}) as writer:
        for _ in range(samples):
            writer.write({"tokens": (chance.zipf(1.2, LENGTH) % VOCABULARY).astype(np.int32)})
    began, dataset = time.monotonic(), LocalDataset(str(data))
    tokens = sum(len(dataset[index]["tokens"]) for index in range(samples))
    reading = time.monotonic() - began

    loader = {"name": "text", "dataset": {"local": str(data), "max_seq_len": LENGTH}}
    (folder / "train.yaml").write_text(yaml.safe_dump({"model": {"vocab_size": VOCABULARY}, "train_loader": loader}))
    command = [sys.executable, "-m", "composer_lossguard", "check", str(folder / "train.yaml"), "--json"]
    began, process = time.monotonic(), subprocess.Popen(command, stdout=subprocess.PIPE)
    assert process.stdout is not None
    result = json.load(process.stdout)
    peak = os.wait4(process.pid, 0)[2].ru_maxrss / 1000
    per_core = tokens / result["seconds"] / len(os.sched_getaffinity(0))
    rates = " | ".join(f"{count / 1e6:.0f}M" for count in (tokens, tokens / reading, per_core))
    return f"| {rates} | {time.monotonic() - began:.1f} s | {peak:.0f} MB |"


if __name__ == "__main__":
    print(
        "| Tokens | Merely reading, a second | `check`, a second and core | Whole command | Largest process |\n"
        + "| --- " * 5
        + "|"
    )
    with tempfile.TemporaryDirectory() as name:
        for count in (20_000, 200_000):
            print(measure(Path(name), count), flush=True)
