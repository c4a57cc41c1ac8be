"""Reads llm-foundry's datasets outside a run, in portions, with the samples numbered as a run numbers them."""

import inspect
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from composer_lossguard.errors import InputError

_PORTION_BYTES, _PORTION_EXAMPLES = 1 << 23, 1000

Samples = Iterator[tuple[int, Mapping[str, Any]]]


class UnreadableShard(Exception):
    """A shard is missing or damaged."""


@dataclass(frozen=True)
class Portion:
    """Samples that one worker reads at a time."""

    count: int
    read: Callable[[], Samples]
    shard_start: int = 0
    place: dict[str, Any] = field(default_factory=dict)


def build_tokenizer(name: str, kwargs: dict[str, Any]) -> Any:
    if name == "tiktoken":
        from llmfoundry.utils.builders import build_tokenizer

        return build_tokenizer(name, kwargs)
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, **kwargs)


def config_arguments(model_type: str | None) -> list[str]:
    """Return the settings that this architecture takes, or none if transformers does not know it."""
    if model_type is None:
        return []
    from transformers import CONFIG_MAPPING

    if model_type not in CONFIG_MAPPING:
        return []
    return list(inspect.signature(CONFIG_MAPPING[model_type].__init__).parameters)


def special_token_refusal(dataset: dict[str, Any], tokenizer: Any, is_finetuning: bool) -> str | None:
    """Return the error that llm-foundry's loader would raise over `eos_token_id` or `bos_token_id`, if any."""
    if tokenizer is None or not {"eos_token_id", "bos_token_id"} & dataset.keys():
        return None
    from llmfoundry.data.utils import get_text_collator, validate_ds_replication

    try:
        validate_ds_replication({**dataset, "seq_parallel_replication": 1}, tokenizer, 1)
        if not is_finetuning:
            get_text_collator({"dataset": dict(dataset)}, tokenizer, 1)
    except ValueError as error:
        return str(error).rstrip(".")
    return None


def _is_streaming(dataset: Mapping[str, Any]) -> bool:
    return dataset.get("remote") is not None or dataset.get("streams") is not None


class Finetuning:
    """The fine-tuning loader's steps from an example to a row."""

    def __init__(self, dataset: dict[str, Any], tokenizer: Any) -> None:
        from llmfoundry.data.finetuning import tasks
        from llmfoundry.data.finetuning.dataloader import build_collate_fn

        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        unpacked = {"decoder_only_format": True, **dataset, "packing_ratio": None, "max_leftover_bins_to_keep": None}
        self.collator = build_collate_fn({"dataset": {**unpacked, "pad_to_longest": True}}, tokenizer, 1)[0]
        self.is_streaming = _is_streaming(dataset)
        self.is_decoder_only = unpacked["decoder_only_format"]
        self._tokenize = partial(tasks.tokenize_formatted_example, tokenizer=tokenizer)
        self._preprocess, named = None, dataset.get("preprocessing_fn")
        if isinstance(named, dict):
            self._preprocess = tasks.dataset_constructor.get_preprocessing_fn_from_dict(named)
        elif not self.is_streaming:
            if named and os.getcwd() not in sys.path:
                sys.path.insert(0, os.getcwd())  # The function's module may be in the current folder.
            self._preprocess = tasks.dataset_constructor.get_preprocessing_fn_from_str(named, dataset.get("hf_name"))

    def tokenize(self, stored: Mapping[str, Any]) -> Any:
        if self.is_streaming and "turns" in stored:
            return stored
        return self._tokenize(self._preprocess(stored) if self._preprocess else stored)

    def collate(self, example: Any) -> tuple[np.ndarray, np.ndarray]:
        """Its tokens and its labels. Raises ValueError if no label is left."""
        row = self.collator([example])
        tokens, labels = row["input_ids"][0][row["attention_mask"][0] != 0].numpy(), row["labels"][0].numpy()
        if (labels == -100).all():
            raise ValueError
        return tokens, labels


