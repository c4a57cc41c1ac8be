"""The private names of streaming's and Hugging Face's datasets. Neither is imported unless the run uses it."""

from itertools import islice
from typing import Any

import numpy as np


def is_streaming(dataset: Any) -> bool:
    return any(
        cls.__name__ == "StreamingDataset" and cls.__module__.startswith("streaming.") for cls in type(dataset).__mro__
    )


def _kept(dataset: Any) -> np.ndarray | None:
    """Where each example of a filtered Hugging Face dataset was before the filter."""
    indices = getattr(dataset, "_indices", None) if type(dataset).__module__.startswith("datasets.") else None
    return None if indices is None else indices.column(0).to_numpy()


def source_size(dataset: Any) -> int:
    """Over all ranks, and before filtering or upsampling."""
    return int(
        dataset.num_samples if is_streaming(dataset) else len(dataset if _kept(dataset) is None else dataset.data)
    )


def index_of(dataset: Any, sample: int) -> int | None:
    """What to ask the dataset for. None if llm-foundry has filtered the sample out."""
    kept = _kept(dataset)
    return sample if kept is None else next(iter(np.flatnonzero(kept == sample).tolist()), None)


def locate(dataset: Any, index: int) -> dict[str, Any]:
    if not is_streaming(dataset):
        kept = _kept(dataset)
        return {"sample": int(index if kept is None else kept[index])}
    shard, within = map(int, dataset.spanner[index])
    place = {"sample": index, "shard": shard, "stream": int(dataset.stream_per_shard[shard])}
    return {**place, "shard_file": dataset.shards[shard].raw_data.basename, "sample_in_shard": within}


class StreamingOrder:
    """The order in which this rank's workers serve the samples of the current epoch, worked out as they did it."""

    def __init__(self, loader: Any) -> None:
        from streaming.base.batching import generate_work
        from streaming.base.world import World

        dataset, size, workers = loader.dataset, loader.batch_size, max(1, loader.num_workers)
        began, ranks = dataset.state_dict(0, from_beginning=False), dataset._parallel_rank_world
        world = World(ranks.num_nodes, ranks.ranks_per_node, workers, ranks.rank * workers)
        work = generate_work(dataset.batching_method, dataset, world, began["epoch"], began["sample_in_epoch"])
        self.is_resumed = began["sample_in_epoch"] > 0
        self._size = size
        self._ids = [ids[ids >= 0] for ids in work[world.node, world.rank_of_node]]
        self._counts = [len(ids) // size if loader.drop_last else -(-len(ids) // size) for ids in self._ids]

    def batch(self, number: int) -> list[int]:
        """Workers take turns, and one that has run out is passed over."""
        turn = min(number // len(self._ids), *self._counts)
        later = (
            (at, worker) for at in range(turn, max(self._counts)) for worker, x in enumerate(self._counts) if at < x
        )
        at, worker = next(islice(later, number - turn * len(self._ids), None), (max(self._counts), 0))
        return self._ids[worker][at * self._size : (at + 1) * self._size].tolist()
