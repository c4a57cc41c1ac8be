"""The quarantine file: samples that are never trained on, as text that a person can edit."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from composer_lossguard.errors import InputError
from composer_lossguard.utils.text import decode, printable

_HEAD = """\
# Samples that are never trained on, for `rows.quarantine`. A line holds a sample's index in the dataset, the
# fingerprint of its tokens, or both. Add a line with just an index, or delete one, as you see fit.
"""
_SPOT_CHECKS = 4
_ENTRY = re.compile(r"(?P<sample>\d+)?\s*(?:fp:(?P<fingerprint>[0-9a-f]{16}))?", re.ASCII)


@dataclass(frozen=True)
class QuarantineEntry:
    """One line of a quarantine file: a sample, by its index or its fingerprint."""

    sample: int | None
    fingerprint: str | None
    remark: str = ""

    def as_line(self) -> str:
        sample = "" if self.sample is None else f"{self.sample} "
        fingerprint = f"fp:{self.fingerprint} " if self.fingerprint else ""
        return f"{sample}{fingerprint} # {printable(self.remark, 200)}\n"


@dataclass(frozen=True)
class Quarantine:
    """What a quarantine file holds."""

    dataset: str | None
    """Describes the dataset that the file was made for."""
    entries: list[QuarantineEntry]

    @property
    def samples_to_read(self) -> list[tuple[int, str | None]]:
        """Each sample that lacks a fingerprint, and a few with theirs. Reading one may download its shard."""
        bare: list[tuple[int, str | None]] = []
        spot_checks: list[tuple[int, str | None]] = []
        for entry in self.entries:
            if entry.sample is None:
                continue
            if entry.fingerprint:
                spot_checks.append((entry.sample, entry.fingerprint))
            else:
                bare.append((entry.sample, None))
        return bare + spot_checks[:_SPOT_CHECKS]


def describe_dataset(size: int) -> str:
    return f"{size} samples"


def read_quarantine(path: Path) -> Quarantine:
    try:
        lines = decode(path.read_bytes()).splitlines()
    except OSError as error:
        raise InputError(f"the quarantine file {path} cannot be read: {error.strerror}") from None
    dataset, entries = None, []
    for number, line in enumerate(lines, 1):
        content, _, remark = line.partition("#")
        content = " ".join(content.lower().split())
        if content.startswith("dataset:"):
            dataset = content.removeprefix("dataset:").strip()
        elif not (entry := _ENTRY.fullmatch(content)):
            raise InputError(
                f"line {number} of the quarantine file {path} holds {printable(repr(content), 60)}. It should hold "
                "one sample's index, such as 37, or fp: and a fingerprint of 16 digits"
            )
        elif content:
            sample = int(entry["sample"]) if entry["sample"] else None
            entries.append(QuarantineEntry(sample, entry["fingerprint"], remark.strip()))
    return Quarantine(dataset, entries)


def read_quarantine_for(path: Path, size: int | None) -> Quarantine:
    """Read the file, and raise InputError if it does not fit a dataset of this size, which is None if unknown."""
    quarantine = read_quarantine(path)
    if size is None:
        return quarantine
    here = describe_dataset(size)
    if quarantine.dataset and quarantine.dataset != here:
        raise InputError(f"{path} was made for another dataset: it has {quarantine.dataset}, and this one {here}")
    for sample, _ in quarantine.samples_to_read:
        if sample >= size:
            raise InputError(f"{path} names sample {sample}, and the dataset has only {here}")
    return quarantine


def write_quarantine(path: Path, dataset: str | None, entries: Iterable[QuarantineEntry]) -> int:
    """Adds to a file that is there, so that what a person wrote stays. Returns how many are new."""
    old = read_quarantine(path) if path.exists() else Quarantine(dataset, [])
    if dataset and old.dataset and dataset != old.dataset:
        raise InputError(
            f"{path} was made for a dataset of {old.dataset}, and this one has {dataset}. Name another file"
        )
    known = {name for entry in old.entries for name in (entry.sample, entry.fingerprint)} - {None}
    lines = []
    for entry in entries:
        if (entry.fingerprint if entry.sample is None else entry.sample) not in known:
            known |= {entry.sample, entry.fingerprint} - {None}
            lines.append(entry.as_line())
    head = _HEAD + (f"dataset: {dataset}\n" if dataset else "")
    if path.exists():
        head = decode(path.read_bytes()).rstrip("\r\n") + "\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(head + "".join(lines), encoding="utf-8")
    return len(lines)
