"""Lists the checkpoints that Composer's saver has written, from the record that it keeps through restarts."""

import os

from composer import Logger, State
from composer.callbacks import CheckpointSaver

from composer_lossguard.hosts.savers import ComposerSaver


def saved_checkpoints(state: State, logger: Logger) -> dict[int, str]:
    """Return the checkpoints that rotation has left, by batch, as `load_path` takes them. Call it on rank 0."""
    found = {}
    for callback in state.callbacks:
        if not isinstance(callback, CheckpointSaver):
            continue
        saver = ComposerSaver(callback, state, logger)
        for file, timestamp in callback.all_saved_checkpoints_to_timestamp.items():
            path = os.path.dirname(file) if state.fsdp_sharded_state_dict_enabled else file
            if saver.store is None and os.path.exists(path):
                found[int(timestamp.batch)] = path
            elif saver.store is not None and (name := _remote_name(path, saver.folder)):
                found[int(timestamp.batch)] = saver.uri(name)
    return found


def _remote_name(staged: str, prefix: str) -> str | None:
    """Return a checkpoint's name in the store. The saver stages it under that name, in a temporary folder."""
    start = staged.rfind(f"/{prefix}/")
    if start < 0:
        return None  # It belongs to the run that this one was loaded from.
    return staged[start + 1 :]
