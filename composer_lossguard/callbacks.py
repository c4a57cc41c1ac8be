"""The public classes. They only connect Composer's events to the parts that do the work."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from composer import Callback, Logger, State

from composer_lossguard.errors import OptionError, SetupError
from composer_lossguard.hosts import megablocks
from composer_lossguard.hosts.algorithms import run_last
from composer_lossguard.hosts.versions import require_guard_host
from composer_lossguard.options.sections import (
    BalancerOptions,
    GuardOptions,
    InjectorOptions,
    LossOptions,
    MonitorOptions,
)
from composer_lossguard.options.values import parse_options
from composer_lossguard.sanitizer import Sanitizer

# These need a recent torch. They are imported once that has been checked, so that `loss_sanitizer` works without.
if TYPE_CHECKING:
    from composer_lossguard.fault_injector import FaultPlanter
    from composer_lossguard.guard import Guard
    from composer_lossguard.moe.balancer import Balancer
    from composer_lossguard.moe.monitor import Monitor
    from composer_lossguard.reporting.reporter import IncidentReporter


def _require_one_repairer(state: State) -> None:
    if sum(isinstance(callback, LossGuard | LossSanitizer) for callback in state.callbacks) > 1:
        raise SetupError(
            "list either loss_guard or loss_sanitizer, once. loss_guard repairs the loss too, "
            "and takes loss_sanitizer's options under `loss:`"
        )


class LossGuard(Callback):
    """Repairs the loss, judges each step, and acts on every rank alike. `loss_guard` in YAML.

    A bad option raises OptionError here, a setup that cannot be guarded raises SetupError before the first step,
    and a halt raises TrainingHalted on every rank. docs/reference.md lists the keys of each section.

    Args:
        preset (str): `unattended` adds replay, row drops, spike clipping and rollbacks.
        action (str): What a non-finite step gets: `skip` or `raise`. `warn` makes the whole guard a dry run.
        max_consecutive_skips, max_skips, skip_window (int): How many skips the run may have before it halts.
        replay (str): Whether a bad step is run again, to `diagnose` it or to `retry` it.
        lr_scale (float): Multiplies the learning rate, in a resumed run too.
        loss, tokens, rows, spikes, divergence, stability, health, eval (dict): One section for each check.
        rollback, saved_batches, alerts (dict): Sections for recovery and for what is kept and sent.
        folder (str): Where incidents and the history are written.
        on_incident (callable): Is called on rank 0 with each record.
    """

    _guard: "Guard"

    def __init__(self, *, on_incident: Callable[[dict[str, Any]], object] | None = None, **options: Any) -> None:
        self.options = parse_options(GuardOptions, "loss_guard", options)
        if on_incident is not None and not callable(on_incident):
            raise OptionError("loss_guard: 'on_incident' accepts a Python function. In YAML, use alerts.url_env")
        self._on_incident = on_incident

    @property
    def reporter(self) -> "IncidentReporter":
        """For `moe_monitor`, which writes to the same log."""
        return self._guard.reporter

    def init(self, state: State, logger: Logger) -> None:
        _require_one_repairer(state)
        require_guard_host("loss_guard")
        from composer_lossguard.guard import Guard

        self._guard = Guard(self.options, self._on_incident, state, logger)

    def before_load(self, state: State, logger: Logger) -> None:
        self._guard.before_load()

    def after_load(self, state: State, logger: Logger) -> None:
        run_last(self, state)  # already now, so that no callback's FIT_START can fail after the patches are on
        self._guard.after_load()

    def fit_start(self, state: State, logger: Logger) -> None:
        run_last(self, state)
        self._guard.begin_fit()

    def after_dataloader(self, state: State, logger: Logger) -> None:
        self._guard.fit.after_dataloader()

    def before_forward(self, state: State, logger: Logger) -> None:
        self._guard.fit.passes.before_forward()

    def before_loss(self, state: State, logger: Logger) -> None:
        self._guard.fit.repair.before_loss()

    def before_backward(self, state: State, logger: Logger) -> None:
        self._guard.fit.passes.before_backward()

    def batch_end(self, state: State, logger: Logger) -> None:
        self._guard.fit.end_batch()

    def fit_end(self, state: State, logger: Logger) -> None:
        self._guard.end_fit()

    def eval_start(self, state: State, logger: Logger) -> None:
        self._guard.begin_eval()

    def eval_batch_start(self, state: State, logger: Logger) -> None:
        self._guard.evaluation.begin_batch()

    def eval_before_forward(self, state: State, logger: Logger) -> None:
        self._guard.evaluation.before_forward(self._guard.until_next_event)

    def eval_after_forward(self, state: State, logger: Logger) -> None:
        megablocks.clear_router_logits()
        self._guard.evaluation.after_forward(self._guard.until_next_event)

    def eval_end(self, state: State, logger: Logger) -> None:
        self._guard.end_eval()

    def close(self, state: State, logger: Logger) -> None:
        if hasattr(self, "_guard"):
            self._guard.close()


class LossSanitizer(Callback):
    """The loss repair alone, with no collective. `loss_sanitizer` in YAML.

    It raises LossError on the rank that saw a fault.

    Args:
        weights (dict): Term to weight. When given, `total` is rebuilt from exactly these terms.
        zero_terms (str): Whether a term of weight 0 is left out of the logs (`drop`) or logged as 0 (`keep`).
        strict (bool): Raise instead of repairing.
        router_zloss (float | str): Weight of the router z-loss, or `model` for the model's `moe_zloss_weight`.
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
    """Logs router health and records `router_collapse`. It only observes. `moe_monitor` in YAML.

    Args:
        interval (int): Batches between measurements.
        per_layer (bool): Log each layer's figures too.
        collapse_threshold (float): Load is concentrated when it spreads over at most this share of the spare experts.
        patience (int): Concentrated measurements in a row that make a `router_collapse`.
        folder (str): Where incidents go when the run has no `loss_guard`.
    """

    _monitor: "Monitor"

    def __init__(self, **options: Any) -> None:
        self.options = parse_options(MonitorOptions, "moe_monitor", options)

    def init(self, state: State, logger: Logger) -> None:
        require_guard_host("moe_monitor")
        from composer_lossguard.moe.monitor import Monitor

        self._monitor = Monitor(self.options, state, logger)

    def fit_start(self, state: State, logger: Logger) -> None:
        self._monitor.begin_fit(next((x.reporter for x in state.callbacks if isinstance(x, LossGuard)), None))

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self._monitor.health.begin_attempt(int(state.timestamp.batch))

    def before_forward(self, state: State, logger: Logger) -> None:
        self._monitor.health.before_forward(state.batch)

    def after_forward(self, state: State, logger: Logger) -> None:
        self._monitor.health.close()

    def batch_end(self, state: State, logger: Logger) -> None:
        self._monitor.health.end_batch(int(state.timestamp.batch) - 1)

    def fit_end(self, state: State, logger: Logger) -> None:
        self._monitor.end_fit()

    def close(self, state: State, logger: Logger) -> None:
        if hasattr(self, "_monitor"):
            self._monitor.close()


