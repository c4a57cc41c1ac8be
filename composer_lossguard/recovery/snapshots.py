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
from composer_lossguard.hosts.train_state import Learner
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
from composer_lossguard.step.restore_points import Fallback, Fallbacks
from composer_lossguard.utils.patching import Patches
from composer_lossguard.utils.tensors import local_values, tensors_in


class ModelCopy:
    """The trained weights and the buffers."""

    def __init__(self, learner: Learner) -> None:
        self._buffers = BuffersCopy(persistent_buffers(learner.model), "cpu")
        self._buffers.save()
        self.weights = WeightsCopy(learner, "cpu")

    def restore(self) -> None:
        self.weights.restore()
        self._buffers.restore()


class Snapshot:
    def __init__(self, learner: Learner, curves: dict[str, Any]) -> None:
        self._learner, self.curves = learner, curves
        with Patches() as swapped:
            learner.averaging.use_training_weights(swapped)
            self.model = ModelCopy(learner)
            self._averages = {name: TableCopy(table, "cpu") for name, table in learner.averaging.tables().items()}
        self._optimizers = [OptimizerCopy(optimizer, "cpu") for optimizer in learner.optimizers]
        self._ema_started = [(ema, ema.ema_started) for ema in learner.averaging.emas]
        self._scaler = learner.scaler.state_dict() if learner.scaler is not None else {}

    def restore(self) -> None:
        learner = self._learner
        with Patches() as swapped:
            learner.averaging.use_training_weights(swapped)
            self.model.restore()
            for name, table in learner.averaging.tables().items():
                table.clear()
                table.update(self._averages[name].rebuild())
        for optimizer in self._optimizers:
            optimizer.restore()
        for ema, started in self._ema_started:
            ema.ema_started = started
        if self._scaler and learner.scaler is not None:
            learner.scaler.load_state_dict(self._scaler)


class Rollback:
    """Holds what the policy's `fallbacks` describe."""

    def __init__(
        self, learner: Learner, ranks: Ranks, fallbacks: Fallbacks, curves: Curves, reader: CheckpointReader
    ) -> None:
        self._learner, self._ranks, self._reader = learner, ranks, reader
        self._fallbacks, self._curves = fallbacks, curves
        self._snapshots: dict[Fallback, Snapshot] = {}
        fallbacks.snapshots.clear()  # those of an earlier fit are gone

    def reserve(self, count: int) -> str:
        """State the snapshots' size, or refuse on every rank if they do not fit on one machine."""
        learner = self._learner
        weights = [*trained_storage(learner).values()]
        # A new optimizer has no state yet. Adam's two moments are the usual size.
        moments = [
            x for optimizer in learner.optimizers for _, x in tensors_in([*optimizer.state.values()])
        ] or 2 * weights
        others = [x for _, x in tensors_in(learner.averaging.tables())] + [*learner.model.buffers()]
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

    def take_snapshot(self, fallback: Fallback) -> None:
        """The caller has made room, and has verified that the state is finite on every rank."""
        self._free()
        self._snapshots[fallback] = Snapshot(self._learner, self._curves.state_dict())
        self._fallbacks.snapshots.append(fallback)

    def _free(self) -> None:
        self._snapshots = {fallback: self._snapshots[fallback] for fallback in self._fallbacks.snapshots}

    def cover_unfrozen_weights(self) -> None:
        """Before their first update, when they still are as they were at every snapshot."""
        for snapshot in self._snapshots.values():
            snapshot.model.weights.add_missing()

    def can_restore(self, target: Fallback) -> bool:
        return target.path is None or not self._ranks.total(not self._reader.can_read(target.path))

    def restore(self, target: Fallback) -> None:
        if target.path is None:
            self._snapshots[target].restore()
            self._curves.load_state_dict(self._snapshots[target].curves)
            return
        scheduled = [{key: x[key] for key in SCHEDULED if key in x} for x in self._learner.groups]
        self._read(target.path, weights_only=False)
        for group, values in zip(self._learner.groups, scheduled, strict=True):
            group.update(values)
        self._curves.begin_again()

    def _read(self, path: str, weights_only: bool) -> None:
        self._learner.wrapper.zero_grad(set_to_none=True)  # a load needs the room
        fsdp.drop_gathered_weights(self._learner.model)
        with Patches() as patches:
            self._learner.averaging.loading(patches)
            self._reader.read(path, weights_only)

    @contextmanager
    def borrowed_weights(self, target: Fallback) -> Iterator[None]:
        """The model holds the target's weights, and afterwards its own again."""
        current = ModelCopy(self._learner)
        try:
            if target.path is None:
                self._snapshots[target].model.restore()
            else:
                self._read(target.path, weights_only=True)
            yield
        finally:
            current.restore()
