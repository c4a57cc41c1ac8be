"""Runs the real Trainer and keeps everything that a test might compare."""

import hashlib
import json
import logging
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import composer
import torch
from composer import Callback, DataSpec, Evaluator, Trainer
from composer.algorithms import EMA
from composer.core import Precision
from composer.loggers import LoggerDestination
from composer.utils import dist, reproducibility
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
    def __init__(self):
        self.metrics, self.uploads = {}, {}

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            self.metrics.setdefault(name, []).append(value.tolist() if isinstance(value, torch.Tensor) else value)

    def upload_file(self, state, remote_file_name, file_path, *, overwrite):
        if remote_file_name.endswith(".jsonl"):
            self.uploads[remote_file_name] = Path(file_path).read_text()


class At(Callback):
    """Calls `action(state)` at an event, when the clock shows one of `batches`."""

    def __init__(self, event, action, batches=None, rank=None):
        self.event, self.action, self.batches, self.rank = event, action, batches, rank

    def run_event(self, event, state, logger):
        is_due = self.batches is None or int(state.timestamp.batch) in self.batches
        if event.value == self.event and is_due and self.rank in (None, dist.get_global_rank()):
            self.action(state)


class Console(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


@dataclass
class Run:
    state: dict
    """A hash of each weight, buffer, optimizer tensor and EMA weight that this rank holds."""
    is_finite: bool
    rng: str
    batches: int
    metrics: dict
    startup_lines: list
    """The line that each fit begins with. It is not in `console`."""
    console: list
    incidents: list
    uploads: dict
    error: LossGuardError | None = None
    extra: object = field(default=None)

    @property
    def losses(self):
        return self.metrics["loss/train/total"]

    @property
    def skipped(self):
        return [batch for batch, flag in enumerate(self.metrics["lossguard/skipped"]) if flag]

    @property
    def anonymous_incidents(self):
        return [{key: value for key, value in x.items() if key not in ("run", "start")} for x in self.incidents]

    def incidents_with(self, **wanted):
        return [x for x in self.incidents if all(x[key] == value for key, value in wanted.items())]

    @property
    def timeline(self):
        return [(incident["batch"], incident["cause"], incident["action"]) for incident in self.incidents]


def digest(tensor):
    return hashlib.sha1(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()).hexdigest()


def state_tensors(state):
    """Gathered without the package's own helpers, so that a fault in those cannot hide here."""
    tensors = {**dict(state.model.named_parameters()), **dict(state.model.named_buffers())}
    for optimizer in state.optimizers:
        optimizer = getattr(optimizer, "base_optimizer", optimizer)
        for index, parameter in enumerate(p for group in optimizer.param_groups for p in group["params"]):
            for key, value in optimizer.state.get(parameter, {}).items():
                for part, item in enumerate(value if isinstance(value, list) else [value]):
                    if isinstance(item, torch.Tensor | int | float):
                        tensors[f"optimizer.{index}.{key}.{part}"] = torch.as_tensor(item)
    for ema in state.algorithms:
        if isinstance(ema, EMA):
            averaged = [*ema.ema_model.named_parameters(), *ema.ema_model.named_buffers()]
            tensors.update({f"ema.{name}": tensor for name, tensor in averaged})
    for key, value in state.scaler.state_dict().items():
        tensors[f"scaler.{key}"] = torch.as_tensor(value)
    local = {name: x.detach().to_local() if isinstance(x, DTensor) else x.detach() for name, x in tensors.items()}
    return {name: tensor.to_dense() for name, tensor in local.items()}


def fingerprint(state):
    return {name: digest(tensor) for name, tensor in state_tensors(state).items()}


def read_incidents(folder=FOLDER):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    path = folder / "incidents.jsonl"
    return [json.loads(line, parse_constant=refuse) for line in path.read_text().splitlines()] if path.exists() else []


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, weight_decay=0.1)


def _parallelism(layout, device, overrides):
    os.environ["FSDP_VERSION"] = "2" if layout.startswith("fsdp2") else "1"
    if layout == "ddp":
        return None
    if layout == "fsdp2_hybrid":
        # Composer replaces a mesh that it is given, and has no setting for this. Only ever done in a forked rank.
        mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("data_parallel_replicate", "data_parallel_shard"))
        composer.core.state._create_device_mesh = lambda *_: mesh
        # gloo has no average. Its reduce-scatter sums instead, and this makes the all-reduce do the same.
        all_reduce, ops = torch.distributed.distributed_c10d.all_reduce, torch.distributed.ReduceOp
        torch.distributed.all_reduce = lambda x, op=ops.SUM, **more: all_reduce(
            x, ops.SUM if op == ops.AVG else op, **more
        )
        torch.cpu.Stream.record_event = lambda _: torch.cpu.Event()  # FSDP2 asserts that it gets one
    if layout.startswith("fsdp2"):
        return {"fsdp": {"mixed_precision": "FULL", **overrides}}
    if device == "cpu":  # only ever in a forked rank
        torch.cuda.current_device = lambda: torch.device("cpu")
    return {"fsdp": {"mixed_precision": "FULL", "state_dict_type": "sharded", **FSDP1[layout], **overrides}}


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
    """`without` names the batches that the run never sees. `guard=None` is an unguarded run."""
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
    """Build and fit. `drive(trainer)` replaces the fit, and what it returns is `Run.extra`."""
    barrier()
    if not keep_log and dist.get_global_rank() == 0:
        shutil.rmtree(FOLDER, ignore_errors=True)
    console, log = Console(), logging.getLogger("composer_lossguard")
    log.addHandler(console)
    error = extra = None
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
    return {"kind": kind, "batch": batch, "rank": rank, **more}


def mentions(message, *facts):
    return all(str(fact) in str(message) for fact in facts)


def assert_same(run, oracle):
    assert run.error is None
    assert oracle.is_finite
    assert run.state == oracle.state


def guard_state(trainer):
    return next(x for x in trainer.state.algorithms if type(x).__name__ == "LossGuardAlgorithm").state_dict()


def stopping_at(batch):
    def drive(trainer):
        class Preempted(Exception):
            pass

        def stop(state):
            raise Preempted

        trainer.state.callbacks.append(At("batch_start", stop, [batch]))
        with suppress(Preempted):
            trainer.fit()
        return guard_state(trainer) if any("Guard" in type(x).__name__ for x in trainer.state.algorithms) else None

    return drive


def wrapped_methods(target):
    """Return the names of the methods that this instance has its own version of."""
    return [name for name, value in vars(target).items() if hasattr(type(target), name) and callable(value)]
