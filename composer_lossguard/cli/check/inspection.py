"""What is wrong with a sample."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from composer_lossguard.cli.check.settings import Settings
from composer_lossguard.data.fingerprints import example_fingerprint, fingerprint
from composer_lossguard.data.repetition import longest_repeat
from composer_lossguard.errors import InputError
from composer_lossguard.libraries import foundry_data
from composer_lossguard.tokens.details import likely_cause
from composer_lossguard.utils.text import one_line

_BLOCK_TOKENS = 1 << 15
_IGNORED = -100

Finding = dict[str, Any]


class _Fault(Exception):
    """A sample cannot be read as a row."""

    def __init__(self, kind: str, problem: str) -> None:
        self.finding: Finding = {"kind": kind, "problem": problem}


def _wrong_type(problem: str) -> _Fault:
    return _Fault("integer_type", f"{problem}; check token_encoding_type")


@dataclass(frozen=True)
class _Read:
    """A sample, as a row."""

    sample: int
    tokens: np.ndarray
    labels: np.ndarray | None = None


class Inspector:
    """Reads a sample as llm-foundry's loader would."""

    def __init__(self, settings: Settings, sought: frozenset[str]) -> None:
        self._settings, self._wanted_fingerprints, dataset = settings, sought, settings.dataset
        self._length = dataset["max_seq_len"]
        try:
            self._type = np.dtype(dataset.get("token_encoding_type", "int64"))
        except TypeError:
            raise InputError(f"token_encoding_type: {dataset['token_encoding_type']} is no integer type") from None
        self._finetuning = foundry_data.Finetuning(dataset, self._tokenizer()) if settings.is_finetuning else None
        self._padding = getattr(settings.tokenizer, "pad_token_id", None)
        self.counts: Counter[str] = Counter()
        """Of tokens, end tokens and truncation, over the samples that have been read."""

    def _tokenizer(self) -> Any:
        if self._settings.tokenizer is None:
            raise InputError(self._settings.tokenizer_problem)
        return self._settings.tokenizer

    def _truncated(self, tokens: np.ndarray) -> np.ndarray:
        if self._finetuning is None:
            self.counts["cut_tokens"] += max(0, len(tokens) - self._length)
        return tokens[: self._length]

    def _integers(self, stored: Any) -> np.ndarray:
        if not isinstance(stored, bytes):
            if (values := np.asarray(stored)).dtype.kind not in "iu" and values.size:
                raise _Fault("integer_type", f"its tokens are stored as {values.dtype}, which is no integer type")
            return self._truncated(values)
        if len(stored) % self._type.itemsize:
            raise _wrong_type(f"its {len(stored)} bytes are no whole number of {self._type}")
        values = self._truncated(np.frombuffer(stored, self._type))
        if len(values) >= 16 and not (values[1] or values[3]) and values[::2].any() and not values[1::2].any():
            raise _wrong_type(f"every other id is 0, so it was written wider than {self._type}")
        return values

    def _read(self, sample: int, stored: Mapping[str, Any]) -> _Read:
        if self._finetuning is None:
            if "text" in stored:
                return _Read(sample, self._truncated(np.array(self._tokenizer()(stored["text"])["input_ids"], int)))
            if "tokens" not in stored:
                raise InputError(
                    f"the text loader needs a column `text` or `tokens`, and the data has {', '.join(stored)}"
                )
            return _Read(sample, self._integers(stored["tokens"]))
        if "input_ids" in stored and self._finetuning.is_streaming:
            stored = {"turns": [{key: self._integers(stored[key]).tolist() for key in ("input_ids", "labels")}]}
        try:
            example = self._finetuning.tokenize(stored)
        except Exception as error:  # llm-foundry has a class for each way in which an example can be malformed
            raise _Fault("malformed", one_line(error, 300)) from None
        prompt = sum(len(turn["input_ids"]) for turn in example["turns"])
        response = sum(len(turn["labels"]) for turn in example["turns"])
        # An encoder and its decoder each take the whole length.
        cut = max(0, (prompt + response if self._finetuning.is_decoder_only else response) - self._length)
        self.counts.update(responses=1, cut_responses=cut > 0, cut_tokens=cut)
        try:
            return _Read(sample, *self._finetuning.collate(example))
        except (ValueError, IndexError):
            fault = _Fault("no_label", f"no label is left after truncating to {self._length} tokens")
            if all(turn["labels"] for turn in example["turns"]):
                fault.finding["fingerprint"] = example_fingerprint(example, self._finetuning.collator, self._padding)
            raise fault from None

    def inspect(self, samples: Iterable[tuple[int, Mapping[str, Any]]]) -> Iterator[Finding]:
        block: list[_Read] = []
        size = 0
        for sample, stored in samples:
            try:
                block.append(self._read(sample, stored))
            except _Fault as fault:
                yield {"sample": sample, **fault.finding}
                continue
            if (size := size + len(block[-1].tokens)) >= _BLOCK_TOKENS:
                yield from self._inspect_block(block)
                block, size = [], 0
        yield from self._inspect_block(block)

    def _inspect_block(self, block: list[_Read]) -> Iterator[Finding]:
        """Nearly all samples are sound, and many at once are much quicker to clear than each on its own."""
        joined = np.concatenate([read.tokens for read in block]) if block else np.zeros(0)
        self._count(block, joined)
        if not len(joined) or not (self._wanted_fingerprints or self._finetuning or self._problem(_Read(0, joined))):
            return
        for read in block:
            problem = self._problem(read) if len(read.tokens) else None
            if not (problem or self._wanted_fingerprints):
                continue
            named: Finding = {"sample": read.sample}
            if self._settings.tokenizer is not None or self._wanted_fingerprints:  # padding is no part of a fingerprint
                named["fingerprint"] = fingerprint(read.tokens, self._padding)
            if problem:
                yield {**named, **problem}
            if named.get("fingerprint") in self._wanted_fingerprints:
                yield {**named, "kind": "found"}

    def _count(self, block: list[_Read], joined: np.ndarray) -> None:
        end = self._settings.end_token
        end_tokens = int(np.count_nonzero(joined == end))
        if self._finetuning:
            end_labels = sum(int(np.count_nonzero(read.labels == end)) for read in block)
            end_tokens = max(end_tokens, end_labels)  # A decoder's labels are not among its encoder's tokens.
        else:  # the text loader ignores every label that equals the padding token
            end_labels = 0 if end == self._padding else end_tokens
        self.counts.update(tokens=len(joined), end_tokens=end_tokens, end_labels=end_labels)
        self.counts["longest"] = max([self.counts["longest"], *(len(read.tokens) for read in block)])

    def _problem(self, read: _Read) -> Finding | None:
        limit = self._settings.vocabulary
        labels = None if read.labels is None else np.where(read.labels == _IGNORED, 0, read.labels)
        for key, ids in (("input_ids", read.tokens), ("labels", labels)):
            if ids is not None and (ids.min() < 0 or ids.max() >= limit):
                position = int(np.flatnonzero((ids < 0) | (ids >= limit))[0])
                hint = likely_cause(key, int(ids[position]), limit, ids.dtype == np.int16, self._settings.tokenizer)
                problem = f"{key} holds {ids[position]} at position {position}, outside the range 0 to {limit - 1}"
                kind = "integer_type" if hint and "-bit" in hint else "bad_id"
                problem += f"; {hint}" if hint else ""
                return {"kind": kind, "problem": problem, "position": position, "id": int(ids[position])}
        if repeat := longest_repeat(read.tokens, self._padding):
            return {"kind": "repetition", "problem": f"it {repeat}", "position": repeat.position}
        return None