class MoEBalancer(Callback):
    """Keeps experts evenly loaded without a balancing loss. `moe_balancer` in YAML.

    A bias on each router's logits decides which experts are chosen. Their weights and gradients come from the
    unbiased scores. The bias is saved with checkpoints, and never in the model's `state_dict`.

    Args:
        rate (float): How far the bias moves towards balance in one step. Default: 0.7.
        release (float): The last share of the run, in which the bias is given up so that the final weights work
            without this callback. 0 keeps the bias. Default: 0.15.
    """

    _balancer: "Balancer"

    def __init__(self, **options: Any) -> None:
        self.options = parse_options(BalancerOptions, "moe_balancer", options)

    def init(self, state: State, logger: Logger) -> None:
        require_guard_host("moe_balancer")
        if sum(isinstance(callback, MoEBalancer) for callback in state.callbacks) > 1:
            raise SetupError("list moe_balancer once")
        from composer_lossguard.moe.balancer import Balancer

        self._balancer = Balancer(self.options, state, logger)

    def after_load(self, state: State, logger: Logger) -> None:
        self._balancer.after_load()

    def fit_start(self, state: State, logger: Logger) -> None:
        self._balancer.begin_fit()

    def eval_start(self, state: State, logger: Logger) -> None:
        self._balancer.require_uncompiled()

    def batch_start(self, state: State, logger: Logger) -> None:
        self._balancer.warn_of_export(is_final=False)

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self._balancer.begin_attempt()

    def before_forward(self, state: State, logger: Logger) -> None:
        self._balancer.before_forward()

    def after_forward(self, state: State, logger: Logger) -> None:
        self._balancer.after_forward()

    def batch_end(self, state: State, logger: Logger) -> None:
        self._balancer.end_batch()

    def fit_end(self, state: State, logger: Logger) -> None:
        self._balancer.warn_of_export(is_final=True)

    def close(self, state: State, logger: Logger) -> None:
        if hasattr(self, "_balancer"):
            self._balancer.close()


class FaultInjector(Callback):
    """Plants faults, to rehearse a configuration before a long run. `fault_injector` in YAML.

    Args:
        faults (list[dict]): Each has a `kind` and a `batch`. docs/reference.md lists the kinds and the other keys.
    """

    _planter: "FaultPlanter"

    def __init__(self, **options: Any) -> None:
        self.options = parse_options(InjectorOptions, "fault_injector", options)

    def fit_start(self, state: State, logger: Logger) -> None:
        require_guard_host("fault_injector")
        from composer_lossguard.fault_injector import FaultPlanter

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
