"""Finds and replaces what a known model cannot index, before the forward pass, with no collective and no GPU sync."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from composer_lossguard.core.rank_report import Violations
from composer_lossguard.data.vocabulary import Vocabulary
from composer_lossguard.options.sections import TokenOptions
from composer_lossguard.tokens.details import describe_bad_ids
from composer_lossguard.utils.batches import with_values
from composer_lossguard.utils.tensors import is_plain, numpy_if_on_cpu

_ENCODER_KEYS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_DECODER_KEYS = ("decoder_input_ids", "decoder_attention_mask", "labels")


class KnownInputs:
    """Checks a batch before the forward pass, for a model whose limits are certain."""

    def __init__(self, vocabulary: Vocabulary, options: TokenOptions) -> None:
        self._vocabulary = vocabulary
        self._options = options

    def replace_bad_ids(self, batch: Any) -> tuple[Any, Violations]:
        """The batch with stand-ins for its bad values. The dataset's own tensors are never written to."""
        findings = Violations()
        # Nothing in a tuple says that it holds tokens, so it takes an explicit vocab_size.
        is_pair = type(batch) in (tuple, list) and len(batch) == 2 and self._options.vocab_size is not None
        named = dict(zip(("input_ids", "labels"), batch, strict=True)) if is_pair else batch
        if not isinstance(named, Mapping):
            return batch, findings
        original = {key: value for key, value in named.items() if is_plain(value)}
        if "input_ids" not in original and not (self._vocabulary.is_encoder_decoder and "labels" in original):
            return batch, findings
        tensors = dict(original)
        for key, (limit, stand_in, allowed) in self._rules(tensors).items():
            tensors[key] = self._replace_ids(key, tensors[key], limit, stand_in, allowed, findings)
        self._cut_to_length(tensors, findings)
        changed = {key: value for key, value in tensors.items() if value is not original[key]}
        if not changed:
            return batch, findings
        repaired = with_values(named, changed)
        return type(batch)(repaired.values()) if is_pair else repaired, findings

    def _rules(self, tensors: dict[str, Tensor]) -> dict[str, tuple[int, int, frozenset[int]]]:
        """For each key that indexes something: its limit, its stand-in, and the values allowed outside the range."""
        vocabulary = self._vocabulary
        label_limit = None
        if (labels := tensors.get("labels")) is not None:
            is_per_token = vocabulary.is_encoder_decoder or labels.shape == tensors["input_ids"].shape
            # Floats may be a regression target, unless they are to be looked up in the output layer.
            if not labels.is_floating_point() or (vocabulary.has_token_head and is_per_token):
                label_limit = vocabulary.classes or (vocabulary.outputs if is_per_token and labels.ndim > 1 else None)
        decoder_stand_in = vocabulary.stand_in % (vocabulary.decoder_inputs or 1)
        rules: dict[str, tuple[int | None, int, frozenset[int]]] = {
            "input_ids": (vocabulary.inputs, vocabulary.stand_in, frozenset()),
            "decoder_input_ids": (vocabulary.decoder_inputs, decoder_stand_in, frozenset()),
            "token_type_ids": (vocabulary.token_types, 0, frozenset()),
            "position_ids": (vocabulary.positions, 0, frozenset()),
            "labels": (label_limit, self._options.ignore_index, vocabulary.ignored_labels),
        }
        return {key: (limit, new, allowed) for key, (limit, new, allowed) in rules.items() if limit and key in tensors}

    def _replace_ids(
        self, key: str, ids: Tensor, limit: int, stand_in: int, allowed: frozenset[int], findings: Violations
    ) -> Tensor:
        dtype, vocabulary = ids.dtype, self._vocabulary
        # Only a Hugging Face model is sure to index with the tensor as it is. Others may convert it themselves.
        is_used_as_it_is = vocabulary.indexes_labels_directly if key == "labels" else vocabulary.indexes_directly
        if dtype not in (torch.int64, torch.int32) or (key == "labels" and dtype != torch.int64):
            if is_used_as_it_is:
                findings.add(1, lambda: [{"key": key, "dtype": str(dtype), "hint": "convert it to torch.int64"}])
            elif ids.is_floating_point() or ids.is_complex() or dtype == torch.bool:
                return ids
        wide = ids.nan_to_num(-1, -1, -1).long() if ids.is_floating_point() else ids.long()
        values = numpy_if_on_cpu(wide)
        bad = (values < 0) | (values >= limit)
        for value in allowed:
            bad &= values != value
        if key == "labels" and vocabulary.shifts_labels and wide.ndim > 1:
            bad[..., 0] = False  # nothing predicts it
        usable = wide if is_used_as_it_is and (dtype != torch.int32 or key == "labels") else ids
        if wide.is_cpu and not bad.any():
            return usable
        mask = torch.as_tensor(bad)
        describe = partial(describe_bad_ids, key, wide, mask, limit, dtype, vocabulary)
        findings.add(int(bad.sum()) if wide.is_cpu else mask.sum(), describe)
        return wide.masked_fill(mask, stand_in).to(usable.dtype)

    def _cut_to_length(self, tensors: dict[str, Tensor], findings: Violations) -> None:
        vocabulary = self._vocabulary
        if vocabulary.longest is None or ("position_ids" in tensors and vocabulary.positions is not None):
            return
        for keys in (_ENCODER_KEYS, _DECODER_KEYS) if vocabulary.is_encoder_decoder else (("input_ids", *tensors),):
            key = next((key for key in keys if key in tensors), None)
            if key is None or tensors[key].ndim < 2 or (width := tensors[key].shape[-1]) <= vocabulary.longest:
                continue
            ids = tensors[key]
            if vocabulary.unpositioned_id is not None and width <= (vocabulary.positions or 0):
                used = (ids.numpy() != vocabulary.unpositioned_id).sum(-1).max() if ids.is_cpu else 0
                if used <= vocabulary.longest:
                    continue
            hint = "truncate the data, or raise the model's maximum sequence length"
            findings.add(1, partial(list, [{"key": key, "length": width, "limit": vocabulary.longest, "hint": hint}]))
            for name in keys:
                if name in tensors and tensors[name].ndim > 1 and tensors[name].shape[-1] == width:
                    tensors[name] = tensors[name][..., : vocabulary.longest].contiguous()
