"""Runs the real Trainer and keeps everything that a test might compare."""

import hashlib
import json
import logging
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import composer
import torch
from composer import Callback, DataSpec, Evaluator, Trainer
from composer.algorithms import EMA
from composer.core import Precision
from composer.loggers import LoggerDestination
from composer.utils import dist, reproducibility
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import DTensor

from composer_lossguard import FaultInjector, LossGuard, LossGuardError
from tests.support.models import Net, regression_batch

FOLDER = Path("run/lossguard")
STARTUP_PREFIX = "lossguard: on, with preset"
FSDP1 = {
    "fsdp1": {"use_orig_params": True},
    "fsdp1_flat": {"use_orig_params": False},
    "fsdp1_hybrid": {"sharding_strategy": "HYBRID_SHARD", "data_parallel_replicate_degree": 2},
}


class RecordingLogger(LoggerDestination):
    """Keeps every value of each metric, and the text of each uploaded JSON Lines file."""

    def __init__(self):
        self.metrics = {}
        self.uploads = {}

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            if isinstance(value, torch.Tensor):
                value = value.tolist()
            self.metrics.setdefault(name, []).append(value)

    def upload_file(self, state, remote_file_name, file_path, *, overwrite):
        if remote_file_name.endswith(".jsonl"):
            self.uploads[remote_file_name] = Path(file_path).read_text()


class At(Callback):
    """Calls `action(state)` at an event, when the batch count is one of `batches`, on `rank`. None means all."""

    def __init__(self, event, action, batches=None, rank=None):
        self.event = event
        self.action = action
        self.batches = batches
        self.rank = rank

    def run_event(self, event, state, logger):
        is_due = self.batches is None or int(state.timestamp.batch) in self.batches
        if event.value == self.event and is_due and self.rank in (None, dist.get_global_rank()):
            self.action(state)


class Console(logging.Handler):
    """Keeps the lines that the package logs."""

    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


@dataclass
class Run:
    """What one rank's training has left behind."""

    state: dict
    """A hash of each weight, buffer, optimizer tensor and EMA weight that this rank holds."""
    is_finite: bool
    rng: str
    """A hash of the state of torch's random generator."""
    batches: int
    metrics: dict
    startup_lines: list
    """The line that each fit begins with. It is not in `console`."""
    console: list
    incidents: list
    uploads: dict
    error: LossGuardError | None = None
    extra: object = None
    """What `drive` returned."""

    @property
    def losses(self):
        return self.metrics["loss/train/total"]

    @property
    def skipped(self):
        """The numbers of the batches that were skipped."""
        return [batch for batch, flag in enumerate(self.metrics["lossguard/skipped"]) if flag]

    @property
    def anonymous_incidents(self):
        """The incidents without the fields that identify the run, so that those of two runs can be compared."""
        anonymous = []
        for incident in self.incidents:
            anonymous.append({key: value for key, value in incident.items() if key not in ("run", "start")})
        return anonymous

    def incidents_with(self, **wanted):
        """Return the incidents whose fields have these values."""
        matching = []
        for incident in self.incidents:
            if all(incident[key] == value for key, value in wanted.items()):
                matching.append(incident)
        return matching

    @property
    def timeline(self):
        """The batch, cause and action of each incident."""
        return [(incident["batch"], incident["cause"], incident["action"]) for incident in self.incidents]


def digest(tensor):
    """Return a hash of the tensor's bytes."""
    as_bytes = tensor.cpu().contiguous().flatten().view(torch.uint8)
    return hashlib.sha1(as_bytes.numpy().tobytes()).hexdigest()


def state_tensors(state):
    """Return this rank's share of each weight, buffer, optimizer tensor, EMA tensor and value of the loss scaler.

    It uses none of the package's own helpers, so that a fault in those cannot hide here.
    """
    tensors = dict(state.model.named_parameters())
    tensors.update(state.model.named_buffers())
    for optimizer in state.optimizers:
        tensors.update(_optimizer_tensors(optimizer))
    for algorithm in state.algorithms:
        if isinstance(algorithm, EMA):
            for name, tensor in (*algorithm.ema_model.named_parameters(), *algorithm.ema_model.named_buffers()):
                tensors[f"ema.{name}"] = tensor
    for key, value in state.scaler.state_dict().items():
        tensors[f"scaler.{key}"] = torch.as_tensor(value)
    return {name: _local_dense(tensor) for name, tensor in tensors.items()}


