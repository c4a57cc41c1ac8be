"""Keeps non-finite state out of checkpoints and snapshots, and recovers or halts when it finds some."""

import os
from collections.abc import Callable
from typing import Any

from composer import State
from composer.callbacks import CheckpointSaver

from composer_lossguard.agreement import accounts
from composer_lossguard.agreement.accounts import RankReport
from composer_lossguard.agreement.ranks import Ranks
from composer_lossguard.base.patching import Patches
from composer_lossguard.checks.state import StateCheck
from composer_lossguard.host import foundry
from composer_lossguard.host.composer import optimizers, wrap_save
from composer_lossguard.policy.policy import Policy
from composer_lossguard.records.incidents import Account, Incident
from composer_lossguard.records.recorder import Recorder
from composer_lossguard.recovery.rollback import Rollback


class StateKeeper:
    def __init__(self, state: State, ranks: Ranks, policy: Policy, check: StateCheck, recorder: Recorder) -> None:
        self._state, self._ranks, self._policy, self._check, self._recorder = state, ranks, policy, check, recorder
        self.rollback = Rollback(state, policy) if policy.rollback_enabled else None
        # The step at which only buffers were found bad. A forward pass may yet overwrite those.
        self._buffers_bad_at: int | None = None
        self._postponed: dict[Any, Callable[[], None]] = {}

    @property
    def _is_last_batch(self) -> bool:
        return (self._state.get_elapsed_duration() or 0) >= 1

    def begin_fit(self, patches: Patches) -> None:
        state = self._state
        if account := self._find_damage():
            source = f" in the checkpoint {state.load_path}" if state.load_path else " before the first step"
            self._settle(Account(account.text + source, account.ranks, account.details), can_roll_back=False)
        elif state.load_path and self._recorder.last_good_checkpoint is None:
            self._recorder.last_good_checkpoint = str(state.load_path)
        if self.rollback:
            self._recorder.note(self.rollback.reserve(self._ranks))
            self.rollback.take_snapshot()
        savers = [callback for callback in state.callbacks if isinstance(callback, CheckpointSaver)]
        for saver in savers + foundry.among(state.callbacks, "HuggingFaceCheckpointer", "MonolithicCheckpointSaver"):
            wrap_save(
                patches, saver, lambda save, *args, saver=saver, **kw: self._save(saver, lambda: save(*args, **kw))
            )

    def end_batch(self) -> None:
        snapshot_is_due = self.rollback is not None and self.rollback.is_due
        rollbacks = self._policy.counters.rollbacks
        is_sound = (snapshot_is_due or self._buffers_bad_at is not None) and self._verify()
        if self.rollback and snapshot_is_due and is_sound and self._policy.counters.rollbacks == rollbacks:
            self.rollback.take_snapshot()
        # The last batch has a save of its own, which must not find one already made.
        if self._postponed and not (self._policy.may_be_diverging or self._is_last_batch):
            for saver, save in list(self._postponed.items()):
                self._save(saver, save)

    def end_fit(self) -> None:
        """A run must not exit 0 with weights that the last step ruined."""
        self._verify(may_heal=False)

    def _save(self, saver: Any, save: Callable[[], None]) -> None:
        batch, counters = int(self._state.timestamp.batch), self._policy.counters
        self._postponed.pop(saver, None)
        has_state = any(optimizer.state for optimizer in optimizers(self._state))
        if counters.steps and not counters.steps_taken and not self._ranks.sum([has_state])[0]:
            # torch would run a phantom optimizer step to fill it, or save what a sharded load rejects.
            self._recorder.note(f"the checkpoint at batch {batch} is left out, because no step has been taken yet")
        elif self._policy.may_be_diverging and not self._is_last_batch:
            # Diverged weights are finite, and would rotate the last good checkpoint out all the same.
            self._postponed[saver] = save
            self._recorder.note(f"the checkpoint at batch {batch} is postponed until the loss is back down")
        elif not self._verify():
            self._recorder.note(f"the checkpoint at batch {batch} is left out, because the state is not finite")
        else:
            self._recorder.flush()
            save()
            if isinstance(saver, CheckpointSaver) and saver.saved_checkpoints:
                path = str(saver.saved_checkpoints[-1])
                # A sharded checkpoint is loaded by its folder.
                self._recorder.last_good_checkpoint = os.path.dirname(path) if path.endswith(".distcp") else path
            elif not any(isinstance(callback, CheckpointSaver) for callback in self._state.callbacks):
                self._recorder.last_good_checkpoint = f"what {type(saver).__name__} saved at batch {batch}"

    def _verify(self, may_heal: bool = True) -> bool:
        """Whether the state is finite, after a rollback if it took one."""
        account = self._find_damage()
        if account is None:
            self._buffers_bad_at = None
            return True
        now = self._policy.counters.steps_taken
        only_buffers = all(detail["part"] == "buffer" for detail in account.details)
        if may_heal and only_buffers and self._buffers_bad_at in (None, now):
            self._buffers_bad_at = now
            return False
        self._buffers_bad_at = None
        return self._settle(account, can_roll_back=True)

    def _find_damage(self) -> Account | None:
        details = self._check.details()
        if not self._ranks.sum([len(details)])[0]:
            return None
        return accounts.of_state(self._ranks.gather(RankReport(self._ranks.rank, self._ranks.host, state=details)))

    def _settle(self, account: Account, can_roll_back: bool) -> bool:
        decision = self._policy.decide_on_broken_state()
        # Between steps the clock has moved on, and the damage belongs to the step before.
        batch = max(0, int(self._state.timestamp.batch) - can_roll_back)
        if decision.action == "warn":
            self._recorder.incident(Incident(batch, "nonfinite_state", "warn", account))
            return False
        if decision.action == "halt" or not (can_roll_back and self.rollback):
            self._recorder.halt(Incident(batch, "nonfinite_state", "halt", account, decision.reason))
        reason = self.rollback.roll_back(decision)
        self._recorder.incident(Incident(batch, "nonfinite_state", "rollback", account, reason))
        return True
