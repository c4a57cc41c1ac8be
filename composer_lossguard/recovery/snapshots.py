"""Going back to a snapshot in host memory, each rank to its own shard, or to a checkpoint."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from composer_lossguard.core.restore_points import RestorePoint
from composer_lossguard.core.state_copy import (
    SCHEDULED,
    Averages,
    Buffers,
    LossScale,
    OptimizerState,
    Part,
    StateCopy,
    Weights,
)
from composer_lossguard.errors import SetupError
from composer_lossguard.extra_passes.lockstep import Lockstep
from composer_lossguard.libraries import fsdp
from composer_lossguard.libraries.ranks import Ranks
from composer_lossguard.libraries.savers import CheckpointReader
from composer_lossguard.libraries.train_state import TrainState
from composer_lossguard.recovery import host_memory
from composer_lossguard.recovery.host_memory import HostStorage, aligned_size
from composer_lossguard.reporting.console import Notices
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.tensors import local_values, nonfinite, tensors_in

_SECONDS_FOR_UPLOADS = 3600
_SECONDS_BEFORE_EACH_TRY = (0, 1, 4)
_SCALER_AND_EMA = ("scaler", "algorithms")


class CheckpointLoader:
    """Every rank calls it alike, and gets the same answer."""

    def __init__(self, reader: CheckpointReader, ranks: Ranks, notices: Notices) -> None:
        self._reader, self._ranks, self._notices = reader, ranks, notices
        self._lockstep = Lockstep(ranks)
        self.is_usable = reader.can_load_in_mid_run

    @property
    def has_checkpoints(self) -> bool:
        """Whether the run saves or began from checkpoints that can be loaded."""
        return self.is_usable and self._reader.has_checkpoints

    @property
    def remedy(self) -> str:
        """What to do if a load does not fit in host memory."""
        if self._reader.has_full_checkpoints:
            return "set fsdp_config.state_dict_type: sharded, since every rank loads a full checkpoint whole"
        return "free host memory, since each rank keeps a copy of its state there during a load"

    def bytes_to_load(self, model: nn.Module, state_per_weight: float) -> float:
        """On one rank. Of a full checkpoint, each holds the whole file."""
        if not (self.is_usable and self._reader.has_full_checkpoints):
            return 0
        shards = fsdp.flat_shards(model)
        sizes = [(p.numel() * p.element_size() * shards.get(id(p), 1), p.requires_grad) for p in model.parameters()]
        return math.fsum(size * (state_per_weight if is_trained else 1) for size, is_trained in sizes)

    def missing(self, paths: Sequence[str]) -> list[str]:
        """Those that are surely gone."""
        own = [path for path in paths if self._reader.is_missing(path)] if self._ranks.rank == 0 else []
        return self._ranks.broadcast(own)

    def load(self, path: str, besides_the_model: Sequence[str]) -> bool:
        """`besides_the_model` are keys of Composer's State."""
        if not self.is_usable:
            return False
        is_remote = self._reader.is_remote(path)
        if is_remote:  # each rank's uploader knows only its own uploads
            self._ranks.wait_until(self._reader.has_uploaded, _SECONDS_FOR_UPLOADS)
        for seconds in _SECONDS_BEFORE_EACH_TRY if is_remote else (0,):
            time.sleep(seconds)
            self._lockstep.run(lambda: self._reader.read(path, besides_the_model))
            if not self._lockstep.errors:
                return True
        self._notices.say_agreed(path, f"could not load the checkpoint {path} ({self._lockstep.errors[0]})")
        return False


def _local(tables: Any) -> list[Tensor]:
    return [local_values(tensor) for _, tensor in tensors_in(tables)]


