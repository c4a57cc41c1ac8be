"""Tests for a machine with one GPU: real fp16 and bf16, NCCL, FSDP, pinned memory, host syncs and the allocator.

Each test exists twice. `pytest -m gpu` runs it on the GPU, and any other run of pytest runs it on the CPU, so that it
stays in working order. The models are plain torch, and nothing here imports llm-foundry.
"""

import gc
import warnings
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from composer import ComposerModel
from composer.algorithms import GradientClipping
from composer.devices import DeviceCPU, DeviceGPU
from composer.utils import dist
from torch import nn
from torch.nn import functional

from composer_lossguard import MoEBalancer
from composer_lossguard.recovery.host_memory import HostStorage
from tests.runs.test_memory import STEPS
from tests.support.costs import count_costs
from tests.support.memory import Allocator, DeepMlp, wide_batch
from tests.support.models import edit_batches
from tests.support.ranks import on_ranks
from tests.support.training import At, assert_same, fault, train

GPUS = torch.cuda.device_count()  # This does not initialise CUDA, so ranks can still be forked.
NEEDS_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(GPUS == 0, reason="needs a GPU and -m gpu")]

VOCABULARY = 32
WIDTH = 32
HEADS = 2
BAD_ID = 999
ROLLBACK = {"rollback": {"max_rollbacks": 1, "interval": 2}}
FSDP_IN_BF16 = {"mixed_precision": {"param_dtype": "bf16", "reduce_dtype": "bf16", "buffer_dtype": "bf16"}}
# NCCL refuses two ranks on one GPU. Given plain "gloo", a device mesh would make an NCCL group of its own.
GLOO_EVERYWHERE = "cpu:gloo,cuda:gloo"


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, hidden):
        heads = self.projection(hidden).unflatten(-1, (3, HEADS, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return attended.transpose(1, 2).flatten(2)


class SparseMoeBlock(nn.Module):
    """Routes by a threshold. Its gate starts out favouring two experts."""

    num_experts = 8
    top_k = 2

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(WIDTH, self.num_experts, bias=False)
        self.experts = nn.Linear(WIDTH, self.num_experts * WIDTH)
        with torch.no_grad():
            self.gate.weight[: self.top_k] += 0.1
        self.expert_counts = None

    def forward(self, hidden):
        logits = self.gate(hidden + 1)  # In a trained model, too, the gate's inputs have a large mean.
        is_chosen = logits >= logits.topk(self.top_k).values[..., -1:]
        self.expert_counts = is_chosen.sum((0, 1))
        weights = logits.softmax(-1) * is_chosen
        outputs = self.experts(hidden).unflatten(-1, (self.num_experts, WIDTH))
        return (weights[..., None] * outputs).sum(-2)


class Block(nn.Module):
    _fsdp_wrap = True

    def __init__(self, has_experts):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attention = Attention()
        self.mlp = SparseMoeBlock() if has_experts else nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden):
        hidden = hidden + self.attention(self.norm(hidden))
        return hidden + self.mlp(self.norm(hidden)).tanh()


class LanguageModel(ComposerModel):
    """A transformer of one block. `cpu_autocast` stands in for the autocast that Composer applies only on a GPU."""

    def __init__(self, cpu_autocast=None, has_experts=False):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), Block(has_experts), nn.Linear(WIDTH, VOCABULARY))
        self.layers._fsdp_wrap = True
        self.cpu_autocast = cpu_autocast
        self.logits_dtype = None

    def forward(self, batch):
        with torch.autocast("cpu", self.cpu_autocast, enabled=self.cpu_autocast is not None):
            logits = self.layers(batch["input_ids"])
        self.logits_dtype = logits.dtype
        return logits

    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs[:, :-1].flatten(0, 1).float(), batch["labels"][:, 1:].flatten())


def text_batch(index, rows=4, length=16):
    """Return tokens that mostly follow from the one before, so that they can be learnt but not perfectly."""
    generator = torch.Generator().manual_seed(1000 * index + dist.get_global_rank())
    ids = torch.randint(VOCABULARY, (rows, length), generator=generator)
    follows = torch.rand(rows, length, generator=generator) < 0.8
    for position in range(1, length):
        successors = (5 * ids[:, position - 1] + 1) % VOCABULARY
        ids[:, position] = torch.where(follows[:, position], successors, ids[:, position])
    return {"input_ids": ids, "labels": ids.clone()}


