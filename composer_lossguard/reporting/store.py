"""The interface of a place that outlives the node, such as a bucket or a logger's artifacts."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Store:
    """A place that the guard's files are copied to."""

    place: str
    """Its name in messages."""
    put: Callable[[str, Path], object]
    """Stores a local file under a name."""
    fetch: Callable[[str], bytes | None] | None = None
    """Returns a stored file's content, or None if it is missing. A store that cannot be read back has no `fetch`."""
