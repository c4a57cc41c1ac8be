"""Composer's and llm-foundry's checkpoint savers, and reading a checkpoint back in mid-run."""

import os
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
from composer_lossguard.utils.patching import Patches, absent


def missing_names() -> list[str]:
    return absent((CheckpointSaver, "_save_checkpoint"), (CheckpointSaver, "_rotate_checkpoints"))


def uri_of(remote_folder: str, name: str) -> str:
    scheme, bucket, _ = parse_uri(remote_folder)
    return f"{scheme}://{bucket}/{name}" if bucket else f"{scheme}:/{name}"


class Saver:
    """Any callback that writes checkpoints."""

    can_be_loaded = False

    def __init__(self, callback: Any, state: State, logger: Logger) -> None:
        self._callback, self._state, self._logger = callback, state, logger

    def wrap_save(self, patches: Patches, wrapper: Callable[..., Any]) -> None:
        if not hasattr(self._callback, "_save_checkpoint"):
            name = type(self._callback).__name__
            raise SetupError(f"this version of {name} has no _save_checkpoint, so it cannot be guarded")
        patches.wrap(self._callback, "_save_checkpoint", wrapper)

    def next_path(self) -> str | None:
        """What a save made now will be known by, or None if it does not last."""
        return f"what {type(self._callback).__name__} saved at batch {int(self._state.timestamp.batch)}"


class ComposerSaver(Saver):
    """Composer's own CheckpointSaver."""

    can_be_loaded = True

    @property
    def store(self) -> Any | None:
        """The object store of a remote folder."""
        uploader = self._callback.remote_uploader
        return uploader.remote_backend if uploader is not None and self._callback.remote_file_name else None

    @property
    def folder(self) -> str:
        """A local path, or a prefix in `store`."""
        if self.store is None:
            return format_name_with_dist(self._callback.folder, self._state.run_name)
        return str(PurePosixPath(self._callback.remote_file_name.format(self._state).lstrip("/")).parent)

    @property
    def kept(self) -> int | None:
        """How many of its checkpoints rotation leaves, if not all. Remote ones are never deleted."""
        count = self._callback.num_checkpoints_to_keep
        return count if count > 0 and self.store is None else None

    def uri(self, name: str) -> str:
        return name if self.store is None else uri_of(self._callback.remote_uploader.remote_folder, name)

    def next_path(self) -> str | None:
        """As `load_path` takes it: rank 0's file, or the folder of a sharded checkpoint."""
        saver, state = self._callback, self._state
        if self.store is None and saver.num_checkpoints_to_keep == 0:
            return None
        pattern = saver.filename if self.store is None else saver.remote_file_name
        name = pattern.format(state, keep_placeholders=True)
        if state.fsdp_sharded_state_dict_enabled:
            name = os.path.dirname(checkpoint.get_save_filename(state, name))
        name = format_name_with_dist_and_time(name.replace("{rank}", "0"), state.run_name, state.timestamp)
        return name if self.store is None else self.uri(name.lstrip("/"))

    def spare_from_rotation(self, patches: Patches, pinned: Callable[[], Container[str | None]]) -> None:
        saver = self._callback

        def rotate(original: Callable[..., None], sharding_enabled: bool = False) -> None:
            due = saver.saved_checkpoints[: -saver.num_checkpoints_to_keep]
            spared = [path for path in due if (os.path.dirname(path) if sharding_enabled else path) in pinned()]
            saver.saved_checkpoints[:] = [path for path in saver.saved_checkpoints if path not in spared]
            original(sharding_enabled=sharding_enabled)
            saver.saved_checkpoints[:0] = spared

        patches.wrap(saver, "_rotate_checkpoints", rotate)

    def rotates(self, path: str) -> bool:
        """Whether this checkpoint is in the saver's folder, where it deletes the old ones."""
        return self.kept is not None and os.path.abspath(path).startswith(os.path.abspath(self.folder) + os.sep)

    def rotate(self) -> None:
        """Delete what was spared and is no longer pinned."""
        if 0 <= self._callback.num_checkpoints_to_keep < len(self._callback.saved_checkpoints):
            self._callback._rotate_checkpoints(sharding_enabled=self._state.fsdp_sharded_state_dict_enabled)

    def finish_uploads(self) -> None:
        """The files, and the `latest` link, which the saver sends only at the end of a fit."""
        self._callback.fit_end(self._state, self._logger)

    @property
    def has_uploaded(self) -> bool:
        """This rank's files. A failed upload is left for the saver to raise."""
        checks = [check for check, _, _ in self._callback.symlink_upload_tasks]  # these look only every 30 seconds
        return all(future.done() for future in self._callback.remote_uploader.futures if future not in checks)


