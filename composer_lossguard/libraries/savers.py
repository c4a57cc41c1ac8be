"""Wraps Composer's and llm-foundry's checkpoint savers, and loads a checkpoint in the middle of a run."""

import os
import shutil
from collections.abc import Callable, Container, Sequence
from pathlib import PurePosixPath
from typing import Any

from composer import Logger, State
from composer.algorithms import EMA
from composer.callbacks import CheckpointSaver
from composer.utils import checkpoint, format_name_with_dist, format_name_with_dist_and_time, parse_uri
from torch.distributed.checkpoint import CheckpointException

from composer_lossguard.errors import SetupError
from composer_lossguard.libraries import foundry
from composer_lossguard.libraries.algorithms import MoEBalancerAlgorithm
from composer_lossguard.utils.patching import Patches, missing_attributes

# Composer reaches Azure through libcloud, and its uploader keeps only that name.
_SCHEMES_BY_BACKEND = {"libcloud": "azure"}


def missing_names() -> list[str]:
    """Return the names that this module relies on and the installed Composer lacks."""
    return missing_attributes((CheckpointSaver, "_save_checkpoint"), (CheckpointSaver, "_rotate_checkpoints"))


def uri_of(remote_folder: str, name: str) -> str:
    """Return the URI of an object in the same bucket as `remote_folder`."""
    scheme, bucket, _ = parse_uri(remote_folder)
    if bucket:
        return f"{scheme}://{bucket}/{name}"
    return f"{scheme}:/{name}"


class Saver:
    """Wraps one of llm-foundry's savers, whose exports cannot be resumed from. `ComposerSaver` extends it."""

    can_be_loaded = False

    def __init__(self, callback: Any, state: State, logger: Logger) -> None:
        self._callback = callback
        self._state = state
        self._logger = logger

    def wrap_save(self, patches: Patches, wrapper: Callable[..., Any]) -> None:
        """Route each of the callback's saves through `wrapper`."""
        if not hasattr(self._callback, "_save_checkpoint"):
            name = type(self._callback).__name__
            raise SetupError(f"this version of {name} has no _save_checkpoint, so it cannot be guarded")
        patches.wrap(self._callback, "_save_checkpoint", wrapper)

    def next_path(self) -> str | None:
        """Return the path or URI of what is saved now, or None if it only goes to MLflow's registry."""
        callback = self._callback
        if getattr(callback, "final_register_only", False) and callback._is_last_batch(self._state):
            return None
        name = getattr(callback, "huggingface_folder_name_fstr", None) or callback.filename_format_str
        pattern = os.path.join(callback.save_dir_format_str, name)
        path = format_name_with_dist_and_time(pattern, self._state.run_name, self._state.timestamp)
        uploader = callback.remote_ud
        if uploader is None:
            return path
        scheme = _SCHEMES_BY_BACKEND.get(uploader.remote_backend_name, uploader.remote_backend_name)
        return uri_of(f"{scheme}://{uploader.remote_bucket_name}", path)

    def expired_by_next_save(self) -> list[str]:
        """Return the checkpoints that rotation would delete if one more were saved now."""
        return []