class Snapshots:
    """Holds the state of the restore points that are snapshots, and loads those that are checkpoints."""

    def __init__(self, train_state: TrainState, ranks: Ranks, loader: CheckpointLoader) -> None:
        self._train_state, self._ranks, self._loader = train_state, ranks, loader
        self._weights, self._buffers = Weights(train_state), Buffers(train_state)
        self._optimizers = [OptimizerState(optimizer) for optimizer in train_state.state_holders]
        self._besides_weights: list[Part] = [self._buffers, *self._optimizers]
        self._besides_weights += [Averages(train_state), LossScale(train_state)]
        self._taken: dict[RestorePoint, StateCopy] = {}
        self._spare: list[StateCopy] = []
        self._stash = StateCopy(train_state, HostStorage(ranks.device))
        self._written_by_steps: set[str] | None = None

    def allocate(self, count: int) -> str:
        """Take the memory for the snapshots, or refuse on every rank if one machine lacks it. Says what was taken."""
        train_state, weights = self._train_state, _local([*self._weights.read().values()])
        # A new optimizer has no state yet. Adam's two moments are the usual size.
        moments = _local([[*x.read()["state"].values()] for x in self._optimizers]) or 2 * weights
        others = _local([train_state.averaging.tables(), self._buffers.read()])
        size, weights_size = (sum(x.nbytes for x in part) for part in (weights + moments + others, weights))
        # During a comparison the current weights wait in host memory too.
        in_use = count * size + weights_size
        to_load = self._loader.bytes_to_load(train_state.model, size / max(weights_size, 1))
        if self._loader.has_checkpoints:  # during a load the rest waits there as well, with the frozen weights
            all_weights = _local([*Weights(train_state, with_frozen=True).read().values()])
            to_load += sum(x.nbytes for x in all_weights + moments + others) - weights_size
        if problem := self._shortage(in_use + (0 if count else to_load)):
            remedy = "set rollback.snapshots: 0 to roll back from checkpoints" if count else self._loader.remedy
            raise SetupError(f"rollback needs {problem}. Shard the model over more hosts, or {remedy}")
        description = f"{count} snapshots of about {host_memory.readable(size)} a rank" if count else "checkpoints"
        if problem := self._shortage(in_use + to_load):
            self._loader.is_usable = False
            description += f", and not from checkpoints, which would need {problem}: {self._loader.remedy}"
        block = aligned_size(weights + moments + others)
        self._spare = [StateCopy(train_state, HostStorage(self._ranks.device, block)) for _ in range(count)]
        return description

    def release(self) -> None:
        """Give the memory back now. What follows a fit, such as an export or another fit, may need it."""
        self._taken, self._spare = {}, []
        self._stash = StateCopy(self._train_state, HostStorage(self._ranks.device))

    def _shortage(self, own_bytes: float) -> str | None:
        everyone = self._ranks.gather((self._ranks.hostname, int(own_bytes), host_memory.usable_bytes()))
        needed: Counter[str] = Counter()
        for hostname, own, _ in everyone:
            needed[hostname] += own
        for hostname, _, usable in everyone:
            if needed[hostname] > usable:
                return (
                    f"{host_memory.readable(needed[hostname])} of host memory on {hostname}, where "
                    f"{host_memory.readable(usable)} is free after headroom"
                )
        return None

    def take(self, point: RestorePoint, still_needed: Sequence[RestorePoint]) -> None:
        """Into the memory of a snapshot that is no longer needed."""
        self._spare += [self._taken.pop(old) for old in list(self._taken) if old not in still_needed]
        self._taken[point] = self._spare.pop()
        self._taken[point].capture([self._weights, *self._besides_weights])

    def cover_thawed_weights(self) -> None:
        """Before their first update, when they still are as they were at every snapshot."""
        for snapshot in self._taken.values():
            snapshot.add_missing(self._weights)

    def note_written_buffers(self, before_step: dict[str, Tensor]) -> None:
        """Learn which buffers the steps write to. The others belong to the user's code, as a pruning mask does."""
        now = {name: local_values(x) for name, x in self._buffers.read().items()}
        written = {name for name in now if name not in before_step or before_step[name].shape != now[name].shape}
        if alike := [name for name in now if name not in written]:
            differ = []
            for name in alike:
                before = local_values(before_step[name]).to(now[name].dtype)  # FSDP1's first pass casts it
                differ.append((now[name] != before).any().to(self._ranks.device))
            written.update(compress(alike, torch.stack(differ).tolist()))
        self._written_by_steps = written | (self._written_by_steps or set())

    def restore(self, point: RestorePoint) -> bool:
        """Go back to a point, or change nothing and return False if its checkpoint cannot be loaded.

        Like the schedule, what user code has set does not rewind.
        """
        self._train_state.notice_changes()
        buffers = self._buffers.read()
        trained = set(buffers) if self._written_by_steps is None else self._written_by_steps
        left_out = trained | {name for name, _ in nonfinite([*buffers.items()])}
        self._stash.capture([Buffers(self._train_state, left_out)])
        if point.path is None:
            self._taken[point].restore()
        elif not self._load_whole(point.path):
            return False
        self._stash.restore()
        return True

    def _load_whole(self, path: str) -> bool:
        """Load a checkpoint, or else put back what the attempt has overwritten, from a copy in host memory."""
        train_state = self._train_state
        scheduled = [{key: group[key] for key in SCHEDULED if key in group} for group in train_state.groups]
        before = StateCopy(train_state, HostStorage(self._ranks.device))
        before.capture([Weights(train_state, with_frozen=True), *self._besides_weights])
        is_loaded = self._load(path, (*_SCALER_AND_EMA, "optimizers"))
        if not is_loaded:  # the optimizer's part no longer fits if a group has been added since
            is_loaded = self._load(path, _SCALER_AND_EMA)
        if not is_loaded:
            before.restore()
        for group, values in zip(train_state.groups, scheduled, strict=True):
            group.update(values)
        return is_loaded

    @contextmanager
    def borrowed_weights(self, point: RestorePoint) -> Iterator[bool]:
        """The model holds the point's weights, if they can be had, and afterwards its own again."""
        weights = self._weights if point.path is None else Weights(self._train_state, with_frozen=True)
        self._stash.capture([weights, self._buffers])
        try:
            if point.path is None:
                self._taken[point].restore([self._weights])
                yield True
            else:
                is_loaded = self._load(point.path, ())
                self._stash.restore([self._buffers])
                yield is_loaded
        finally:
            self._stash.restore()

    def _load(self, path: str, besides_the_model: Sequence[str]) -> bool:
        self._train_state.wrapper.zero_grad(set_to_none=True)  # a load needs the room
        fsdp.drop_gathered_weights(self._train_state.model)
        with Patches() as patches:
            self._train_state.averaging.loading(patches)
            return self._loader.load(path, besides_the_model)
