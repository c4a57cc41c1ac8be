"""Batches of a next-token task: how their labels line up with their inputs, and the same with random text."""

from typing import Any

import torch

from composer_lossguard.utils.batches import token_ids, with_values


def label_offset(batch: Any, ignore_index: int) -> int | None:
    """0 if the labels are the inputs, 1 if the loader has shifted them, and None if this is no next-token task."""
    ids, labels = token_ids(batch), token_ids(batch, "labels")
    if ids is None or labels is None or ids.shape != labels.shape:
        return None
    for offset in (0, 1):
        targets, sources = labels[:, : ids.shape[1] - offset], ids[:, offset:]
        is_target = targets != ignore_index
        if is_target.sum() > 1 and torch.equal(targets[is_target], sources[is_target]):
            return offset
    return None


def random_text(batch: Any, offset: int, ignore_index: int, seed: int) -> tuple[Any, Any]:
    """The batch with random tokens wherever it has a label, and the same with other random labels.

    A model that cannot see its labels does equally badly on both. A prefix without labels is left as it is.
    """
    generator = torch.Generator().manual_seed(seed)
    ids, labels = batch["input_ids"].clone(), batch["labels"]
    is_target = labels != ignore_index
    pool = labels[is_target]
    own, other = (
        labels.masked_scatter(is_target, pool[torch.randint(len(pool), pool.shape, generator=generator)])
        for _ in range(2)
    )
    kept = ids.shape[1] - offset
    ids[:, offset:] = own[:, :kept].where(is_target[:, :kept], ids[:, offset:]).to(ids.dtype)
    leakable = with_values(batch, {"input_ids": ids, "labels": own})
    return leakable, with_values(leakable, {"labels": other})