def find_savers(state: State, logger: Logger) -> list[Saver]:
    own = [ComposerSaver(x, state, logger) for x in state.callbacks if isinstance(x, CheckpointSaver)]
    others = foundry.among(state.callbacks, "HuggingFaceCheckpointer", "MonolithicCheckpointSaver")
    return [*own, *(Saver(callback, state, logger) for callback in others)]


def loaded_path(state: State) -> str | None:
    """The checkpoint that the run began from, by a name that later saves will not move."""
    if not state.load_path:
        return None
    path = format_name_with_dist(str(state.load_path).replace("{rank}", "0"), state.run_name)
    return os.path.join(os.path.dirname(path), os.readlink(path)) if os.path.islink(path) else path


class CheckpointReader:
    """Reads a checkpoint into a running Trainer. The clock, the data and the schedule go on."""

    def __init__(self, state: State, logger: Logger, savers: list[Saver]) -> None:
        self._state, self._logger = state, logger
        own = [saver for saver in savers if isinstance(saver, ComposerSaver)]
        self._remote = [saver for saver in own if saver.store is not None]
        self.can_load_in_mid_run = not state.load_monolith_rank0_only  # such a load wraps the model anew
        self.has_checkpoints = bool(own or state.load_path)
        self.has_full_checkpoints = self.has_checkpoints and not state.fsdp_sharded_state_dict_enabled

    def _locate(self, path: str) -> tuple[Any | None, str]:
        saver = next((saver for saver in self._remote if path.startswith(saver.uri(""))), None)
        return (saver.store, parse_uri(path)[2]) if saver else (None, path)

    def is_remote(self, path: str) -> bool:
        return self._locate(path)[0] is not None

    def has_uploaded(self) -> bool:
        return all(saver.has_uploaded for saver in self._remote)

    def is_missing(self, path: str) -> bool:
        store, name = self._locate(path)
        name = os.path.join(name, ".metadata") if self._state.fsdp_sharded_state_dict_enabled else name
        try:
            return not (store.get_object_size(name) if store else os.path.isfile(name))
        except Exception as error:  # each store has errors of its own, which may pass
            return isinstance(error, FileNotFoundError)

    def read(self, path: str, besides_the_model: Sequence[str]) -> None:
        """`besides_the_model` are keys of the State. Of the algorithms, only EMA and the MoE balancer go back."""
        state, (store, name) = self._state, self._locate(path)
        kept, loaded = {"model", "is_model_ddp", *besides_the_model}, set()

        def keep_only_what_goes_back(stored: dict[str, Any]) -> None:
            stored.pop("rng", None)
            stored["state"] = {key: value for key, value in stored["state"].items() if key in kept}
            loaded.update(stored["state"])

        with Patches() as patches:
            for algorithm in state.algorithms:
                if not isinstance(algorithm, EMA | MoEBalancerAlgorithm):
                    patches.set(algorithm, "load_state_dict", lambda stored: None)
            # Given a hybrid mesh, Composer downloads on one replica and has only some ranks broadcast whole files,
            # through the GPU. Without one, each node downloads its own shards and all ranks make the same collectives.
            patches.set(state, "device_mesh", None)
            try:
                checkpoint.load_checkpoint(
                    name, state, self._logger, store, progress_bar=False, ignore_keys=keep_only_what_goes_back
                )
            except CheckpointException as error:  # torch derives it from BaseException
                cause, _ = next(iter(error.failures.values()))
                raise OSError(f"{type(cause).__name__}: {cause}") from error
        if besides_the_model and "optimizers" not in loaded:  # what damaged weights taught it must go
            for optimizer in state.optimizers:
                optimizer.state.clear()
