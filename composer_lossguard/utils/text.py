"""Text from users, and lines for the person who watches the run."""

import json
import logging
import unicodedata
from collections.abc import Sequence

log = logging.getLogger("composer_lossguard")

_UNPRINTABLE = {"Cc", "Cf", "Cs", "Zl", "Zp"}


def printable(text: str, limit: int | None = None) -> str:
    """Spell out control characters, so that users' text can neither steer a terminal nor break a line."""
    if limit is not None and len(text) > limit:
        text = text[: limit - 3] + "..."
    if text.isprintable():
        return text
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in _UNPRINTABLE else char for char in text)


def say(text: str) -> None:
    log.warning("lossguard: %s", printable(text))


def listed(items: Sequence[object], shown: int = 4) -> str:
    """Join the first few items, and count the rest."""
    head = items[:shown]
    rest = len(items) - len(head)
    return ", ".join(map(str, head)) + (f" and {rest} more" if rest > 0 else "")


def named_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {listed(ranks)}"


def decode(content: bytes) -> str:
    """UTF-8, or the UTF-16 that Windows' tools write. It drops what a crash or an old editor leaves at the end."""
    return content.decode(json.detect_encoding(content), errors="replace").replace("\ufeff", "").rstrip("\0\x1a")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def one_line(error: object, limit: int | None = None) -> str:
    return " ".join(str(error).split())[:limit]
