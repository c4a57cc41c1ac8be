"""Chooses the checkpoint from which a run that has ended badly restarts. It is imported only at such an end."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from composer import Logger, State

from composer_lossguard.libraries.saved_checkpoints import loadable_checkpoints
from composer_lossguard.libraries.savers import ComposerSaver, find_savers
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.reporting.reporter import RunSummary
from composer_lossguard.reporting.restart import Checkpointing, Settings, is_damaged_load, to_get_past, where_to_start
from composer_lossguard.step.restore_points import RestorePoints


@dataclass(frozen=True)
class RestartPlanner:
    """Looks at how the run has saved and loaded. reporting/restart.py turns that into YAML."""

    state: State
    logger: Logger
    points: RestorePoints
    summary: RunSummary
    causes_seen: Collection[Cause]
    load_arguments: Mapping[str, Any]
    has_loaded_own_checkpoint: bool
    """Whether this start has loaded what `load_path` names, and not what autoresume found."""

    def plan(self, end: Incident) -> Settings:
        """Return the YAML settings that get the run going again after this end."""
        start = where_to_start(end, self._checkpointing(), self._choose_checkpoint(end))
        remedy = to_get_past(end, self.causes_seen, self.summary.facts, self.summary.skipped_steps)
        return start | remedy

    def _checkpointing(self) -> Checkpointing:
        arguments = self.load_arguments
        checkpointing = Checkpointing()
        checkpointing.has_partial_load = bool(arguments.get("load_weights_only") or arguments.get("load_ignore_keys"))
        if self.has_loaded_own_checkpoint:
            checkpointing.own_checkpoint = self.summary.facts.loaded

        savers = find_savers(self.state, self.logger)
        if savers and isinstance(savers[0], ComposerSaver):
            saver = savers[0]
            checkpointing.save_folder = saver.uri(saver.folder)
            checkpointing.saves_weights_only = saver.saves_weights_only
        return checkpointing

    def _choose_checkpoint(self, end: Incident) -> str | None:
        """Return the last good checkpoint that Composer can load. One from before any instability is better."""
        must_be_stable = self.summary.is_diverged or Cause.INSTABILITY in self.causes_seen
        point = self.points.last_good_checkpoint(must_be_stable)
        if point is not None and point.can_be_loaded:
            return point.path

        # None is known to be good. Offer the newest that is not known to be bad, which is checked when it is loaded.
        saved = loadable_checkpoints(self.state, self.logger)
        if is_damaged_load(end.details):
            saved.pop(int(self.state.timestamp.batch), None)
        if not saved:
            return None
        return saved[max(saved)]