class SharedGpu(DeviceGPU):
    dist_backend = GLOO_EVERYWHERE


class SharedCpu(DeviceCPU):
    dist_backend = GLOO_EVERYWHERE


class Machine:
    """Holds all that the tests do differently on a GPU and on the CPU. Call its other methods inside a rank."""

    def on_ranks(self, ranks, work):
        """Run `work()` on each rank. Even a single rank gets a process group, so that its collectives are real."""

        def in_group():
            dist.initialize_dist(self.composer_device())
            return work()

        return on_ranks(ranks, in_group, timeout=200, backend=self.backend(ranks))


class Gpu(Machine):
    """Uses NCCL where each rank can have a GPU of its own. Otherwise the ranks share the first, over gloo."""

    torch_device = "cuda"
    memory_test_rows = 1024  # Enough for the activations to dwarf cuBLAS's workspace.

    def backend(self, ranks):
        return "nccl" if ranks <= GPUS else GLOO_EVERYWHERE

    def composer_device(self):
        if self.backend(dist.get_world_size()) == "nccl":
            return DeviceGPU()
        return SharedGpu(device_id=0)

    def precision_options(self, precision):
        return {"precision": precision}

    def syncs_in_step_4(self, trainer):
        start = At("after_dataloader", lambda state: torch.cuda.set_sync_debug_mode("warn"), [4])
        stop = At("batch_checkpoint", lambda state: torch.cuda.set_sync_debug_mode("default"), [5])
        trainer.state.callbacks += [start, stop]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.fit()
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    @contextmanager
    def tracked_memory(self, limit):
        """Limit the allocator to `limit` bytes, if given, and yield a function that returns its peak."""
        gc.collect()  # An earlier Trainer may still hold tensors.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        if limit is not None:
            torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties(0).total_memory)
        yield torch.cuda.max_memory_allocated


class Cpu(Machine):
    """Stands in for a GPU, with gloo, the CPU's autocast and scaler, and counted reads and allocations."""

    torch_device = "cpu"
    memory_test_rows = 8

    def backend(self, ranks):
        return "gloo" if ranks == 1 else GLOO_EVERYWHERE

    def composer_device(self):
        torch.cuda.current_device = lambda: torch.device("cpu")  # FSDP1 asks for it.
        if dist.get_world_size() == 1:
            return DeviceCPU()
        return SharedCpu()

    def precision_options(self, precision):
        if precision == "amp_fp16":
            return {"model": partial(LanguageModel, torch.float16), "fp16_scale": 65536.0}
        if precision == "amp_bf16":
            return {"model": partial(LanguageModel, torch.bfloat16)}
        return {}

    def syncs_in_step_4(self, trainer):
        return count_costs(trainer)[4]["syncs"]

    @contextmanager
    def tracked_memory(self, limit):
        allocator = Allocator() if limit is None else Allocator(limit)
        with allocator:
            yield lambda: allocator.peak


@pytest.fixture(params=[pytest.param(Cpu(), id="cpu"), pytest.param(Gpu(), id="gpu", marks=NEEDS_A_GPU)])
def machine(request):
    return request.param


def lower_loss_scale(state):
    """Start fp16 from a scale that does not overflow, so that no step is left out but those that a test spoils."""
    if state.scaler.is_enabled():
        state.scaler.load_state_dict({**state.scaler.state_dict(), "scale": 256.0})


def train_lm(machine, steps=6, precision="fp32", callbacks=(), **options):
    settings = {
        "model": LanguageModel,
        "data": text_batch,
        "device": machine.composer_device(),
        "device_train_microbatch_size": 2,
        "deterministic_mode": True,
        "algorithms": [GradientClipping("norm", 0.5)],
        "callbacks": [At("fit_start", lower_loss_scale), *callbacks],
    }
    settings.update(machine.precision_options(precision))
    settings.update(options)
    return train(steps, **settings)


def fit_and_get_logits_dtype(trainer):
    trainer.fit()
    model = next(module for module in trainer.state.model.modules() if isinstance(module, LanguageModel))
    return model.logits_dtype


