"""Reads a loss curve from the logs that people already have."""

import codecs
import gzip
import re
import zlib
from pathlib import Path

from composer_lossguard.cli.logs import composer_text, json_logs, tables
from composer_lossguard.cli.logs.columns import Curve, Wanted
from composer_lossguard.errors import InputError

MAX_BYTES = 1_000_000_000
_TOO_LARGE = "is over the limit of 1 GB. Export only the step and loss columns, or split the file"


def read_curve(path: Path, wanted: Wanted) -> Curve:
    """The format is told from the content, never from the name."""
    try:
        text = _decode(_read(path))
        if not text.strip():
            raise InputError("is empty")
        if composer_text.recognises(text):
            curve = composer_text.read(text, wanted)
        elif re.search(r"""^\s*(\{\s*["'}]|\[\s*[\[{\]])""", text[:4096], re.MULTILINE):
            curve = json_logs.read(text, wanted)
        else:
            curve = tables.read(text, wanted)
        curve.require_one_series()
        return curve
    except InputError as error:
        raise InputError(f"{path} {error}") from None


def _read(path: Path) -> bytes:
    if not path.exists():
        raise InputError("does not exist")
    if path.is_dir():
        raise InputError("is a folder. Name the log file in it")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(_TOO_LARGE)
    with path.open("rb") as file:
        try:
            content = (gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file).read(MAX_BYTES + 1)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise InputError("is a damaged gzip file") from None
    if len(content) > MAX_BYTES:
        raise InputError(_TOO_LARGE)
    return content


def _decode(content: bytes) -> str:
    head = content[:4096]
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError("is a spreadsheet or a zip archive. Save it as CSV")
    if b"brain.Event" in head:
        raise InputError("is a TensorBoard event file. Download the loss as CSV from TensorBoard")
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif head[1::2].count(0) > 0.4 * len(head):
        encoding = "utf-16-le"
    elif head[::2].count(0) > 0.4 * len(head):
        encoding = "utf-16-be"
    else:
        encoding = "utf-8-sig"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        text = content.decode("cp1252" if encoding == "utf-8-sig" else encoding, errors="replace")
    text = text.rstrip("\0\x1a")  # what a crash or an old editor leaves at the end
    if "\0" in text[:4096]:
        raise InputError("is not a text file")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
