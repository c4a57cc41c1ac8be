"""Tells a hang from a slow machine. A process that hangs in a collective or on a lock uses next to no CPU time."""

import time
from contextlib import suppress

import psutil

# A process is busy if it uses more than this share of a core. Idle threads and polling loops use a little.
_BUSY_SHARE = 0.05
_SECONDS_BETWEEN_CHECKS = 2.0


class Progress:
    """Follows the CPU time of some processes and of their children."""

    def __init__(self, pids):
        self._pids = pids
        self._cpu_seconds = {}
        self._checked_at = time.monotonic()
        self._busy_at = self._checked_at

    def seconds_idle(self):
        """Return how long it has been since any of the processes was busy."""
        now = time.monotonic()
        elapsed = now - self._checked_at
        if elapsed > _SECONDS_BETWEEN_CHECKS:
            if self._most_cpu_seconds_since_last_check() > _BUSY_SHARE * elapsed:
                self._busy_at = now
            self._checked_at = now
        return now - self._busy_at

    def _most_cpu_seconds_since_last_check(self):
        before = self._cpu_seconds
        self._cpu_seconds = {}
        for pid in self._pids:
            with suppress(psutil.Error):
                parent = psutil.Process(pid)
                for process in (parent, *parent.children(recursive=True)):
                    times = process.cpu_times()
                    self._cpu_seconds[process.pid] = times.user + times.system
        return max((seconds - before.get(pid, 0) for pid, seconds in self._cpu_seconds.items()), default=0)
