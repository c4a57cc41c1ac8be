"""Copies the guard's files to places that outlive the node, without ever holding up a step."""

import math
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from composer_lossguard.reporting.folder import NAMES, Folder
from composer_lossguard.utils.text import say

# Each upload sends whole files, so a storm of incidents goes in portions.
_SECONDS_BETWEEN = 10


@dataclass(frozen=True)
class Store:
    """A place that the files are copied to."""

    place: str
    put: Callable[[str, Path], object]
    fetch: Callable[[str], bytes | None] | None = None
    """None where what was stored cannot be read back."""


class Uploader:
    """Copies to one store, so that a slow one delays no other. Its threads are daemons: a store may never answer."""

    def __init__(self, store: Store, folder: Folder, sends_batches: bool) -> None:
        self._store, self._folder, self._sends_batches = store, folder, sends_batches
        self._sending = threading.Lock()
        self._thread: threading.Thread | None = None
        self._start_now: threading.Event | None = None
        """Starts the upload that is waiting, if one is."""
        self._has_absorbed = self._has_warned = False
        self._sent_at = -math.inf
        self._sent: dict[str, int] = {}

    def request(self, is_urgent: bool) -> None:
        if (start_now := self._start_now) is None:
            start_now = self._start_now = threading.Event()
            self._thread = threading.Thread(target=self._upload, args=[start_now], name="lossguard upload", daemon=True)
            self._thread.start()
        if is_urgent:
            start_now.set()

    def wait(self, deadline: float) -> None:
        if self._thread:
            self._thread.join(max(0, deadline - time.monotonic()))
            if self._thread.is_alive():
                say(f"the log has not reached {self._store.place} yet, and may not")

    def _upload(self, start_now: threading.Event) -> None:
        start_now.wait(max(0, self._sent_at + _SECONDS_BETWEEN - time.monotonic()))
        with self._sending:
            self._sent_at, self._start_now = time.monotonic(), None
            try:
                self._send()
            except Exception as error:  # each store has errors of its own, and the next request tries again
                if not self._has_warned:
                    say(f"could not copy the log to {self._store.place}: {error}. Training goes on")
                self._has_warned = True

    def _send(self) -> None:
        store, folder = self._store, self._folder
        if store.fetch and not self._has_absorbed:
            # Nothing is written before this has worked: it would replace what an earlier node has left.
            self._put(folder.absorb({name: content for name in NAMES if (content := store.fetch(name))}))
            self._has_absorbed = True
        part = "" if store.fetch or folder.from_batch is None else f".from-ba{folder.from_batch}"
        self._put({name.replace(".", f"{part}.", 1): content for name, content in folder.contents().items()})
        if self._sends_batches:
            self._put({x.name: x.read_bytes() for x in folder.path.glob("*.safetensors") if x.name not in self._sent})

    def _put(self, files: dict[str, bytes]) -> None:
        for name, content in files.items():
            if self._sent.get(name) != hash(content):
                with tempfile.TemporaryDirectory() as staging:
                    Path(staging, name).write_bytes(content)
                    self._store.put(name, Path(staging, name))
                self._sent[name] = hash(content)
