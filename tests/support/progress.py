"""Tells a hang from a slow machine. A process that hangs in a collective or on a lock uses next to no CPU time."""

import time
from contextlib import suppress

import psutil

# Idle threads and polling loops use a little.
_BUSY_SHARE = 0.05
_LOOK_EVERY = 2.0


class Progress:
    def __init__(self, pids):
        self._pids, self._used = pids, {}
        self._looked_at = self._busy_at = time.monotonic()

    def seconds_idle(self):
        now = time.monotonic()
        if now > self._looked_at + _LOOK_EVERY:
            if self._busiest() > _BUSY_SHARE * (now - self._looked_at):
                self._busy_at = now
            self._looked_at = now
        return now - self._busy_at

    def _busiest(self):
        """The most CPU time that one of the processes, or of their children, has used since the last look."""
        before, self._used = self._used, {}
        for pid in self._pids:
            with suppress(psutil.Error):
                for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
                    self._used[process.pid] = sum(process.cpu_times()[:2])
        return max((used - before.get(pid, 0) for pid, used in self._used.items()), default=0)