def check_each_kind_of_step(machine, ranks, logits_dtype, **options):
    """Compare a healthy run, a skip, a retry and a rollback with unguarded runs, bit for bit."""
    run = partial(train_lm, machine, drive=fit_and_get_logits_dtype, **options)

    def work():
        unguarded = run()
        healthy = run(guard={})
        skipped = run(guard={}, faults=[fault("nan_loss", 2, ranks - 1)])
        retried = run(guard={"replay": "retry"}, faults=[fault("nan_loss", 2, transient=True)])
        rolled_back = run(guard=ROLLBACK, faults=[fault("nan_weight", 3)])
        return [
            (healthy, [], unguarded),
            (skipped, ["skip"], run(without=[2])),
            (retried, ["retry"], unguarded),
            (rolled_back, ["rollback"], run(without=[2, 3])),
        ]

    for cases in machine.on_ranks(ranks, work):
        for guarded, actions, oracle in cases:
            assert guarded.extra == logits_dtype
            assert [incident["action"] for incident in guarded.incidents] == actions
            assert_same(guarded, oracle)


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("fp32", torch.float32), ("amp_fp16", torch.float16), ("amp_bf16", torch.bfloat16)],
    ids=["fp32", "fp16", "bf16"],
)
@pytest.mark.parametrize(("layout", "ranks"), [("ddp", 1), ("ddp", 2), ("fsdp1", 1), ("fsdp2", 1)])
def test_each_kind_of_step_in_each_precision(machine, layout, ranks, precision, dtype):
    check_each_kind_of_step(machine, ranks, dtype, layout=layout, precision=precision)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2"])
def test_each_kind_of_step_under_fsdps_mixed_precision(machine, layout, ranks):
    check_each_kind_of_step(machine, ranks, torch.bfloat16, layout=layout, fsdp=FSDP_IN_BF16)


def fit_and_get_expert_load(trainer):
    """Return the busiest expert's load in the last microbatch, over its fair share."""
    trainer.fit()
    block = next(module for module in trainer.state.model.modules() if isinstance(module, SparseMoeBlock))
    counts = block.expert_counts.float()
    return float(counts.max() / counts.mean())


@pytest.mark.parametrize(("layout", "ranks"), [("ddp", 2), ("fsdp1", 1), ("fsdp2", 1)])
def test_the_balancer_evens_the_load_and_a_skip_leaves_no_trace_in_it(machine, layout, ranks):
    run = partial(
        train_lm,
        machine,
        steps=12,
        layout=layout,
        fsdp=FSDP_IN_BF16,
        model=partial(LanguageModel, has_experts=True),
        data=partial(text_batch, rows=16),
        device_train_microbatch_size=8,
        drive=fit_and_get_expert_load,
    )

    def work():
        skipped = run(guard={}, faults=[fault("nan_loss", 2)], callbacks=[MoEBalancer()])
        return run(), skipped, run(without=[2], callbacks=[MoEBalancer()])

    for unbalanced, skipped, oracle in machine.on_ranks(ranks, work):
        assert unbalanced.extra > 3.5
        assert skipped.extra < 2.5
        assert_same(skipped, oracle)


@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp2"])
def test_snapshots_are_pinned_on_a_gpu_and_restore_the_run(machine, layout, monkeypatch):
    are_pinned = set()
    store = HostStorage.store

    def store_and_record(storage, tensors):
        copies = store(storage, tensors)
        are_pinned.update(copy.is_pinned() for copy in copies if copy.numel() > 0)
        return copies

    def work():
        rolled_back = train_lm(machine, layout=layout, guard=ROLLBACK, faults=[fault("nan_weight", 3)])
        return rolled_back, train_lm(machine, layout=layout, without=[2, 3]), are_pinned

    monkeypatch.setattr(HostStorage, "store", store_and_record)
    [(rolled_back, oracle, pinned)] = machine.on_ranks(1, work)
    assert pinned == {machine.torch_device == "cuda"}
    assert_same(rolled_back, oracle)


def test_a_block_that_some_drivers_refuse_to_pin_is_usable_and_leaves_no_error(machine):
    def work():
        values = torch.arange(5.0, device=machine.torch_device)
        storage = HostStorage(values.device, size=3 * 2**30)
        [copy] = storage.store([values])
        return copy.tolist(), (values + 1).tolist()

    assert machine.on_ranks(1, work) == [([0, 1, 2, 3, 4], [1, 2, 3, 4, 5])]


def with_bad_id(device):
    """Return a source of batches on this device, of which batch 2 has a bad id in row 1."""
    make_batch = edit_batches(text_batch, [2], lambda batch: batch["input_ids"][1, 1].fill_(BAD_ID))
    return lambda index: {key: value.to(device) for key, value in make_batch(index).items()}


def remove_row_1(batch):
    for key, value in batch.items():
        batch[key] = value[[0, 2, 3]]


