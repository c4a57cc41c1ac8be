"""Going back to a snapshot in host memory, each rank to its own shard, or to a checkpoint."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from composer_lossguard.errors import SetupError
from composer_lossguard.hosts import fsdp
from composer_lossguard.hosts.ranks import Ranks
from composer_lossguard.hosts.savers import CheckpointReader
from composer_lossguard.hosts.torch import persistent_buffers
from composer_lossguard.hosts.train_state import TrainState
from composer_lossguard.recovery import memory
from composer_lossguard.recovery.curves import Curves
from composer_lossguard.step.copies import (
    SCHEDULED,
    BuffersCopy,
    OptimizerCopy,
    TableCopy,
    WeightsCopy,
    trained_storage,
)
from composer_lossguard.step.restore_points import RestorePoint, RestorePoints
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.tensors import local_values, tensors_in


class ModelCopy:
    """The trained weights and the buffers."""

    def __init__(self, train_state: TrainState) -> None:
        self._buffers = BuffersCopy(persistent_buffers(train_state.model), "cpu")
        self._buffers.save()
        self.weights = WeightsCopy(train_state, "cpu")

    def restore(self) -> None:
        self.weights.restore()
        self._buffers.restore()


class Snapshot:
    def __init__(self, train_state: TrainState, curves: dict[str, Any]) -> None:
        self._train_state, self.curves = train_state, curves
        with Patches() as swapped:
            train_state.averaging.use_training_weights(swapped)
            self.model = ModelCopy(train_state)
            self._averages = {name: TableCopy(table, "cpu") for name, table in train_state.averaging.tables().items()}
        self._optimizers = [OptimizerCopy(optimizer, "cpu") for optimizer in train_state.optimizers]
        self._ema_started = [(ema, ema.ema_started) for ema in train_state.averaging.emas]
        self._scaler = train_state.scaler.state_dict() if train_state.scaler is not None else {}

    def restore(self) -> None:
        train_state = self._train_state
        with Patches() as swapped:
            train_state.averaging.use_training_weights(swapped)
            self.model.restore()
            for name, table in train_state.averaging.tables().items():
                table.clear()
                table.update(self._averages[name].rebuild())
        for optimizer in self._optimizers:
            optimizer.restore()
        for ema, started in self._ema_started:
            ema.ema_started = started
        if self._scaler and train_state.scaler is not None:
            train_state.scaler.load_state_dict(self._scaler)


class Rollback:
    """Holds what the policy's `fallbacks` describe."""

    def __init__(
        self, train_state: TrainState, ranks: Ranks, fallbacks: RestorePoints, curves: Curves, reader: CheckpointReader
    ) -> None:
        self._train_state, self._ranks, self._reader = train_state, ranks, reader
        self._fallbacks, self._curves = fallbacks, curves
        self._snapshots: dict[RestorePoint, Snapshot] = {}
        fallbacks.snapshots.clear()  # those of an earlier fit are gone

    def reserve(self, count: int) -> str:
        """State the snapshots' size, or refuse on every rank if they do not fit on one machine."""
        train_state = self._train_state
        weights = [*trained_storage(train_state).values()]
        # A new optimizer has no state yet. Adam's two moments are the usual size.
        moments = [
            x for optimizer in train_state.optimizers for _, x in tensors_in([*optimizer.state.values()])
        ] or 2 * weights
        others = [x for _, x in tensors_in(train_state.averaging.tables())] + [*train_state.model.buffers()]
        size, weights_size = (
            sum(local_values(x).nbytes for x in part) for part in (weights + moments + others, weights)
        )
        # During an experiment the current weights wait in host memory too.
        everyone = self._ranks.gather((self._ranks.hostname, count * size + weights_size, memory.usable_bytes()))
        needed: Counter[str] = Counter()
        for hostname, own, _ in everyone:
            needed[hostname] += own
        for hostname, _, usable in everyone:
            if needed[hostname] > usable:
                raise SetupError(
                    f"rollback needs {memory.readable(needed[hostname])} of host memory on {hostname}, and "
                    f"{memory.readable(usable)} is free after headroom. Shard the model over more hosts, or set "
                    "rollback.snapshots: 0 to roll back from checkpoints"
                )
        return f"{count} snapshots of about {memory.readable(size)} a rank" if count else "checkpoints"

    def take_snapshot(self, fallback: RestorePoint) -> None:
        """The caller has made room, and has verified that the state is finite on every rank."""
        self._free()
        self._snapshots[fallback] = Snapshot(self._train_state, self._curves.state_dict())
        self._fallbacks.snapshots.append(fallback)

    def _free(self) -> None:
        self._snapshots = {fallback: self._snapshots[fallback] for fallback in self._fallbacks.snapshots}

    def cover_unfrozen_weights(self) -> None:
        """Before their first update, when they still are as they were at every snapshot."""
        for snapshot in self._snapshots.values():
            snapshot.model.weights.add_missing()

    def can_restore(self, target: RestorePoint) -> bool:
        return target.path is None or not self._ranks.total(not self._reader.can_read(target.path))

    def restore(self, target: RestorePoint) -> None:
        if target.path is None:
            self._snapshots[target].restore()
            self._curves.load_state_dict(self._snapshots[target].curves)
            return
        scheduled = [{key: x[key] for key in SCHEDULED if key in x} for x in self._train_state.groups]
        self._read(target.path, weights_only=False)
        for group, values in zip(self._train_state.groups, scheduled, strict=True):
            group.update(values)
        self._curves.begin_again()

    def _read(self, path: str, weights_only: bool) -> None:
        self._train_state.wrapper.zero_grad(set_to_none=True)  # a load needs the room
        fsdp.drop_gathered_weights(self._train_state.model)
        with Patches() as patches:
            self._train_state.averaging.loading(patches)
            self._reader.read(path, weights_only)

    @contextmanager
    def borrowed_weights(self, target: RestorePoint) -> Iterator[None]:
        """The model holds the target's weights, and afterwards its own again."""
        current = ModelCopy(self._train_state)
        try:
            if target.path is None:
                self._snapshots[target].model.restore()
            else:
                self._read(target.path, weights_only=True)
            yield
        finally:
            current.restore()
