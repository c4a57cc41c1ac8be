"""A log as a stream of text that can be read several times, and never is in memory as a whole."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from composer_lossguard.errors import InputError

_HEAD_BYTES = 1 << 16
_LONGEST_LINE = 1 << 20
_NOT_TEXT = re.compile("\x1b\\[[0-9;?]*[A-Za-z]|[\0\x1a\ufeff]")


class Source:
    """One log file."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise InputError("does not exist")
        if not path.is_file():
            raise InputError("is not a file, and cannot be read twice. Save it first")
        self._path = path
        with self._bytes() as file:
            head = file.read(_HEAD_BYTES)
        if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise InputError("is a spreadsheet or a zip archive. Save it as CSV")
        self.is_tensorboard = b"brain.Event" in head[:4096]
        self._encoding = json.detect_encoding(head)
        text = head.decode(self._encoding, errors="replace").rstrip("\0\x1a")
        if "\0" in text[:4096] and not self.is_tensorboard:
            raise InputError("is not a text file")
        self.head = _NOT_TEXT.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
        if not self.head.strip():
            raise InputError("is empty")
        self.is_torn = False
        """Whether the line that was read last has no end."""

    @contextmanager
    def _bytes(self) -> Iterator[Any]:
        with self._path.open("rb") as file:
            try:
                yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            except (EOFError, zlib.error, gzip.BadGzipFile):
                raise InputError("is a damaged gzip file") from None

    @contextmanager
    def text(self) -> Iterator[IO[str]]:
        with self._bytes() as file, io.TextIOWrapper(file, self._encoding, errors="replace") as text:
            yield text

    def lines(self) -> Iterator[str]:
        """Without colours. A carriage return, as progress bars write it, ends a line too."""
        with self.text() as text:
            for line in iter(partial(text.readline, _LONGEST_LINE), ""):
                self.is_torn = line[-1] != "\n"
                yield line if line[:-1].isprintable() and not self.is_torn else _NOT_TEXT.sub("", line)
