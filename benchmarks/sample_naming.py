"""How long naming a bad row's sample holds a step, by the size of the dataset: python -m benchmarks.sample_naming"""

import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from streaming import MDSWriter, StreamingDataset
from torch.utils.data import DataLoader

from composer_lossguard.data.samples import Samples
from composer_lossguard.utils.patching import Patches

SHARD_SAMPLES, ROWS = 100_000, 64


class Tokens(StreamingDataset):
    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {"input_ids": torch.tensor(super().__getitem__(index)["tokens"], dtype=torch.long)}


def write_dataset(folder: Path, samples: int) -> None:
    """One real shard, and links to it."""
    with MDSWriter(out=str(folder), columns={"tokens": "ndarray:int32"}, size_limit=1 << 30) as writer:
        for tokens in np.random.default_rng(0).integers(50_000, size=(SHARD_SAMPLES, 16), dtype=np.int32):
            writer.write({"tokens": tokens})
    index = json.loads((folder / "index.json").read_text())
    (first,) = index["shards"]
    for number in range(1, samples // SHARD_SAMPLES):
        name = f"shard.{number:05}.mds"
        os.link(folder / first["raw_data"]["basename"], folder / name)
        index["shards"].append({**first, "raw_data": {**first["raw_data"], "basename": name}})
    (folder / "index.json").write_text(json.dumps(index))


def main() -> None:
    print("| Samples | The loader's first batch | Naming a row |\n| --- | --- | --- |")
    for size in (2_000_000, 20_000_000):
        with tempfile.TemporaryDirectory() as folder, Patches() as patches:
            write_dataset(Path(folder), size)
            loader = DataLoader(Tokens(local=folder, shuffle=True, batch_size=ROWS), ROWS)
            samples, began = Samples(loader), time.monotonic()
            samples.record(patches)
            batch, served = next(iter(loader)), time.monotonic()
            named = samples.name(batch, {"row": ROWS - 1}, epoch=0, deadline=served + 2)
            assert "sample" in named
            print(f"| {size:,} | {served - began:.1f} s | {1000 * (time.monotonic() - served):.0f} ms |")


if __name__ == "__main__":
    main()