class ComposerSaver(Saver):
    """Wraps Composer's own CheckpointSaver."""

    can_be_loaded = True

    @property
    def store(self) -> Any | None:
        """The object store that it uploads to, or None if its folder is local."""
        uploader = self._callback.remote_uploader
        if uploader is None or not self._callback.remote_file_name:
            return None
        return uploader.remote_backend

    @property
    def folder(self) -> str:
        """The folder that it saves to: a local path, or a prefix in `store`."""
        if self.store is None:
            return format_name_with_dist(self._callback.folder, self._state.run_name)
        object_name = self._callback.remote_file_name.format(self._state).lstrip("/")
        return str(PurePosixPath(object_name).parent)

    @property
    def saves_weights_only(self) -> bool:
        return bool(self._callback.weights_only)

    @property
    def kept(self) -> int | None:
        """How many checkpoints rotation keeps, or None if it sets no such limit. Remote ones are never deleted."""
        count = self._callback.num_checkpoints_to_keep
        if count > 0 and self.store is None:
            return count
        return None

    def uri(self, name: str) -> str:
        """Return the URI of an object in `store`. A local path is returned as it is."""
        if self.store is None:
            return name
        return uri_of(self._callback.remote_uploader.remote_folder, name)

    def next_path(self) -> str | None:
        """Return the `load_path` of a checkpoint that is saved now, or None if it will be deleted at once."""
        if self.store is not None:
            object_name = self._fill_in(self._callback.remote_file_name)
            return self.uri(object_name.lstrip("/"))
        if self._callback.num_checkpoints_to_keep == 0:
            return None
        return self._fill_in(self._callback.filename)

    def _fill_in(self, pattern: Any) -> str:
        """Format a file name pattern for this batch, as rank 0's file or the folder of a sharded checkpoint."""
        state = self._state
        name = pattern.format(state, keep_placeholders=True)
        if state.fsdp_sharded_state_dict_enabled:
            name = os.path.dirname(checkpoint.get_save_filename(state, name))
        name = name.replace("{rank}", "0")
        return format_name_with_dist_and_time(name, state.run_name, state.timestamp)

    def load_path(self, saved_file: str) -> str:
        """Return the path of the checkpoint that a saved file belongs to. A sharded checkpoint is a folder."""
        if self._state.fsdp_sharded_state_dict_enabled:
            return os.path.dirname(saved_file)
        return saved_file

    def expired_by_next_save(self) -> list[str]:
        if self.kept is None:
            return []
        saved_files = self._callback.saved_checkpoints
        expired_count = max(0, len(saved_files) + 1 - self.kept)
        return [self.load_path(path) for path in saved_files[:expired_count]]

    def delete(self, path: str) -> None:
        """Delete a local checkpoint of an earlier start, which the saver no longer rotates. Call it on rank 0."""
        if os.path.isdir(path):
            shutil.rmtree(path)
        elif os.path.exists(path):
            os.remove(path)

    def spare_from_rotation(self, patches: Patches, pinned: Callable[[], Container[str | None]]) -> None:
        """Keep rotation from deleting the checkpoints that `pinned()` names at that time."""
        saver = self._callback

        def rotate_unpinned(rotate: Callable[..., None], sharding_enabled: bool = False) -> None:
            expired = saver.saved_checkpoints[: -saver.num_checkpoints_to_keep]
            spared = [path for path in expired if self.load_path(path) in pinned()]
            # Hide them from the saver while it rotates, and then list them again as its oldest.
            saver.saved_checkpoints[:] = [path for path in saver.saved_checkpoints if path not in spared]
            rotate(sharding_enabled=sharding_enabled)
            saver.saved_checkpoints[:0] = spared

        patches.wrap(saver, "_rotate_checkpoints", rotate_unpinned)

    def rotates(self, path: str) -> bool:
        """Return whether the checkpoint lies in a folder from which this saver deletes old ones."""
        if self.kept is None:
            return False
        folder = os.path.abspath(self.folder) + os.sep
        return os.path.abspath(path).startswith(folder)

    def rotate(self) -> None:
        """Delete the checkpoints that were spared and are no longer pinned."""
        if 0 <= self._callback.num_checkpoints_to_keep < len(self._callback.saved_checkpoints):
            self._callback._rotate_checkpoints(sharding_enabled=self._state.fsdp_sharded_state_dict_enabled)

    def finish_uploads(self) -> None:
        """Wait for the files to be uploaded, and upload the `latest` link, as the saver does at the end of a fit."""
        self._callback.fit_end(self._state, self._logger)

    @property
    def has_uploaded(self) -> bool:
        """Whether the uploads of this rank's files have ended. A failed one is left for the saver to raise."""
        # The tasks that wait to upload `latest` poll only every 30 seconds, so they are left out.
        link_tasks = [task for task, _, _ in self._callback.symlink_upload_tasks]
        uploads = [future for future in self._callback.remote_uploader.futures if future not in link_tasks]
        return all(upload.done() for upload in uploads)


def find_savers(state: State, logger: Logger) -> list[Saver]:
    """Return a wrapper for each callback that writes checkpoints, with Composer's own first."""
    savers: list[Saver] = []
    for callback in state.callbacks:
        if isinstance(callback, CheckpointSaver):
            savers.append(ComposerSaver(callback, state, logger))
    for callback in foundry.find_callbacks(state.callbacks, "HuggingFaceCheckpointer", "MonolithicCheckpointSaver"):
        savers.append(Saver(callback, state, logger))
    return savers


