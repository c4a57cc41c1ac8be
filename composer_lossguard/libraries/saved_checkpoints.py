"""Lists what a run has saved. Composer's saver keeps a record through restarts, and llm-foundry's keep none."""

import os
from collections.abc import Mapping

from composer import Logger, State
from composer.callbacks import CheckpointSaver

from composer_lossguard.libraries.savers import ComposerSaver


def saved_checkpoints(state: State, logger: Logger, exports: Mapping[int, str] | None = None) -> dict[int, str]:
    """Return Composer's checkpoints by batch, or else the `exports` that the guard has seen. Call it on rank 0."""
    return loadable_checkpoints(state, logger) or dict(exports or {})


def loadable_checkpoints(state: State, logger: Logger) -> dict[int, str]:
    """Return the checkpoints that still exist, by batch, as `load_path` takes them. Call it on rank 0."""
    checkpoints = {}
    for callback in state.callbacks:
        if not isinstance(callback, CheckpointSaver):
            continue
        saver = ComposerSaver(callback, state, logger)
        for path, timestamp in callback.all_saved_checkpoints_to_timestamp.items():
            load_path = _load_path(saver.load_path(path), saver)
            if load_path is not None:
                checkpoints[int(timestamp.batch)] = load_path
    return checkpoints


def _load_path(local_path: str, saver: ComposerSaver) -> str | None:
    """Return the path or URI of the checkpoint that was written to `local_path`, or None if it is not there."""
    if saver.store is None:
        return local_path if os.path.exists(local_path) else None
    # The saver stages a remote checkpoint in a temporary folder, under the name that it will have in the store.
    start = local_path.rfind(f"/{saver.folder}/")
    if start < 0:
        return None  # It belongs to the run that this one was loaded from.
    return saver.uri(local_path[start + 1 :])
