"""What `moe_monitor` holds for the life of one Trainer."""

from composer import Logger, State

from composer_lossguard.hosts.algorithms import MoEMonitorAlgorithm
from composer_lossguard.hosts.composer import composer_model
from composer_lossguard.moe.health import RouterHealth
from composer_lossguard.options.sections import MonitorOptions
from composer_lossguard.reporting.reporter import IncidentCounts, IncidentReporter
from composer_lossguard.reporting.stored_state import StoredState
from composer_lossguard.step.recording import open_reporter, ranks_of


class Monitor:
    """Connects the routers' health to the log: `loss_guard`'s, or one of its own."""

    def __init__(self, options: MonitorOptions, state: State, logger: Logger) -> None:
        self._options, self._state, self._logger = options, state, logger
        self._ranks, self._counts = ranks_of(state), IncidentCounts()
        self._own_reporter: IncidentReporter | None = None
        self.health = RouterHealth(options, self._ranks)
        MoEMonitorAlgorithm(
            {}, StoredState("moe_monitor", {"routers": self.health.streaks, "records": self._counts})
        ).inject(state)

    def begin_fit(self, shared: IncidentReporter | None) -> None:
        """`shared` is `loss_guard`'s reporter, if the run has one."""
        reporter = (
            shared
            or self._own_reporter
            or open_reporter(self._state, self._logger, self._ranks, self._options.folder, self._counts)
        )
        if shared is None:
            self._own_reporter = reporter
            reporter.begin_fit()
        self.health.begin_fit(composer_model(self._state), self._state.model, reporter)

    def end_fit(self) -> None:
        if self._own_reporter:
            self._own_reporter.end("finished")

    def close(self) -> None:
        self.health.close()
        if self._own_reporter:
            self._own_reporter.close()
