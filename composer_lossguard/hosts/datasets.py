"""The private names of streaming's and Hugging Face's datasets. Neither is imported unless the run uses it."""

from collections.abc import Callable, Iterable, Iterator
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, get_worker_info

from composer_lossguard.utils.patching import Patches


def is_streaming(dataset: Any) -> bool:
    classes = type(dataset).__mro__
    return any(x.__name__ == "StreamingDataset" and x.__module__.startswith("streaming.") for x in classes)


def _kept(dataset: Any) -> np.ndarray | None:
    """Where each example of a filtered Hugging Face dataset was before the filter."""
    indices = getattr(dataset, "_indices", None) if type(dataset).__module__.startswith("datasets.") else None
    return None if indices is None else indices.column(0).to_numpy()


def source_size(dataset: Any) -> int:
    """Over all ranks, and before filtering or upsampling."""
    if is_streaming(dataset):
        return int(dataset.num_samples)
    return len(dataset if _kept(dataset) is None else dataset.data)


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
    return {
        **place,
        "shard_file": dataset.shards[shard].raw_data.basename,
        "sample_in_shard": within,
        "shard_samples": int(dataset.shards[shard].samples),
    }


class ServedSamples:
    """The indices that this rank's loader has lately asked its dataset for, in memory that its workers share.

    The epoch's order would tell the same, but takes minutes and tens of GB to build for billions of samples.
    """

    def __init__(self, loader: DataLoader) -> None:
        workers, rows = max(1, loader.num_workers), loader.batch_size or 1
        ahead = (loader.prefetch_factor or 0) + 2  # batches that a worker may have read, the step's own included
        shape = (workers, ahead * rows) if is_streaming(loader.dataset) else (1, (workers * ahead) * rows)
        self._rings = torch.full(shape, -1, dtype=torch.int64).share_memory_()

    def record(self, loader: DataLoader, patches: Patches) -> None:
        """Before the workers start. Streaming chooses its samples in them, and a sampler in this process."""
        if is_streaming(loader.dataset):
            patches.wrap(loader.dataset, "_each_sample_id", self._from_streaming)
        elif type(loader.batch_sampler) is BatchSampler:
            patches.set(loader.batch_sampler, "sampler", _RecordedSampler(loader.batch_sampler.sampler, self.noting))

    def _from_streaming(self, each_sample_id: Callable[..., Iterable[int]], *args: Any) -> Iterator[int]:
        return self.noting(each_sample_id(*args))

    def noting(self, indices: Iterable[Any]) -> Iterator[Any]:
        worker = get_worker_info()
        ring = self._rings[worker.id if worker else 0].numpy()
        for count, index in enumerate(indices):
            ring[count % len(ring)] = index if isinstance(index, Integral) else -1
            yield index

    def latest(self) -> list[int]:
        return [index for index in self._rings.numpy().flatten().tolist() if index >= 0]


class _RecordedSampler:
    """A sampler whose indices pass through `noting`."""

    def __init__(self, sampler: Any, noting: Callable[[Iterable[Any]], Iterator[Any]]) -> None:
        self.sampler, self._noting = sampler, noting

    def __iter__(self) -> Iterator[Any]:
        return self._noting(self.sampler)

    def __len__(self) -> int:
        return len(self.sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("sampler"), name)