def _optimizer_tensors(optimizer):
    """Yield each tensor and number of an optimizer's state, with a name that does not depend on the model's."""
    # SAM keeps its state in the optimizer that it wraps.
    optimizer = getattr(optimizer, "base_optimizer", optimizer)
    parameters = []
    for group in optimizer.param_groups:
        parameters += group["params"]
    for index, parameter in enumerate(parameters):
        for key, value in optimizer.state.get(parameter, {}).items():
            items = value if isinstance(value, list) else [value]
            for part, item in enumerate(items):
                if isinstance(item, torch.Tensor | int | float):
                    yield f"optimizer.{index}.{key}.{part}", torch.as_tensor(item)


def _local_dense(tensor):
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        tensor = tensor.to_local()
    return tensor.to_dense()


def fingerprint(state):
    """Return a hash of each tensor of the training state."""
    return {name: digest(tensor) for name, tensor in state_tensors(state).items()}


def read_incidents(folder=FOLDER):
    """Return the incidents in the guard's log. Fail if a line is not strict JSON."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    path = folder / "incidents.jsonl"
    if not path.exists():
        return []
    return [json.loads(line, parse_constant=refuse) for line in path.read_text().splitlines()]


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, weight_decay=0.1)


def _parallelism(layout, device, overrides):
    """Prepare this process for a layout, and return the Trainer's `parallelism_config`.

    Some layouts need patches that are never taken back, so they must run in a forked rank.
    """
    is_fsdp2 = layout.startswith("fsdp2")
    os.environ["FSDP_VERSION"] = "2" if is_fsdp2 else "1"
    if layout == "ddp":
        return None
    if layout == "fsdp2_hybrid":
        _patch_for_hybrid_fsdp2(device)
    if is_fsdp2:
        return {"fsdp": {"mixed_precision": "FULL", **overrides}}
    if device == "cpu":
        torch.cuda.current_device = lambda: torch.device("cpu")
    return {"fsdp": {"mixed_precision": "FULL", "state_dict_type": "sharded", **FSDP1[layout], **overrides}}


def _patch_for_hybrid_fsdp2(device):
    """Make FSDP2 run on two replicas of two shards each, over gloo."""
    # Composer replaces a mesh that it is given, and has no setting for this.
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("data_parallel_replicate", "data_parallel_shard"))
    composer.core.state._create_device_mesh = lambda *_: mesh

    # gloo has no average. Its reduce-scatter sums instead, and this makes the all-reduce do the same.
    original_all_reduce = torch.distributed.distributed_c10d.all_reduce

    def all_reduce(tensor, op=ReduceOp.SUM, **options):
        if op == ReduceOp.AVG:
            op = ReduceOp.SUM
        return original_all_reduce(tensor, op, **options)

    torch.distributed.all_reduce = all_reduce
    # FSDP2 asserts that it gets an event.
    torch.cpu.Stream.record_event = lambda _: torch.cpu.Event()


def build(
    steps=8,
    *,
    without=(),
    guard=None,
    faults=(),
    model=Net,
    data=regression_batch,
    optimizer=adamw,
    layout="ddp",
    fsdp=(),
    fp16_scale=None,
    callbacks=(),
    device="cpu",
    **trainer_options,
):
    """Return a seeded Trainer that trains `model()` on `data(0)`, `data(1)` and so on.

    `without` names the batches that the run never sees. `guard` holds LossGuard's options, or is None for an
    unguarded run. `fp16_scale` switches on fp16 with that initial loss scale.
    """
    reproducibility.seed_all(7)
    net = model()
    batches = [data(index) for index in range(steps) if index not in without]
    callbacks = list(callbacks)
    if guard is not None:
        callbacks.insert(0, LossGuard(**guard))
    if faults:
        callbacks.append(FaultInjector(faults=faults))
    options = {
        "model": net,
        "train_dataloader": batches,
        "max_duration": f"{len(batches)}ba",
        "device_train_microbatch_size": 4,
        "optimizers": optimizer(net.parameters()),
        "parallelism_config": _parallelism(layout, device, dict(fsdp)),
        "callbacks": callbacks,
        "loggers": [RecordingLogger()],
        "device": device,
        "precision": "fp32",
        "run_name": "run",
        "seed": 7,
        "progress_bar": False,
        "log_to_console": False,
    }
    trainer = Trainer(**{**options, **trainer_options})
    if fp16_scale is not None:
        # Composer refuses fp16 on a CPU, though all its code for it runs there.
        scaler = ShardedGradScaler if layout.startswith("fsdp1") else torch.amp.GradScaler
        trainer.state.precision = Precision.AMP_FP16
        trainer.state.scaler = scaler("cpu", init_scale=fp16_scale, growth_interval=4)
        net.autocast = True
    return trainer


def barrier():
    if dist.get_world_size() > 1:
        torch.distributed.barrier()


def train(steps=8, *, drive=Trainer.fit, keep_log=False, **options):
    """Build a Trainer with these options, fit it, and return the Run. `drive(trainer)` can replace the fit."""
    barrier()
    if not keep_log and dist.get_global_rank() == 0:
        shutil.rmtree(FOLDER, ignore_errors=True)
    console = Console()
    log = logging.getLogger("composer_lossguard")
    log.addHandler(console)
    error = None
    extra = None
    try:
        trainer = build(steps, **options)
        try:
            extra = drive(trainer)
        except LossGuardError as caught:
            error = caught.with_traceback(None)
        trainer.close()  # it is a barrier, so not after an error that only this rank has
    finally:
        log.removeHandler(console)
    barrier()
    recording = trainer.logger.destinations[0]
    tensors = state_tensors(trainer.state)
    return Run(
        state={name: digest(tensor) for name, tensor in tensors.items()},
        is_finite=all(tensor.isfinite().all() for tensor in tensors.values()),
        rng=digest(torch.get_rng_state()),
        batches=int(trainer.state.timestamp.batch),
        metrics=recording.metrics,
        startup_lines=[line for line in console.lines if line.startswith(STARTUP_PREFIX)],
        console=[line for line in console.lines if not line.startswith(STARTUP_PREFIX)],
        incidents=read_incidents(),
        uploads=recording.uploads,
        error=error,
        extra=extra,
    )


def evaluator(batches, interval, label="held_out", **options):
    return Evaluator(
        label=label, dataloader=DataSpec(batches), eval_interval=interval, device_eval_microbatch_size=4, **options
    )


def fault(kind, batch, rank=0, **more):
    """Return one entry of FaultInjector's `faults`."""
    return {"kind": kind, "batch": batch, "rank": rank, **more}


def mentions(message, *facts):
    """Return whether the message contains each of the facts."""
    return all(str(fact) in str(message) for fact in facts)


def assert_same(run, oracle):
    """Assert that the run ended without an error, in the oracle's finite state, bit for bit."""
    assert run.error is None
    assert oracle.is_finite
    assert run.state == oracle.state


def guard_state(trainer):
    """Return what the guard would store in a checkpoint."""
    guard = next(item for item in trainer.state.algorithms if type(item).__name__ == "LossGuardAlgorithm")
    return guard.state_dict()


def stopping_at(batch):
    """Return a `drive` that ends the fit with an exception when this batch starts, and returns the guard's state."""

    class Preempted(Exception):
        pass

    def stop(state):
        raise Preempted

    def drive(trainer):
        trainer.state.callbacks.append(At("batch_start", stop, [batch]))
        with suppress(Preempted):
            trainer.fit()
        is_guarded = any("Guard" in type(algorithm).__name__ for algorithm in trainer.state.algorithms)
        return guard_state(trainer) if is_guarded else None

    return drive


def wrapped_methods(target):
    """Return the names of the methods that this instance has its own version of."""
    return [name for name, value in vars(target).items() if hasattr(type(target), name) and callable(value)]
