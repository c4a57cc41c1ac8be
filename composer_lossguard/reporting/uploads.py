"""Copies the guard's files to places that outlive the node. It does so on threads, so that no step has to wait."""

import math
import tempfile
import threading
import time
from pathlib import Path

from composer_lossguard.reporting.folder import NAMES, Folder
from composer_lossguard.reporting.store import Store
from composer_lossguard.utils.text import say

# Each upload sends whole files, so incidents that follow each other closely share one.
_SECONDS_BETWEEN_UPLOADS = 10


class Uploader:
    """Copies the folder to one store. Each store has its own uploader, so that a slow one delays no other."""

    def __init__(self, store: Store, folder: Folder, sends_batches: bool) -> None:
        self._store = store
        self._folder = folder
        self._sends_batches = sends_batches
        self._upload_lock = threading.Lock()
        self._latest_thread: threading.Thread | None = None
        # While an upload is scheduled, setting this event starts it at once.
        self._start_now: threading.Event | None = None
        self._last_upload_time = -math.inf
        self._uploaded_hashes: dict[str, int] = {}
        self._has_merged = False
        self._has_warned = False

    def request(self, is_urgent: bool) -> None:
        """Schedule an upload, unless one is scheduled already. An urgent one does not wait for the rate limit."""
        start_now = self._start_now
        if start_now is None:
            start_now = threading.Event()
            self._start_now = start_now
            # A store may never answer, and only a daemon thread lets the process exit then.
            thread = threading.Thread(target=self._run_upload, args=[start_now], name="lossguard upload", daemon=True)
            self._latest_thread = thread
            thread.start()
        if is_urgent:
            start_now.set()

    def wait(self, deadline: float) -> None:
        """Wait for the latest upload until `deadline`, a value of `time.monotonic()`. Warn if it has not finished."""
        if self._latest_thread is None:
            return
        self._latest_thread.join(max(0, deadline - time.monotonic()))
        if self._latest_thread.is_alive():
            say(f"the log has not reached {self._store.place} yet, and may not")

    def _run_upload(self, start_now: threading.Event) -> None:
        """Wait for the rate limit and upload. A failure only warns, and the next request tries again."""
        earliest_start = self._last_upload_time + _SECONDS_BETWEEN_UPLOADS
        start_now.wait(max(0, earliest_start - time.monotonic()))
        with self._upload_lock:
            self._last_upload_time = time.monotonic()
            self._start_now = None
            try:
                self._merge_stored_files()
                self._upload_log_files()
                if self._sends_batches:
                    self._upload_saved_batches()
            except Exception as error:  # Each store has its own exception types.
                if not self._has_warned:
                    say(f"could not copy the log to {self._store.place}: {error}. Training goes on")
                self._has_warned = True

    def _merge_stored_files(self) -> None:
        """Merge the store's files into the local ones, once. An upload would otherwise overwrite an earlier node's."""
        if self._store.fetch is None or self._has_merged:
            return
        stored = {}
        for name in NAMES:
            content = self._store.fetch(name)
            if content:
                stored[name] = content
        files_of_other_run = self._folder.merge(stored)
        for name, content in files_of_other_run.items():
            self._put(name, content)
        self._has_merged = True

    def _upload_log_files(self) -> None:
        # If the earlier part of the run is only in a store that cannot be read back, this part needs new names.
        from_batch = self._folder.from_batch
        needs_new_names = self._store.fetch is None and from_batch is not None
        for name, content in self._folder.contents().items():
            if needs_new_names:
                name = name.replace(".", f".from-ba{from_batch}.", 1)
            self._put(name, content)

    def _upload_saved_batches(self) -> None:
        for path in self._folder.path.glob("*.safetensors"):
            if path.name not in self._uploaded_hashes:
                self._put(path.name, path.read_bytes())

    def _put(self, name: str, content: bytes) -> None:
        """Store the content under this name, unless it is unchanged since the last upload."""
        if self._uploaded_hashes.get(name) == hash(content):
            return
        with tempfile.TemporaryDirectory() as staging:
            staged = Path(staging, name)
            staged.write_bytes(content)
            self._store.put(name, staged)
        self._uploaded_hashes[name] = hash(content)