def loaded_path(state: State) -> str | None:
    """Return the checkpoint that the run began from. A link such as `latest` is resolved, since later saves move it."""
    if not state.load_path:
        return None
    path = _of_rank_0(state.load_path, state)
    if os.path.islink(path):
        return os.path.join(os.path.dirname(path), os.readlink(path))
    return path


def has_loaded(state: State, load_path: str | None) -> bool:
    """Return whether the run began from the checkpoint that this `load_path` names, however that is spelt."""
    if not load_path or not state.load_path:
        return False
    return os.path.realpath(_of_rank_0(load_path, state)) == os.path.realpath(_of_rank_0(state.load_path, state))


def _of_rank_0(pattern: str, state: State) -> str:
    return format_name_with_dist(str(pattern).replace("{rank}", "0"), state.run_name)


class CheckpointReader:
    """Loads a checkpoint into a running Trainer, without rewinding the clock, the data or the schedule."""

    def __init__(self, state: State, logger: Logger, savers: list[Saver]) -> None:
        self._state = state
        self._logger = logger
        composer_savers = [saver for saver in savers if isinstance(saver, ComposerSaver)]
        self._remote_savers = [saver for saver in composer_savers if saver.store is not None]
        self.can_load_in_mid_run = not state.load_monolith_rank0_only  # Such a load wraps the model in FSDP again.
        self.has_checkpoints = bool(composer_savers or state.load_path)
        self.has_full_checkpoints = self.has_checkpoints and not state.fsdp_sharded_state_dict_enabled

    def _locate(self, path: str) -> tuple[Any | None, str]:
        """Return (object store, name in it) for a checkpoint in a saver's store, and (None, path) for any other."""
        for saver in self._remote_savers:
            if path.startswith(saver.uri("")):
                _, _, object_name = parse_uri(path)
                return saver.store, object_name
        return None, path

    def is_remote(self, path: str) -> bool:
        """Return whether the checkpoint is in the object store of one of the run's savers."""
        store, _ = self._locate(path)
        return store is not None

    def has_uploaded(self) -> bool:
        """Return whether this rank's uploads of checkpoints have all ended."""
        return all(saver.has_uploaded for saver in self._remote_savers)

    def is_missing(self, path: str) -> bool:
        """Return whether the checkpoint is known to be gone. A store that cannot be reached may still have it."""
        store, name = self._locate(path)
        if self._state.fsdp_sharded_state_dict_enabled:
            name = os.path.join(name, ".metadata")
        try:
            if store:
                return not store.get_object_size(name)
            return not os.path.isfile(name)
        except Exception as error:  # Each store has its own exception types.
            return isinstance(error, FileNotFoundError)

    def read(self, path: str, besides_the_model: Sequence[str]) -> None:
        """Load the model from a checkpoint, and the parts of Composer's State that `besides_the_model` names.

        Of the algorithms, only EMA and the MoE balancer load their state.
        """
        wanted_keys = {"model", "is_model_ddp", *besides_the_model}
        loaded_keys: set[str] = set()

        def drop_unwanted(stored: dict[str, Any]) -> None:
            stored.pop("rng", None)
            stored["state"] = {key: value for key, value in stored["state"].items() if key in wanted_keys}
            loaded_keys.update(stored["state"])

        self._load(path, drop_unwanted)
        if besides_the_model and "optimizers" not in loaded_keys:
            # The optimizer's state was built up on the damaged weights, and must not outlive them.
            for optimizer in self._state.optimizers:
                optimizer.state.clear()

    def _load(self, path: str, drop_unwanted: Callable[[dict[str, Any]], None]) -> None:
        """Run Composer's loader on what `drop_unwanted` leaves of the checkpoint."""
        store, name = self._locate(path)
        with Patches() as patches:
            for algorithm in self._state.algorithms:
                if not isinstance(algorithm, EMA | MoEBalancerAlgorithm):
                    patches.set(algorithm, "load_state_dict", lambda stored: None)
            # Hide the mesh. Given a hybrid one, Composer downloads on one replica and has only some ranks broadcast
            # whole files, through the GPU. Without it, each node downloads its own shards and all ranks make the same
            # collectives.
            patches.set(self._state, "device_mesh", None)
            try:
                checkpoint.load_checkpoint(
                    name, self._state, self._logger, store, progress_bar=False, ignore_keys=drop_unwanted
                )
            except CheckpointException as error:  # torch derives it from BaseException.
                cause, _ = next(iter(error.failures.values()))
                raise OSError(f"{type(cause).__name__}: {cause}") from error
