"""The public classes. They only connect Composer's events to the parts that do the work."""

from typing import Any

from composer import Callback, Logger, State

from composer_lossguard.agreement.ranks import Ranks
from composer_lossguard.errors import SetupError
from composer_lossguard.host import megablocks
from composer_lossguard.host.relay import MoEMonitorAlgorithm, run_last
from composer_lossguard.injector.faults import FaultPlanter
from composer_lossguard.moe.health import RouterHealth
from composer_lossguard.options.sections import GuardOptions, InjectorOptions, LossOptions, MonitorOptions
from composer_lossguard.options.values import parse_options
from composer_lossguard.policy.policy import Counters
from composer_lossguard.records.recorder import Recorder
from composer_lossguard.step.guard import Guard
from composer_lossguard.step.sanitizer import Sanitizer


def _require_one_repairer(state: State) -> None:
    if sum(isinstance(callback, LossGuard | LossSanitizer) for callback in state.callbacks) > 1:
        raise SetupError(
            "list either loss_guard or loss_sanitizer, once. loss_guard repairs the loss too, "
            "and takes loss_sanitizer's options under `loss:`"
        )


class LossGuard(Callback):
    """Repairs the loss, judges each step, and acts on every rank alike. `loss_guard` in YAML.

    The options are in docs/options.md. A bad one raises OptionError here, a setup that cannot be guarded
    raises SetupError before the first step, and a halt raises TrainingHalted on every rank.
    """

    _guard: Guard

    def __init__(self, **options: Any) -> None:
        self.options = parse_options(GuardOptions, "loss_guard", options)

    @property
    def recorder(self) -> Recorder:
        """For `moe_monitor`, which writes to the same log."""
        return self._guard.recorder

    def init(self, state: State, logger: Logger) -> None:
        _require_one_repairer(state)
        self._guard = Guard(self.options, state, logger)

    def before_load(self, state: State, logger: Logger) -> None:
        self._guard.state_check.note_design()

    def fit_start(self, state: State, logger: Logger) -> None:
        run_last(self, state)
        self._guard.begin_fit()

    def after_dataloader(self, state: State, logger: Logger) -> None:
        self._guard.training.after_dataloader()

    def before_forward(self, state: State, logger: Logger) -> None:
        self._guard.training.before_forward()

    def before_loss(self, state: State, logger: Logger) -> None:
        self._guard.training.repair.before_loss()

    def before_backward(self, state: State, logger: Logger) -> None:
        self._guard.training.before_backward()

    def batch_end(self, state: State, logger: Logger) -> None:
        self._guard.end_batch()

    def fit_end(self, state: State, logger: Logger) -> None:
        self._guard.end_fit()

    def eval_start(self, state: State, logger: Logger) -> None:
        self._guard.begin_eval()

    def eval_batch_start(self, state: State, logger: Logger) -> None:
        self._guard.evaluation.begin_batch()

    def eval_before_forward(self, state: State, logger: Logger) -> None:
        self._guard.evaluation.before_forward()

    def eval_after_forward(self, state: State, logger: Logger) -> None:
        megablocks.clear_router_logits()
        self._guard.evaluation.after_forward()

    def eval_end(self, state: State, logger: Logger) -> None:
        self._guard.evaluation.end()

    def close(self, state: State, logger: Logger) -> None:
        if hasattr(self, "_guard"):
            self._guard.close()


class LossSanitizer(Callback):
    """The loss repair alone, with no collective. `loss_sanitizer` in YAML.

    It takes the options of `loss_guard`'s `loss:` section, and raises LossError on the rank that saw a fault.
    """

    _sanitizer: Sanitizer

    def __init__(self, **options: Any) -> None:
        self.options = parse_options(LossOptions, "loss_sanitizer", options)

    def init(self, state: State, logger: Logger) -> None:
        _require_one_repairer(state)
        self._sanitizer = Sanitizer(self.options, state)

    def fit_start(self, state: State, logger: Logger) -> None:
        run_last(self, state)
        self._sanitizer.begin_fit()

    def before_forward(self, state: State, logger: Logger) -> None:
        self._sanitizer.repair.before_forward()

    def before_loss(self, state: State, logger: Logger) -> None:
        self._sanitizer.repair.before_loss()

    def before_backward(self, state: State, logger: Logger) -> None:
        self._sanitizer.repair.before_backward()

    def batch_end(self, state: State, logger: Logger) -> None:
        megablocks.clear_routing_counts()

    def eval_after_forward(self, state: State, logger: Logger) -> None:
        megablocks.clear_router_logits()

    def fit_end(self, state: State, logger: Logger) -> None:
        self._sanitizer.close()

    def close(self, state: State, logger: Logger) -> None:
        if hasattr(self, "_sanitizer"):
            self._sanitizer.close()


class MoEMonitor(Callback):
    """Logs router health and records `router_collapse`. It only observes. `moe_monitor` in YAML."""

    _health: RouterHealth

    def __init__(self, **options: Any) -> None:
        self.options = parse_options(MonitorOptions, "moe_monitor", options)

    def init(self, state: State, logger: Logger) -> None:
        self._health = RouterHealth(self.options, state, logger)
        MoEMonitorAlgorithm({}, self._health).inject(state)

    def fit_start(self, state: State, logger: Logger) -> None:
        guard = next((callback for callback in state.callbacks if isinstance(callback, LossGuard)), None)
        if guard is not None:
            self._health.begin_fit(guard.recorder)
        else:
            self._health.begin_fit(Recorder(state, logger, Ranks(state), self.options.folder, Counters()))

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self._health.begin_attempt()

    def before_forward(self, state: State, logger: Logger) -> None:
        self._health.before_forward()

    def after_forward(self, state: State, logger: Logger) -> None:
        self._health.close()

    def batch_end(self, state: State, logger: Logger) -> None:
        self._health.end_batch()

    def close(self, state: State, logger: Logger) -> None:
        if hasattr(self, "_health"):
            self._health.close()


class FaultInjector(Callback):
    """Plants faults, to rehearse a configuration before a long run. `fault_injector` in YAML."""

    _planter: FaultPlanter

    def __init__(self, **options: Any) -> None:
        self.options = parse_options(InjectorOptions, "fault_injector", options)

    def fit_start(self, state: State, logger: Logger) -> None:
        self.close(state, logger)
        self._planter = FaultPlanter(self.options.faults, state)

    def after_dataloader(self, state: State, logger: Logger) -> None:
        self._planter.after_dataloader()

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self._planter.before_train_batch()

    def before_forward(self, state: State, logger: Logger) -> None:
        self._planter.before_forward()

    def after_loss(self, state: State, logger: Logger) -> None:
        self._planter.after_loss()

    def after_train_batch(self, state: State, logger: Logger) -> None:
        self._planter.after_train_batch()

    def close(self, state: State, logger: Logger) -> None:
        if hasattr(self, "_planter"):
            self._planter.close()
