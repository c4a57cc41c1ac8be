"""Turns a stored sample into the row that llm-foundry's loader would give the model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from composer_lossguard.cli.check.findings import SampleFinding
from composer_lossguard.cli.check.settings import LoaderSettings
from composer_lossguard.cli.check.totals import Totals
from composer_lossguard.data.fingerprints import example_fingerprint
from composer_lossguard.errors import InputError
from composer_lossguard.libraries import foundry_data
from composer_lossguard.utils.text import one_line


@dataclass(frozen=True)
class Row:
    """The token ids of one sample, after truncation."""

    tokens: np.ndarray
    labels: np.ndarray | None = None
    """None for the text loader, whose labels are its tokens."""


class UnusableSample(Exception):
    """A sample cannot be turned into a row."""

    def __init__(self, kind: str, problem: str) -> None:
        self.finding: SampleFinding = {"kind": kind, "problem": problem}


class RowReader:
    """Reads samples as one `text` or `finetuning` loader would."""

    def __init__(self, loader: LoaderSettings) -> None:
        self._loader = loader
        type_name = loader.dataset.get("token_encoding_type", "int64")
        try:
            self._dtype = np.dtype(type_name)
        except TypeError:
            raise InputError(f"token_encoding_type: {type_name} is no integer type") from None
        self._finetuning = None
        if loader.is_finetuning:
            self._finetuning = foundry_data.Finetuning(loader.dataset, loader.require_tokenizer())

    def read(self, stored: Mapping[str, Any], totals: Totals) -> Row:
        """Return the sample's row, and add what truncation cuts to `totals`. Raise UnusableSample if it has no row."""
        if self._finetuning is None:
            return self._read_text(stored, totals)
        return self._read_example(self._finetuning, stored, totals)

    def _read_text(self, stored: Mapping[str, Any], totals: Totals) -> Row:
        """Read a sample of the text loader, which holds either text or token ids."""
        if "text" in stored:
            tokenizer = self._loader.require_tokenizer()
            tokens = np.array(tokenizer(stored["text"])["input_ids"], int)
        elif "tokens" in stored:
            tokens = self._decode_ids(stored["tokens"])
        else:
            raise InputError(f"the text loader needs a column `text` or `tokens`, and the data has {', '.join(stored)}")

        totals.cut_tokens += max(0, len(tokens) - self._loader.max_seq_len)
        tokens = tokens[: self._loader.max_seq_len]
        if "text" not in stored:
            self._check_width(stored["tokens"], tokens)
        return Row(tokens)

    def _read_example(self, finetuning: foundry_data.Finetuning, stored: Mapping[str, Any], totals: Totals) -> Row:
        """Read a sample of the finetuning loader, with llm-foundry's own tokenization and collator."""
        if "input_ids" in stored and finetuning.is_streaming:
            stored = {"turns": [self._decode_turn(stored)]}
        try:
            example = finetuning.tokenize(stored)
        except Exception as error:  # llm-foundry has a class for each way in which an example can be malformed.
            raise UnusableSample("malformed", one_line(error, 300)) from None
        self._count_truncation(example["turns"], finetuning.is_decoder_only, totals)

        try:
            tokens, labels = finetuning.collate(example)
        except (ValueError, IndexError):
            problem = f"no label is left after truncating to {self._loader.max_seq_len} tokens"
            unusable = UnusableSample("no_label", problem)
            if all(turn["labels"] for turn in example["turns"]):
                fingerprint = example_fingerprint(example, finetuning.collator, self._loader.pad_token)
                unusable.finding["fingerprint"] = fingerprint
            raise unusable from None
        return Row(tokens, labels)

    def _count_truncation(self, turns: list[dict[str, Any]], is_decoder_only: bool, totals: Totals) -> None:
        """Add an example's response to `totals`, with the tokens that truncation cuts from it."""
        length = sum(len(turn["labels"]) for turn in turns)
        if is_decoder_only:  # Otherwise the prompt goes to the encoder, and leaves the response the whole length.
            length += sum(len(turn["input_ids"]) for turn in turns)
        totals.responses += 1
        if length > self._loader.max_seq_len:
            totals.cut_responses += 1
            totals.cut_tokens += length - self._loader.max_seq_len

    def _decode_turn(self, stored: Mapping[str, Any]) -> dict[str, list[int]]:
        """Return the prompt and the response of an example that was tokenized before it was stored."""
        turn = {}
        for key in ("input_ids", "labels"):
            ids = self._decode_ids(stored[key])[: self._loader.max_seq_len]
            self._check_width(stored[key], ids)
            turn[key] = ids.tolist()
        return turn

    def _decode_ids(self, stored: Any) -> np.ndarray:
        """Return the token ids in a stored array or in raw bytes. Raise UnusableSample if they are not integers."""
        if isinstance(stored, bytes):
            if len(stored) % self._dtype.itemsize:
                raise _wrong_encoding_type(f"its {len(stored)} bytes are no whole number of {self._dtype}")
            return np.frombuffer(stored, self._dtype)
        ids = np.asarray(stored)
        if ids.size and ids.dtype.kind not in "iu":
            raise UnusableSample("integer_type", f"its tokens are stored as {ids.dtype}, which is no integer type")
        return ids

    def _check_width(self, stored: Any, ids: np.ndarray) -> None:
        """Raise UnusableSample if these ids come from raw bytes that were written with a wider integer type."""
        if not isinstance(stored, bytes) or len(ids) < 16:
            return
        # Ids that are read at half their width have a 0 in every odd position.
        if ids[1] or ids[3]:  # This clears nearly every sample, and is much quicker than the whole test.
            return
        if ids[::2].any() and not ids[1::2].any():
            raise _wrong_encoding_type(f"every other id is 0, so it was written wider than {self._dtype}")


def _wrong_encoding_type(problem: str) -> UnusableSample:
    return UnusableSample("integer_type", f"{problem}; check token_encoding_type")
