"""Keeps non-finite state out of checkpoints, and the last good one out of rotation."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from composer_lossguard.hosts.savers import ComposerSaver, Saver
from composer_lossguard.step.restore_points import RestorePoint, RestorePoints
from composer_lossguard.utils.patching import Patches


class CheckpointKeeper:
    def __init__(self, savers: list[Saver], fallbacks: RestorePoints) -> None:
        self._savers, self._fallbacks = savers, fallbacks
        self._rotating = [saver for saver in savers if isinstance(saver, ComposerSaver)]
        self._pins: set[str | None] = set()
        self._written: dict[Saver, list[str]] = {saver: [] for saver in savers}

    def guard(self, patches: Patches, admit: Callable[[], RestorePoint | None]) -> None:
        """`admit` describes the state that is about to be saved, or gives None to keep it from being saved."""
        for saver in self._savers:
            saver.wrap_save(patches, partial(self._save, saver, admit))
        for saver in self._rotating:
            saver.spare_from_rotation(patches, lambda: self._pins)

    def _save(
        self,
        saver: Saver,
        admit: Callable[[], RestorePoint | None],
        save: Callable[..., None],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if (fallback := admit()) is None:
            return
        # Before the save, so that a run that resumes from this checkpoint knows of it too.
        if (path := saver.next_path()) and (saver.can_be_loaded or not self._rotating):
            self._fallbacks.add_checkpoint(replace(fallback, path=path, can_be_loaded=saver.can_be_loaded))
        save(*args, **kwargs)
        self._written[saver] += filter(None, [path])
        self._forget_rotated()

    def update_pins(self) -> None:
        """Let go of a checkpoint once a newer one has proved good."""
        self._pin({checkpoint.path for checkpoint in self._fallbacks.pinned})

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
            self._fallbacks.forget_checkpoints(set(written) - kept)
            self._written[saver] = [path for path in written if path in kept]

    def finish_uploads(self) -> None:
        for saver in self._rotating:
            saver.finish_uploads()
