"""The public classes. Each checks its options, and hands Composer's events to the callback that does its work."""

from collections.abc import Callable
from typing import Any

from composer import Callback, Event, Logger, State

from composer_lossguard.errors import OptionError
from composer_lossguard.libraries.algorithms import run_last
from composer_lossguard.libraries.versions import require_guard_versions
from composer_lossguard.options import sections
from composer_lossguard.options.refusals import Setup, require_allowed
from composer_lossguard.options.values import parse_options
from composer_lossguard.sanitizer import Sanitizer


class _PublicCallback(Callback):
    """Its worker is imported only once the host has been checked, so that `loss_sanitizer` runs on an old torch."""

    worker: Any = None
    _yaml_name: str

    def _build_worker(self, state: State, logger: Logger) -> Callback:
        raise NotImplementedError

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        if event is Event.INIT or self.worker is None:
            names = [callback._yaml_name for callback in state.callbacks if isinstance(callback, _PublicCallback)]
            require_allowed(Setup(callbacks=names))
            self.worker = self._build_worker(state, logger)
        self.worker.run_event(event, state, logger)
        super().run_event(event, state, logger)

    def close(self, state: State, logger: Logger) -> None:
        if self.worker:
            self.worker.close(state, logger)


class _LossRepairer(_PublicCallback):
    """It runs after every other callback, to see the batch and the loss that are really used."""

    def after_load(self, state: State, logger: Logger) -> None:
        run_last(self, state)

    fit_start = after_load


class LossGuard(_LossRepairer):
    """Repairs the loss, judges each step, and acts on every rank alike. `loss_guard` in YAML.

    A bad option raises OptionError here, a setup that cannot be guarded raises SetupError before the first step,
    and a halt raises TrainingHalted on every rank. docs/reference.md lists the keys of each section.

    Args:
        preset (str): `unattended` adds replay, row drops, spike clipping and rollbacks.
        action (str): What a non-finite step gets: `skip` or `raise`. `warn` makes the whole guard a dry run.
        max_consecutive_skips (int): One more skip in a row than this, and the run rolls back or halts.
        max_skip_fraction (float), skip_window (int): The same limit, as a share of so many batches.
        min_loss_scale (float): Under fp16, the run halts when the loss scale would fall below this.
        skip_backward (bool): Leave out the backward passes of a lost step, at one all-reduce per microbatch.
        replay (str): Whether a bad step is run again, to `diagnose` it or to `retry` it.
        lr_scale (float): Multiplies the learning rate, in a resumed run too.
        loss, tokens, rows, spikes, divergence, stability, health, eval (dict): One section for each check.
        rollback, saved_batches, alerts (dict): Sections for recovery and for what is kept and sent.
        folder (str): Where incidents and the history are written.
        on_incident (callable): Is called on rank 0 with each record.
    """

    _yaml_name = "loss_guard"

    def __init__(self, *, on_incident: Callable[[dict[str, Any]], object] | None = None, **options: Any) -> None:
        self.options = parse_options(sections.GuardOptions, "loss_guard", options)
        if on_incident is not None and not callable(on_incident):
            raise OptionError("loss_guard: 'on_incident' accepts a Python function. In YAML, use alerts.url_env")
        self._on_incident = on_incident

    def _build_worker(self, state: State, logger: Logger) -> Callback:
        require_guard_versions("loss_guard")
        from composer_lossguard.guard import Guard

        return Guard(self.options, self._on_incident, state, logger)


class LossSanitizer(_LossRepairer):
    """The loss repair alone, with no collective. `loss_sanitizer` in YAML.

    It raises LossError on the rank that saw a fault.

    Args:
        weights (dict): Term to weight. When given, `total` is rebuilt from exactly these terms.
        zero_terms (str): Whether a term of weight 0 is left out of the logs (`drop`) or logged as 0 (`keep`).
        strict (bool): Raise instead of repairing.
        router_zloss (float | str): Weight of the router z-loss, or `model` for the model's `moe_zloss_weight`.
    """

    _yaml_name = "loss_sanitizer"

    def __init__(self, **options: Any) -> None:
        self.options = parse_options(sections.LossOptions, "loss_sanitizer", options)

    def _build_worker(self, state: State, logger: Logger) -> Callback:
        return Sanitizer(self.options, state)


class MoEMonitor(_PublicCallback):
    """Logs router health and records `router_collapse`. It only observes. `moe_monitor` in YAML.

    Args:
        interval (int): Batches between measurements.
        per_layer (bool): Log each layer's figures too.
        collapse_threshold (float): Load is concentrated when it spreads over at most this share of the spare experts.
        patience (int): Concentrated measurements in a row that make a `router_collapse`.
        folder (str): Where incidents go when the run has no `loss_guard`.
    """

    _yaml_name = "moe_monitor"

    def __init__(self, **options: Any) -> None:
        self.options = parse_options(sections.MonitorOptions, "moe_monitor", options)

    def _build_worker(self, state: State, logger: Logger) -> Callback:
        require_guard_versions("moe_monitor")
        from composer_lossguard.moe.monitor import RouterMonitor

        guard = next((callback for callback in state.callbacks if isinstance(callback, LossGuard)), None)
        return RouterMonitor(self.options, state, lambda: guard.worker.reporter if guard else None)


class MoEBalancer(_PublicCallback):
    """Keeps experts evenly loaded without a balancing loss. `moe_balancer` in YAML.

    It shifts each router's gate weights after every step that is taken, so the weights of any step are balanced in
    a stock model.

    Args:
        rate (float): How far each expert moves towards its fair share in one step.
        release (float): Has no effect, and is accepted so that older configurations load.
    """

    _yaml_name = "moe_balancer"

    def __init__(self, **options: Any) -> None:
        self.options = parse_options(sections.BalancerOptions, "moe_balancer", options)

    def _build_worker(self, state: State, logger: Logger) -> Callback:
        require_guard_versions("moe_balancer")
        from composer_lossguard.moe.balancer import Balancer

        return Balancer(self.options, state)


class FaultInjector(_PublicCallback):
    """Injects faults, to rehearse a configuration before a long run. `fault_injector` in YAML.

    Args:
        faults (list[dict]): Each has a `kind` and a `batch`. docs/reference.md lists the kinds and the other keys.
    """

    _yaml_name = "fault_injector"

    def __init__(self, **options: Any) -> None:
        self.options = parse_options(sections.InjectorOptions, "fault_injector", options)

    def _build_worker(self, state: State, logger: Logger) -> Callback:
        require_guard_versions("fault_injector")
        from composer_lossguard.fault_injector import FaultInjection

        return FaultInjection(self.options.faults, state)
