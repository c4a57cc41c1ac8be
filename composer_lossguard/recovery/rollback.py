"""Snapshots in host memory, each rank its own shard, and the choice of which to go back to."""

from collections import Counter
from typing import Any

from composer import State
from composer.algorithms import EMA

from composer_lossguard.agreement.ranks import Ranks
from composer_lossguard.base.patching import Patches
from composer_lossguard.base.tensors import local_values, tensors_in
from composer_lossguard.errors import SetupError
from composer_lossguard.host.composer import averaged_tensors, composer_model, optimizers, use_training_weights
from composer_lossguard.policy.policy import Decision, Policy
from composer_lossguard.recovery import memory
from composer_lossguard.recovery.copies import BuffersCopy, OptimizerCopy, TableCopy, WeightsCopy, trainable_storage

# The newest snapshot may already hold the damage that shows a step later, so an older one is kept too.
GENERATIONS = 2


class Snapshot:
    def __init__(self, state: State, policy: Policy) -> None:
        self._state = state
        self.batch = int(state.timestamp.batch)
        self.step = policy.counters.steps
        self.curves = policy.curves()
        self.is_proven = False
        """Whether an ordinary step has been taken from it."""
        model = composer_model(state)
        buffers = BuffersCopy(model, "cpu")
        with Patches() as swapped:
            use_training_weights(swapped, state)
            buffers.save()
            self._parts: list[Any] = [WeightsCopy(model, optimizers(state), "cpu"), buffers]
            self._averages = {name: TableCopy(table, "cpu") for name, table in averaged_tensors(state).items()}
        self._parts += [OptimizerCopy(optimizer, "cpu") for optimizer in optimizers(state)]
        self._ema_started = [(ema, ema.ema_started) for ema in state.algorithms if isinstance(ema, EMA)]
        self._scaler = state.scaler.state_dict() if state.scaler is not None else {}

    def restore(self) -> None:
        state = self._state
        with Patches() as swapped:
            use_training_weights(swapped, state)
            for part in self._parts:
                part.restore()
            for name, table in averaged_tensors(state).items():
                table.clear()
                table.update(self._averages[name].rebuild())
        for ema, started in self._ema_started:
            ema.ema_started = started
        if self._scaler and state.scaler is not None:
            state.scaler.load_state_dict(self._scaler)


class Rollback:
    def __init__(self, state: State, policy: Policy) -> None:
        self._state, self._policy = state, policy
        self._snapshots: list[Snapshot] = []
        self._due_at = 0

    @property
    def is_due(self) -> bool:
        return self._policy.counters.steps >= self._due_at and self._policy.is_calm

    def reserve(self, ranks: Ranks) -> str:
        """State the snapshots' size, or refuse on every rank if they do not fit on one host."""
        size = self._snapshot_bytes()
        everyone = ranks.gather((ranks.host, GENERATIONS * size, memory.usable_bytes()))
        needed: Counter[str] = Counter()
        for host, own, _ in everyone:
            needed[host] += own
        for host, _, available in everyone:
            if needed[host] > available:
                raise SetupError(
                    f"rollback needs {memory.readable(needed[host])} of host memory for snapshots on {host}, and "
                    f"{memory.readable(available)} is free. Shard the model over more hosts, or set "
                    "rollback.max_rollbacks: 0"
                )
        return (
            f"rollback keeps {GENERATIONS} snapshots of about {memory.readable(size)} a rank in host memory, "
            f"{memory.readable(max(needed.values()))} on the fullest host"
        )

    def _snapshot_bytes(self) -> int:
        state = self._state
        model = composer_model(state)
        weights = trainable_storage(model, optimizers(state))
        # A new optimizer has no state yet. Adam's two moments are the usual size.
        moments = [x for optimizer in optimizers(state) for _, x in tensors_in([*optimizer.state.values()])]
        moments = moments or 2 * [weight for weight in weights if weight.requires_grad]
        averages = [tensor for _, tensor in tensors_in(averaged_tensors(state))]
        return sum(local_values(tensor).nbytes for tensor in (*weights, *moments, *averages, *model.buffers()))

    def take_snapshot(self) -> None:
        """The caller has verified that the state is finite on every rank."""
        del self._snapshots[: 1 - GENERATIONS]
        self._snapshots.append(Snapshot(self._state, self._policy))
        interval = self._policy.options.rollback.interval
        self._due_at = self._policy.counters.steps + interval - int(self._state.timestamp.batch) % interval

    def note_ordinary_step(self) -> None:
        self._snapshots[-1].is_proven = True

    def roll_back(self, decision: Decision) -> str:
        """Restore the newest snapshot from before the trouble, else the oldest. Say which."""
        # A skip changes nothing, so a snapshot that no step has been taken from is the failing state itself.
        candidates = [
            snapshot
            for snapshot in self._snapshots
            if snapshot.step <= decision.trouble_began and (snapshot.is_proven or decision.cause == "nonfinite_state")
        ]
        chosen = candidates[-1] if candidates else self._snapshots[0]
        del self._snapshots[self._snapshots.index(chosen) + 1 :]
        chosen.restore()
        self._policy.commit_rollback(decision.cause, chosen.curves)
        return f"every rank is back at the state from before batch {chosen.batch}"
