"""Which sample of the dataset a row is: one of those served lately, and a fingerprint of its tokens tells which."""

import copy
import hashlib
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from composer_lossguard.data.quarantine import describe_dataset, read_quarantine_for
from composer_lossguard.errors import InputError
from composer_lossguard.hosts import datasets, foundry
from composer_lossguard.reporting.incidents import Detail
from composer_lossguard.utils.batches import token_ids
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.randomness import RandomState


def fingerprint(tokens: Any, padding: int | None) -> str:
    tokens = np.asarray(tokens, dtype=np.int64)
    if len(real := np.flatnonzero(tokens != padding)):
        tokens = tokens[real[0] : real[-1] + 1]
    return hashlib.blake2b(tokens.tobytes(), digest_size=8).hexdigest()


def _column(batch: Mapping[str, Any], key: str, row: int) -> np.ndarray | None:
    values: Any = batch.get(key)
    return values[row].cpu().numpy() if getattr(values, "shape", None) == batch["input_ids"].shape else None


def real_tokens(batch: Mapping[str, Any], row: int) -> np.ndarray:
    tokens, mask = batch["input_ids"][row].cpu().numpy(), _column(batch, "attention_mask", row)
    return tokens if mask is None else tokens[mask != 0]


def row_fingerprints(batch: Mapping[str, Any], row: int, padding: int | None, position: int | None = None) -> list[str]:
    """Of the whole row, and then of each sequence packed into it, or only of the one at `position`."""
    tokens, sequences = batch["input_ids"][row].cpu().numpy(), _column(batch, "sequence_id", row)
    found = [fingerprint(real_tokens(batch, row), padding)]
    if sequences is not None:
        numbers = np.unique(sequences) if position is None else sequences[position : position + 1]
        found += [fingerprint(tokens[sequences == number], padding) for number in numbers if number >= 0]
    return list(dict.fromkeys(found))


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


class _QuarantineCollator:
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
            pairs = zip(examples, is_listed, strict=True)
            return self.base_collator([self.STAND_IN if listed else example for example, listed in pairs])


class Samples:
    """Names the rows of one loader. It lasts as long as the loader's workers may, which is across fits."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        dataset = loader.dataset if isinstance(loader, DataLoader) else None
        can_be_indexed = datasets.is_streaming(dataset) or not isinstance(dataset, IterableDataset)
        self._dataset: Any = dataset if can_be_indexed else None
        self._served = None if self._dataset is None else datasets.ServedSamples(loader)
        self._collator = foundry.inner_collator(getattr(loader, "collate_fn", None))
        self.padding = getattr(getattr(self._collator, "tokenizer", None), "pad_token_id", None)
        self._fingerprints: dict[int, str] = {}

    def record(self, patches: Patches) -> None:
        if self._served:
            self._served.record(self.loader, patches)

    @property
    def description(self) -> str | None:
        return describe_dataset(datasets.source_size(self._dataset)) if hasattr(self._dataset, "__len__") else None

    def _fingerprint(self, index: int) -> str:
        with RandomState():  # a dataset may draw augmentations
            return example_fingerprint(self._dataset[index], self._collator, self.padding)

    def _served_with(self, wanted: str, deadline: float) -> int | None:
        """A sample that was served lately and has this fingerprint. None is read after the deadline."""
        served = self._served.latest() if self._served else []
        known = self._fingerprints = {x: self._fingerprints[x] for x in served if x in self._fingerprints}
        for index in sorted(served, key=lambda index: index not in known):
            if index not in known:
                if time.monotonic() > deadline:
                    return None
                known[index] = self._fingerprint(index)
            if known[index] == wanted:
                return index
        return None

    def name(self, batch: Any, detail: Detail, epoch: int, deadline: float) -> Detail:
        """The row's fingerprint, and its sample where that is certain."""
        if token_ids(batch) is None:
            return {}
        position = detail.get("position") if detail.get("key", "input_ids") in ("input_ids", "labels") else None
        own: str | None
        own, *packed = row_fingerprints(batch, detail["row"], self.padding, position)
        if packed and foundry.packs(getattr(self.loader, "collate_fn", None)):
            own = packed[0] if len(packed) == 1 else None
        own = detail.get("fingerprint") or own
        if own is None:
            return {"fingerprints": packed}
        if (index := self._served_with(own, deadline)) is None:
            return {"fingerprint": own}
        return {**datasets.locate(self._dataset, index), "epoch": epoch, "fingerprint": own}

    def quarantined(self, path: Path, patches: Patches) -> set[str]:
        """The fingerprints of the file's samples. Raises InputError if it does not fit this dataset."""
        size = datasets.source_size(self._dataset) if self.description else None
        quarantine = read_quarantine_for(path, size)
        found = {entry.fingerprint for entry in quarantine.entries if entry.fingerprint}
        for sample, stated in quarantine.samples_to_read:
            if size is None and not stated:
                raise InputError(f"{path} names sample {sample}, and this loader has no dataset to look it up in")
            if size is not None and (index := datasets.index_of(self._dataset, sample)) is not None:
                found.add(actual := self._fingerprint(index))
                if stated not in (None, actual):
                    raise InputError(
                        f"{path} was made for another dataset, tokenizer or max_seq_len: sample {sample} has "
                        "other tokens here"
                    )
        if foundry.is_foundry(self._collator, "Seq2SeqFinetuningCollator"):
            found.add(example_fingerprint(_QuarantineCollator.STAND_IN, self._collator, self.padding))
            patches.set(self.loader, "collate_fn", _QuarantineCollator(self.loader.collate_fn, found, self.padding))
        return found
