"""Which sample of the dataset a row is. Its position suggests one, and its content must confirm it."""

import copy
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from composer_lossguard.data.fingerprints import fingerprint, real_tokens, row_fingerprints
from composer_lossguard.data.quarantine import describe_dataset, read_quarantine
from composer_lossguard.errors import InputError
from composer_lossguard.hosts import datasets, foundry
from composer_lossguard.reporting.incidents import Detail
from composer_lossguard.utils.batches import token_ids
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.randomness import RandomState

_SPOT_CHECKS = 4


def example_tokens(example: Any, collator: Any) -> np.ndarray:
    """The tokens that an example has in a batch. Raises ValueError for one that truncates to no label."""
    if isinstance(example, Mapping) and "turns" in example:
        return real_tokens(copy.copy(collator)([example]), 0)  # the collator remembers its first batch
    if isinstance(example, Mapping):
        tokens = np.asarray(example["input_ids"])
        return tokens[np.asarray(example["attention_mask"]) != 0] if "attention_mask" in example else tokens
    return np.asarray(example)


def example_fingerprint(example: Any, collator: Any, padding: int | None) -> str:
    try:
        return fingerprint(example_tokens(example, collator), padding)
    except ValueError:
        return fingerprint([x for turn in example["turns"] for x in (*turn["input_ids"], *turn["labels"])], padding)


class _Sieve:
    """llm-foundry's collator raises on an example with no label left. One in quarantine gets a stand-in instead."""

    STAND_IN: ClassVar[Any] = {"turns": [{"input_ids": [1, 0, 1], "labels": [0, 1, 0]}]}

    def __init__(self, collate: Callable[[Any], Any], quarantined: set[str], padding: int | None) -> None:
        self.base_collator, self._quarantined, self._padding = collate, quarantined, padding

    def __call__(self, examples: list[Any]) -> Any:
        try:
            return self.base_collator(examples)
        except ValueError:
            collator = foundry.inner_collator(self)
            is_listed = (example_fingerprint(x, collator, self._padding) in self._quarantined for x in examples)
            return self.base_collator(
                [self.STAND_IN if listed else x for x, listed in zip(examples, is_listed, strict=True)]
            )


class Samples:
    def __init__(self, loader: Any, epoch: int, batch_in_epoch: int) -> None:
        """`epoch` and `batch_in_epoch` are where the fit begins."""
        self._loader, self._began = loader, (epoch, batch_in_epoch)
        dataset = loader.dataset if isinstance(loader, DataLoader) else None
        self._is_streaming = datasets.is_streaming(dataset)
        self._dataset: Any = dataset if self._is_streaming or not isinstance(dataset, IterableDataset) else None
        self._collator = foundry.inner_collator(getattr(loader, "collate_fn", None))
        self.padding = getattr(getattr(self._collator, "tokenizer", None), "pad_token_id", None)
        self._order: tuple[int, Any] | None = None
        self._seen: tuple[tuple[int, int], list[tuple[int, str]]] | None = None

    @property
    def description(self) -> str | None:
        return describe_dataset(datasets.source_size(self._dataset)) if hasattr(self._dataset, "__len__") else None

    def _fingerprint(self, index: int) -> str:
        with RandomState():  # a dataset may draw augmentations
            return example_fingerprint(self._dataset[index], self._collator, self.padding)

    def _indices(self, epoch: int, batch_in_epoch: int) -> list[int]:
        """What the loader should have put into this rank's batch."""
        loader, size = self._loader, self._loader.batch_size
        if self._is_streaming:
            if self._order is None or self._order[0] != epoch:
                self._order = epoch, datasets.StreamingOrder(loader)
            order = self._order[1]
            return order.batch(batch_in_epoch - (self._began[1] if order.is_resumed and epoch == self._began[0] else 0))
        if isinstance(loader.sampler, DistributedSampler | SequentialSampler):
            return list(islice(loader.sampler, batch_in_epoch * size, (batch_in_epoch + 1) * size))
        return []

    def name(self, batch: Any, detail: Detail, epoch: int, batch_in_epoch: int) -> Detail:
        """The row's fingerprint, and its sample where that is certain."""
        if token_ids(batch) is None:
            return {}
        row, position = (
            detail["row"],
            detail.get("position") if detail.get("key", "input_ids") in ("input_ids", "labels") else None,
        )
        whole, *packed = row_fingerprints(batch, row, self.padding, position)
        is_packed = packed and foundry.packs(getattr(self._loader, "collate_fn", None))
        own = detail.get("fingerprint") or (
            packed[0] if is_packed and len(packed) == 1 else None if is_packed else whole
        )
        if own is None:
            return {"fingerprints": packed}
        if self._dataset is None:
            return {"fingerprint": own}
        if self._seen is None or self._seen[0] != (epoch, batch_in_epoch):
            self._seen = (epoch, batch_in_epoch), []  # stays empty if the dataset fails
            self._seen[1].extend((index, self._fingerprint(index)) for index in self._indices(epoch, batch_in_epoch))
        candidates = self._seen[1] if is_packed else self._seen[1][row : row + 1]
        matches = {index for index, candidate in candidates if candidate == own}
        if len(matches) != 1:
            return {"fingerprint": own}
        return {**datasets.locate(self._dataset, matches.pop()), "epoch": epoch, "fingerprint": own}

    def quarantined(self, path: Path, patches: Patches) -> set[str]:
        """The fingerprints of the file's samples. Raises InputError if it does not fit this dataset."""
        quarantine, here = read_quarantine(path), self.description
        if quarantine.dataset and here and quarantine.dataset != here:
            raise InputError(f"{path} was made for another dataset: it has {quarantine.dataset}, and this one {here}")
        found = {entry.fingerprint for entry in quarantine.entries if entry.fingerprint}
        numbered = [entry for entry in quarantine.entries if entry.sample is not None]
        bare = [entry for entry in numbered if not entry.fingerprint]
        if bare and here is None:
            raise InputError(f"{path} names sample {bare[0].sample}, and this loader has no dataset to look it up in")
        # Reading a sample may download its shard, so most fingerprints are taken on trust.
        for entry in bare + [entry for entry in numbered if entry.fingerprint and here][:_SPOT_CHECKS]:
            assert entry.sample is not None
            if entry.sample >= datasets.source_size(self._dataset):
                raise InputError(f"{path} names sample {entry.sample}, and the dataset has only {here}")
            if (index := datasets.index_of(self._dataset, entry.sample)) is not None:
                found.add(actual := self._fingerprint(index))
                if entry.fingerprint not in (None, actual):
                    raise InputError(
                        f"{path} was made for another dataset, tokenizer or max_seq_len: sample {entry.sample} has "
                        "other tokens here"
                    )
        if foundry.is_foundry(self._collator, "Seq2SeqFinetuningCollator"):
            found.add(example_fingerprint(_Sieve.STAND_IN, self._collator, self.padding))
            patches.set(self._loader, "collate_fn", _Sieve(self._loader.collate_fn, found, self.padding))
        return found
