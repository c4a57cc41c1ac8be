"""What a skip or a rollback puts back is usable as it is, and a restore is whole or not at all."""

import gc
import weakref
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import composer
import pytest
import torch
from composer import ComposerModel
from composer.algorithms import EMA
from composer.devices import DeviceCPU
from composer.utils import dist
from torch import nn

from composer_lossguard import TrainingHalted
from composer_lossguard.recovery import host_memory
from composer_lossguard.recovery.host_memory import HostStorage
from tests.recovery.test_cluster import FROM_CHECKPOINTS, REMOTE, store  # noqa: F401
from tests.support.models import Net
from tests.support.ranks import on_ranks
from tests.support.training import At, assert_same, barrier, fault, fingerprint, train

FROM_SNAPSHOTS = {"rollback": {"max_rollbacks": 1, "interval": 2}}
SAVING = {"save_folder": "saved", "save_interval": "2ba"}


class ChannelsLast(ComposerModel):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)

    def forward(self, batch):
        return self.conv(batch["x"])

    def loss(self, outputs, batch):
        return (outputs - 1).square().mean()


def images(index):
    return {"x": torch.randn(4, 3, 5, 5, generator=torch.Generator().manual_seed(index))}


@pytest.mark.parametrize(
    "options", [{"guard": FROM_SNAPSHOTS}, {"guard": FROM_CHECKPOINTS, **SAVING}], ids=["snapshot", "checkpoint"]
)
def test_a_rollback_keeps_the_memory_format_that_a_fused_optimizer_relies_on(options):
    run_variant = partial(train, 6, model=ChannelsLast, data=images, optimizer=partial(torch.optim.AdamW, fused=True))
    assert_same(run_variant(faults=[fault("nan_weight", 3)], **options), run_variant(without=[2, 3]))


class Scaled(nn.Module):
    def __init__(self, is_saved):
        super().__init__()
        self.register_buffer("scale", torch.linspace(0.9, 1.1, 8), persistent=is_saved)
        self.register_buffer("shift", torch.linspace(-0.1, 0.1, 8), persistent=False)

    def forward(self, hidden):
        return hidden * self.scale + self.shift


def with_buffers(is_saved):
    net = Net()
    net.body.append(Scaled(is_saved))
    return net


@pytest.mark.parametrize("is_saved", [True, False])
@pytest.mark.parametrize("guard", [{}, {"replay": "diagnose"}], ids=["skip", "replay"])
def test_a_skipped_first_step_keeps_the_cast_that_fsdp1_gave_the_buffers(guard, is_saved):
    def buffer_types(trainer):
        trainer.fit()
        return {buffer.dtype for buffer in trainer.state.model.buffers()}

    precision = {"mixed_precision": {"param_dtype": "bf16", "reduce_dtype": "fp32", "buffer_dtype": "bf16"}}
    run_variant = partial(
        train, 3, model=partial(with_buffers, is_saved), layout="fsdp1", fsdp=precision, drive=buffer_types
    )
    for guarded, oracle in on_ranks(
        2, lambda: (run_variant(guard=guard, faults=[fault("nan_loss", 0)]), run_variant(without=[0]))
    ):
        assert guarded.extra == oracle.extra == {torch.bfloat16}
        assert_same(guarded, oracle)


def test_hybrid_sharding_rolls_back_from_an_object_store(store):  # noqa: F811
    def work():
        # Composer fixes the first when it is imported, which is before the fork, and takes CUDA for the second.
        composer.utils.checkpoint._TORCH_DISTRIBUTED_CHECKPOINTS_FILENAME = f"__{dist.get_global_rank()}_0.distcp"
        dist.get_device = lambda *_: DeviceCPU()
        run_variant = partial(train, layout="fsdp1_hybrid")
        return run_variant(guard=FROM_CHECKPOINTS, faults=[fault("nan_weight", 6)], **REMOTE), run_variant(
            without=[4, 5, 6]
        )

    for run, oracle in on_ranks(4, work):
        assert_same(run, oracle)
        assert len(run.incidents_with(action="rollback")) == 1


def state_around_a_failed_rollback(spoil, **options):
    """Return the state before and after a rollback to the only checkpoint, which `spoil` has made fail."""
    before = {}

    def damage(state):
        barrier()
        spoil(state)
        barrier()
        state.model.get_parameter(next(name for name, _ in state.model.named_parameters())).data.mul_(torch.nan)
        before.update(fingerprint(state))

    saving = {"save_folder": "saved", "save_interval": "4ba"}
    run = train(guard=FROM_CHECKPOINTS, callbacks=[At("batch_start", damage, [6])], **saving, **options)
    assert isinstance(run.error, TrainingHalted)
    return before, run.state


@pytest.mark.parametrize("spoil", [lambda bias: torch.zeros(3), lambda bias: bias / 0], ids=["misshapen", "not finite"])
def test_a_load_that_fails_after_the_weights_leaves_everything_as_it_was(spoil):
    def spoil_the_last_weight(state):
        path = Path("saved/ep0-ba4-rank0.pt")
        stored = torch.load(path, weights_only=False)
        weights = stored["state"]["model"]
        weights["head.bias"] = spoil(weights["head.bias"])
        torch.save(stored, path)

    model = partial(Net, batch_norm=True)
    before, after = state_around_a_failed_rollback(spoil_the_last_weight, model=model, algorithms=[EMA("2ba")])
    assert after == before


@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2"])
def test_a_shard_that_is_cut_short_leaves_every_rank_as_it_was(layout):
    def cut_short(state):
        if dist.get_global_rank() == 1:
            (path,) = Path("saved").glob("*ba4/__1_0.distcp")
            path.write_bytes(path.read_bytes()[:3000])

    for before, after in on_ranks(2, partial(state_around_a_failed_rollback, cut_short, layout=layout)):
        assert after == before


class TestPinning:
    """The driver is a stand-in. The tests for a GPU use the real one."""

    @pytest.fixture
    def driver(self, monkeypatch):
        driver = SimpleNamespace(answer=0, calls=[], blocks=[])
        allocate = host_memory._allocate

        def allocate_and_follow(size):
            block = allocate(size)
            driver.blocks.append(weakref.ref(block))
            return block

        def unregister(address):
            driver.calls.append("unregister" if driver.blocks[0]() is not None else "unregister what is unmapped")

        def launch_kernel(*_, **__):
            driver.calls.append("launch")
            raise RuntimeError("CUDA error: invalid argument")

        driver.cudaHostRegister = lambda address, size, flags: driver.answer
        driver.cudaHostUnregister = unregister
        monkeypatch.setattr(host_memory, "_allocate", allocate_and_follow)
        monkeypatch.setattr(torch.cuda, "cudart", lambda: driver)
        monkeypatch.setattr(torch.accelerator, "synchronize", lambda *_: driver.calls.append("sync"))
        monkeypatch.setattr(torch, "ones", launch_kernel)
        return driver

    def copy_and_free(self):
        values = torch.arange(5.0)
        assert HostStorage(torch.device("cuda"), 1024).store([values])[0].equal(values)
        gc.collect()

    def test_a_block_is_unregistered_while_it_is_still_mapped(self, driver):
        self.copy_and_free()
        assert driver.calls == ["sync", "sync", "unregister"]
        assert driver.blocks[0]() is None

    def test_a_refusal_leaves_pageable_memory_and_no_pending_error(self, driver):
        driver.answer = 1
        self.copy_and_free()
        assert driver.calls == ["launch", "sync"]