def open_dataset(dataset: dict[str, Any], is_finetuning: bool, limit: int | None) -> tuple[int, list[Portion]]:
    """How many samples it has, and portions that cover the first `limit` of them."""
    if is_finetuning and not _is_streaming(dataset):
        rows = _load_examples(dataset)
        end = min(len(rows), limit or len(rows))
        ranges = (range(start, min(start + _PORTION_EXAMPLES, end)) for start in range(0, end, _PORTION_EXAMPLES))
        return len(rows), [Portion(len(x), partial(_examples, rows, x)) for x in ranges]
    portions, start, shard = [], 0, 0
    for stream, settings in enumerate((dataset.get("streams") or {"": dataset}).values()):
        split = settings.get("split") or dataset.get("split") or ""
        remote = settings.get("remote") and os.path.join(settings["remote"], split)
        local = None
        if "local" in settings or not remote:  # Beside a remote folder it is only a cache, which need not resolve.
            local = settings.get("local") and os.path.join(settings["local"], split)
        for info in _read_index(local, remote):
            name, count = info["raw_data"]["basename"], min(info["samples"], (limit or 1 << 62) - start)
            is_in_place = any(folder and Path(folder, name).is_file() for folder in (local, remote))
            size = max(1, info["samples"] * _PORTION_BYTES // info["raw_data"]["bytes"] if is_in_place else count)
            for first in range(0, count, size):
                within = range(first, min(first + size, count))
                place = {"shard": shard, "stream": stream, "shard_file": name}
                read = partial(_read_shard, local, remote, info, start, within)
                portions.append(Portion(len(within), read, start, place))
            start, shard = start + info["samples"], shard + 1
    return start, portions


def _load_examples(dataset: dict[str, Any]) -> Any:
    import datasets
    from llmfoundry.data.finetuning.dataloader import _download_remote_hf_dataset

    try:
        name, split = dataset["hf_name"], dataset["split"]
        if "://" in name:
            name, split = _download_remote_hf_dataset(name, split), split.replace("-", "_")
        return datasets.load_dataset(name, split=split, **(dataset.get("hf_kwargs") or {}))
    except InputError:
        raise
    except Exception as error:  # each source has errors of its own
        raise InputError(
            f"the dataset {dataset.get('hf_name')!r} cannot be loaded: {error.__cause__ or error!r}"
        ) from None


def _examples(rows: Any, indices: range) -> Samples:
    return zip(indices, rows.select(indices), strict=True)


def _fetch(local: str | None, remote: str | None, name: str, scratch: str) -> Path:
    """Where the file is, after a download to `scratch` if need be. The dataset's folders are never written to."""
    for folder in filter(None, (local, remote)):
        if Path(folder, name).is_file():
            return Path(folder, name)
    if not remote or ":" not in remote:
        raise FileNotFoundError(f"there is no {name} in {remote or local}")
    from streaming.base.storage.download import CloudDownloader

    CloudDownloader.direct_download(os.path.join(remote, name), os.path.join(scratch, name))
    return Path(scratch, name)


def _read_index(local: str | None, remote: str | None) -> list[dict[str, Any]]:
    try:
        with tempfile.TemporaryDirectory() as scratch:
            shards = json.loads(_fetch(local, remote, "index.json", scratch).read_bytes())["shards"]
            return [{**shard, "samples": int(shard["samples"])} for shard in shards]
    except Exception as error:  # each store has errors of its own
        raise InputError(f"the index of the dataset in {remote or local} cannot be read: {error}") from None


def _read_shard(local: str | None, remote: str | None, info: dict[str, Any], start: int, within: range) -> Samples:
    from streaming.base.compression import decompress
    from streaming.base.format import reader_from_json

    name = info["raw_data"]["basename"]
    try:
        with ExitStack() as stack:
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            if info.get("zip_data") and not any(x and Path(x, name).is_file() for x in (local, remote)):
                path = Path(scratch, Path(name).name)
                zipped = _fetch(local, remote, info["zip_data"]["basename"], scratch)
                path.write_bytes(decompress(info["compression"], zipped.read_bytes()))
            else:
                path = _fetch(local, remote, name, scratch)
            if path.stat().st_size != info["raw_data"]["bytes"]:
                raise ValueError(f"it has {path.stat().st_size} bytes, and the index says {info['raw_data']['bytes']}")
            reader: Any = reader_from_json(str(path.parent), None, info)
            if info["format"] != "mds":
                yield from ((start + at, reader[at]) for at in within)
                return
            # The reader opens the file for every sample. An MDS shard holds a count, the offsets, and the samples.
            file = stack.enter_context(path.open("rb"))
            file.seek(4 * (1 + within.start))
            offsets = np.frombuffer(file.read(4 * (len(within) + 1)), np.uint32).tolist()
            if offsets != sorted(offsets) or offsets[-1] > info["raw_data"]["bytes"]:
                raise ValueError("its table of offsets is damaged")
            file.seek(offsets[0])
            for at, begin, end in zip(within, offsets, offsets[1:], strict=False):
                yield start + at, reader.decode_sample(file.read(end - begin))
    except Exception as error:  # each store, compression and encoding has errors of its own
        raise UnreadableShard(f"its shard, with {info['samples']} samples, cannot be read: {error}") from None
