"""Places that outlive the node, such as a shared folder, a bucket or a logger's artifacts."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

# The guard's files go into a folder of this name, beside the checkpoints or among a logger's files.
SUBFOLDER = "lossguard"


@dataclass(frozen=True)
class Store:
    """A place that the guard's files are copied to."""

    place: str
    """Its name in messages."""
    put: Callable[[str, Path], object]
    """Stores a local file under a name."""
    fetch: Callable[[str], bytes | None] | None = None
    """Returns a stored file's content, or None if it is missing. A store that cannot be read back has no `fetch`."""


def folder_store(folder: Path) -> Store:
    """Return a store that keeps its files in a folder of the file system."""

    def put(name: str, source: Path) -> None:
        # Copy and then rename, so that a reader never sees half a file.
        folder.mkdir(parents=True, exist_ok=True)
        temporary = folder / f".{name}.part"
        shutil.copyfile(source, temporary)
        temporary.replace(folder / name)

    def fetch(name: str) -> bytes | None:
        try:
            return (folder / name).read_bytes()
        except FileNotFoundError:
            return None

    return Store(str(folder), put, fetch)