@pytest.mark.parametrize("is_on_device", [False, True], ids=["host_batch", "device_batch"])
@pytest.mark.parametrize("tokens", [{"vocab_size": VOCABULARY}, {}], ids=["checked_first", "watched"])
def test_a_bad_id_never_reaches_a_kernel_and_its_step_or_its_row_is_left_out(machine, tokens, is_on_device):
    data = with_bad_id(machine.torch_device if is_on_device else "cpu")
    run = partial(train_lm, machine)

    def work():
        skipped = run(guard={"tokens": tokens}, data=data)
        dropped = run(guard={"tokens": tokens, "rows": "drop"}, data=data)
        return skipped, run(without=[2]), dropped, run(data=edit_batches(text_batch, [2], remove_row_1))

    [(skipped, without_batch, dropped, without_row)] = machine.on_ranks(1, work)
    assert_same(skipped, without_batch)
    assert skipped.incidents[0]["details"][0]["id"] == BAD_ID
    assert dropped.timeline == [(2, "bad_token", "drop")]
    assert dropped.losses == pytest.approx(without_row.losses, rel=1e-3)  # A GPU multiplies in TF32.


@pytest.mark.parametrize("microbatch_size", [4, 1])
@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp2"])
def test_a_healthy_step_adds_one_host_sync(machine, layout, microbatch_size):
    run = partial(
        train_lm,
        machine,
        layout=layout,
        precision="amp_bf16",
        device_train_microbatch_size=microbatch_size,
        deterministic_mode=False,
        drive=machine.syncs_in_step_4,
    )
    assert machine.on_ranks(1, lambda: run(guard={}).extra - run().extra) == [1]


@pytest.mark.parametrize("precision", ["fp32", "amp_fp16", "amp_bf16"])
def test_the_preset_leaves_a_healthy_run_alone_and_rolls_damage_back(machine, precision):
    guard = {"preset": "unattended", "health": {"interval": 25}}
    damage = fault("divergence", 53, module="layers.2", magnitude=2)
    run = partial(train_lm, machine, 80, precision, data=partial(text_batch, rows=16), device_train_microbatch_size=16)

    [(unguarded, healthy, damaged)] = machine.on_ranks(
        1, lambda: (run(), run(guard=guard), run(guard=guard, faults=[damage]))
    )
    assert_same(healthy, unguarded)
    assert healthy.incidents == []
    assert healthy.metrics["lossguard/stability/attention_logit"][-1] > 0
    assert len(damaged.incidents_with(action="rollback")) == 1
    assert damaged.losses[-1] < 1.1 * unguarded.losses[-1]


def measure_memory(machine, limit=None, recomputes=False, microbatches=2, **options):
    """Train a model whose activations dwarf its weights, and return the peak of memory and the microbatch size.

    With a limit on memory, auto microbatching is on.
    """

    def drive(trainer):
        trainer.state.auto_microbatching = limit is not None
        with machine.tracked_memory(limit) as peak:
            trainer.fit()
        return peak(), trainer.state.device_train_microbatch_size

    return train(
        3,
        device=machine.composer_device(),
        model=partial(DeepMlp, 4, recomputes),
        data=partial(wide_batch, rows=machine.memory_test_rows),
        device_train_microbatch_size=machine.memory_test_rows // microbatches,
        drive=drive,
        **options,
    ).extra


@pytest.mark.parametrize("recomputes", [False, True])
def test_no_kind_of_step_needs_more_memory_than_an_unguarded_one(machine, recomputes):
    def work():
        unguarded, _ = measure_memory(machine, recomputes=recomputes)
        ratios = {}
        for name, (guard, faults) in STEPS.items():
            peak, _ = measure_memory(machine, recomputes=recomputes, guard=guard, faults=faults)
            ratios[name] = peak / unguarded
        return ratios

    [ratios] = machine.on_ranks(1, work)
    assert max(ratios.values()) <= 1.1, ratios


def test_auto_microbatching_settles_alike_when_memory_runs_out(machine):
    def work():
        peak, _ = measure_memory(machine, microbatches=1)
        _, unguarded = measure_memory(machine, 0.95 * peak, microbatches=1)
        _, guarded = measure_memory(machine, 0.95 * peak, microbatches=1, guard={"preset": "unattended"})
        return unguarded, guarded

    [(unguarded, guarded)] = machine.on_ranks(1, work)
    assert guarded == unguarded < machine.memory_test_rows
