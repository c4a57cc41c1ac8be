"""How long naming a bad row's sample holds a step, by the size of the dataset: python -m benchmarks.sample_naming"""

import json
import logging
import statistics
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from composer import Trainer
from streaming import MDSWriter

from composer_lossguard import LossGuard
from tests.support.datasets import BAD_ID, LENGTH, build_loader, text_loader
from tests.support.models import VOCABULARY, llama
from tests.support.ranks import on_ranks
from tests.support.training import At

SHARD_SAMPLES, ROWS, STEPS, BAD_EVERY = 20_000, 64, 60, 500


def write_dataset(folder: Path, samples: int) -> None:
    """One real shard, and links to it."""
    rows = np.random.default_rng(0).integers(3, VOCABULARY, (SHARD_SAMPLES, LENGTH), dtype=np.int32)
    rows[::BAD_EVERY, 5] = BAD_ID
    with MDSWriter(out=str(folder), columns={"tokens": "ndarray:int32"}) as writer:
        for tokens in rows:
            writer.write({"tokens": tokens})
    index = json.loads((folder / "index.json").read_text())
    (first,) = index["shards"]
    for number in range(1, samples // SHARD_SAMPLES):
        name = f"shard.{number:05}.mds"
        (folder / name).hardlink_to(folder / first["raw_data"]["basename"])
        index["shards"].append({**first, "raw_data": {**first["raw_data"], "basename": name}})
    (folder / "index.json").write_text(json.dumps(index))


def time_steps(folder: Path) -> tuple[list[float], list[int]]:
    """The seconds of each step, and the steps that named a sample. In the first, streaming builds the epoch's order."""
    times, records = [], list[dict[str, Any]]()
    Trainer(
        model=llama(),
        train_dataloader=build_loader(text_loader(local=str(folder), shuffle_block_size=1 << 18), ROWS),
        max_duration=f"{STEPS}ba",
        device_train_microbatch_size=ROWS,
        callbacks=[
            LossGuard(rows="drop", folder=folder / "log", on_incident=records.append),
            *(At(event, lambda state: times.append(time.monotonic())) for event in ("fit_start", "batch_end")),
        ],
        device="cpu",
        progress_bar=False,
    ).fit()
    assert all("sample" in record["details"][0] for record in records)
    return np.diff(times).tolist(), [record["batch"] for record in records]


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print("| Samples | First step | Ordinary step | Slowest step that names a sample |\n" + "| --- " * 4 + "|")
    for size in (2_000_000, 20_000_000):
        with tempfile.TemporaryDirectory() as folder:
            write_dataset(Path(folder), size)
            # In a process of its own, because streaming's threads go on reading until it ends.
            ((seconds, naming_steps),) = on_ranks(1, partial(time_steps, Path(folder)))
        ordinary, naming = statistics.median(seconds), max(seconds[step] for step in naming_steps if step)
        print(f"| {size:,} | {seconds[0]:.1f} s | {1000 * ordinary:.0f} ms | {1000 * naming:.0f} ms |")


if __name__ == "__main__":
    main()
