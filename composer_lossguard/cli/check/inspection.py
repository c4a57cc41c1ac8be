"""Finds the samples that hold ids outside the vocabulary or a long repetition, and counts their tokens."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from composer_lossguard.cli.check.findings import SampleFinding
from composer_lossguard.cli.check.rows import Row, RowReader, UnusableSample
from composer_lossguard.cli.check.settings import LoaderSettings
from composer_lossguard.cli.check.totals import Totals
from composer_lossguard.data.fingerprints import fingerprint
from composer_lossguard.data.repetition import find_repeat
from composer_lossguard.data.token_details import likely_cause

_TOKENS_PER_BLOCK = 1 << 15
_IGNORE_INDEX = -100

_Block = list[tuple[int, Row]]
"""Rows that are inspected together, each with the index of its sample."""


class Inspector:
    """Inspects the samples of one loader. It also reports each sample that has one of the sought fingerprints."""

    def __init__(self, loader: LoaderSettings, sought_fingerprints: frozenset[str]) -> None:
        self._loader = loader
        self._sought_fingerprints = sought_fingerprints
        self._reader = RowReader(loader)
        self._pad_token = loader.pad_token

    def inspect(self, samples: Iterable[tuple[int, Mapping[str, Any]]], totals: Totals) -> Iterator[SampleFinding]:
        """Yield the findings in these samples, which come with their indices, and count the samples in `totals`."""
        block: _Block = []
        block_tokens = 0
        for sample, stored in samples:
            try:
                row = self._reader.read(stored, totals)
            except UnusableSample as error:
                yield {"sample": sample, **error.finding}
                continue
            block.append((sample, row))
            block_tokens += len(row.tokens)
            if block_tokens >= _TOKENS_PER_BLOCK:
                yield from self._inspect_block(block, totals)
                block = []
                block_tokens = 0
        if block:
            yield from self._inspect_block(block, totals)

    def _inspect_block(self, block: _Block, totals: Totals) -> Iterator[SampleFinding]:
        """Count a block's tokens, and yield the findings in its rows."""
        rows = [row for _, row in block]
        all_tokens = np.concatenate([row.tokens for row in rows])
        self._count(rows, all_tokens, totals)
        if len(all_tokens) == 0:
            return

        # Nearly all samples are sound, and it is much quicker to clear them as one long row than one by one.
        needs_each_row = self._sought_fingerprints or self._loader.is_finetuning
        if needs_each_row or self._find_problem(Row(all_tokens)):
            for sample, row in block:
                yield from self._inspect_row(sample, row)

    def _inspect_row(self, sample: int, row: Row) -> Iterator[SampleFinding]:
        """Yield the row's first problem, and a finding of the kind `found` if its fingerprint is sought."""
        problem = self._find_problem(row)
        if problem is None and not self._sought_fingerprints:
            return
        identity: SampleFinding = {"sample": sample}
        # A fingerprint leaves padding out, and only the tokenizer tells which token that is.
        if self._loader.tokenizer is not None or self._sought_fingerprints:
            identity["fingerprint"] = fingerprint(row.tokens, self._pad_token)
        if problem is not None:
            yield {**identity, **problem}
        if identity.get("fingerprint") in self._sought_fingerprints:
            yield {**identity, "kind": "found"}

    def _count(self, rows: list[Row], all_tokens: np.ndarray, totals: Totals) -> None:
        """Add these rows' tokens, end tokens and lengths to `totals`."""
        totals.add(Totals(tokens=len(all_tokens), longest_row=max(len(row.tokens) for row in rows)))
        end_token = self._loader.end_token
        if end_token is None:
            return  # numpy would compare each token with None as a Python object, which is slow.

        end_tokens = int(np.count_nonzero(all_tokens == end_token))
        if self._loader.is_finetuning:
            end_labels = sum(int(np.count_nonzero(row.labels == end_token)) for row in rows)
            end_tokens = max(end_tokens, end_labels)  # A decoder's labels are not among its encoder's tokens.
        elif end_token == self._pad_token:
            end_labels = 0  # The text loader ignores every label that equals the padding token.
        else:
            end_labels = end_tokens
        totals.add(Totals(end_tokens=end_tokens, end_labels=end_labels))

    def _find_problem(self, row: Row) -> SampleFinding | None:
        """Return the first thing that is wrong with a row, or None if it is sound."""
        if len(row.tokens) == 0:
            return None
        bad_id = self._find_bad_id("input_ids", row.tokens)
        if bad_id is None and row.labels is not None:
            labels = np.where(row.labels == _IGNORE_INDEX, 0, row.labels)
            bad_id = self._find_bad_id("labels", labels)
        if bad_id is not None:
            return bad_id

        repeat = find_repeat(row.tokens, self._pad_token)
        if repeat:
            return {"kind": "repetition", "problem": f"it {repeat}", "position": repeat.position}
        return None

    def _find_bad_id(self, key: str, ids: np.ndarray) -> SampleFinding | None:
        """Describe the first id outside the vocabulary, or return None. `key` is the ids' name in the batch."""
        vocabulary = self._loader.vocabulary
        if ids.min() >= 0 and ids.max() < vocabulary:
            return None
        is_outside = (ids < 0) | (ids >= vocabulary)
        position = int(np.flatnonzero(is_outside)[0])
        bad_id = int(ids[position])

        kind = "bad_id"
        problem = f"{key} holds {ids[position]} at position {position}, outside the range 0 to {vocabulary - 1}"
        hint = likely_cause(key, bad_id, vocabulary, ids.dtype == np.int16, self._loader.tokenizer)
        if hint:
            problem += f"; {hint}"
            if "-bit" in hint:  # The hint blames the width of the integers, as in "16-bit".
                kind = "integer_type"
        return {"kind": kind, "problem": problem, "position": position, "id": bad_id}
