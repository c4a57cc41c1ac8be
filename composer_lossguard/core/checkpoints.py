"""Keeps non-finite state out of checkpoints, and the last good checkpoint out of rotation."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from composer_lossguard.core.restore_points import RestorePoint, RestorePoints
from composer_lossguard.libraries.ranks import Ranks
from composer_lossguard.libraries.savers import ComposerSaver, Saver
from composer_lossguard.reporting.reporter import IncidentReporter
from composer_lossguard.utils.patching import Patches

_SECONDS_FOR_UPLOADS = 3600

Admit = Callable[[], RestorePoint | None]


class CheckpointKeeper:
    """Stands between Composer's and llm-foundry's savers and the disk."""

    def __init__(self, savers: list[Saver], points: RestorePoints) -> None:
        self._savers, self._points = savers, points
        self._rotating = [saver for saver in savers if isinstance(saver, ComposerSaver)]
        self._pins: set[str | None] = set()
        self._written: dict[Saver, list[str]] = {saver: [] for saver in savers}

    def guard(self, patches: Patches, admit: Admit) -> None:
        """`admit` describes the state that is about to be saved, or gives None to keep it from being saved."""
        for saver in self._savers:
            saver.wrap_save(patches, partial(self._save, saver, admit))
        for saver in self._rotating:
            saver.spare_from_rotation(patches, lambda: self._pins)

    def begin_fit(self) -> None:
        for saver in self._rotating:  # after a resume, it rotates the earlier checkpoints too
            self._written[saver] = [x.path for x in self._points.checkpoints if x.path and saver.rotates(x.path)]
        self.update_pins()

    def _save(self, saver: Saver, admit: Admit, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if (point := admit()) is None:
            return
        # Before the save, so that a run that resumes from this checkpoint knows of it too.
        if (path := saver.next_path()) and (saver.can_be_loaded or not self._rotating):
            self._points.add_checkpoint(replace(point, path=path, can_be_loaded=saver.can_be_loaded))
        save(*args, **kwargs)
        if path:
            self._written[saver].append(path)
        self._forget_rotated()

    def update_pins(self) -> None:
        """Let go of a checkpoint once a newer one has proved good."""
        if self._points.checkpoints or self._pins:
            self._pin({checkpoint.path for checkpoint in self._points.pinned})

    def release_pins(self) -> None:
        """A run that ends well leaves the files that it would leave unguarded."""
        self._pin(set())

    def _pin(self, pins: set[str | None]) -> None:
        if pins != self._pins:
            self._pins = pins
            for saver in self._rotating:
                saver.rotate()
            self._forget_rotated()

    def _forget_rotated(self) -> None:
        """Worked out on every rank alike, because only some of them write and delete the files."""
        for saver in self._rotating:
            written = self._written[saver]
            kept = self._pins.union(written[-saver.kept :] if saver.kept else written)
            self._points.forget_checkpoints(set(written) - kept)
            self._written[saver] = [path for path in written if path in kept]

    def finish_uploads(self, ranks: Ranks, reporter: IncidentReporter) -> None:
        """After a halt. One rank's upload may take longer than the others would wait in a single collective."""

        def finish() -> None:
            with reporter.only_warning("finish uploading the checkpoints"):
                for saver in self._rotating:
                    saver.finish_uploads()

        if any(saver.store is not None for saver in self._rotating):
            uploading = threading.Thread(target=finish, name="lossguard checkpoint upload", daemon=True)
            uploading.start()
            ranks.wait_until(lambda: not uploading.is_alive(), _SECONDS_FOR_UPLOADS)
