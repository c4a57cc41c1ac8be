"""One rank runs out of memory, and Composer tries the batch again with smaller microbatches."""

from functools import partial

import pytest
import torch
from composer.trainer import trainer as trainer_module
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor

from tests.support.models import Net, edit_batches, is_at, nan_in_row, regression_batch
from tests.support.ranks import on_ranks
from tests.support.training import At, assert_same, train


def out_of_memory_once(event, batch, rank):
    raised = []

    def fail(state):
        if not raised:
            raised.append(True)
            raise torch.OutOfMemoryError("CUDA out of memory")

    return At(event, fail, [batch], rank)


def auto_microbatching(trainer):
    trainer.state.auto_microbatching = True  # Composer refuses 'auto' on a CPU
    trainer.fit()
    return trainer.state.device_train_microbatch_size


def halving(size):
    return At("batch_start", lambda state: setattr(state, "device_train_microbatch_size", size // 2), [2])


def out_of_memory_and_oracle(event, guard, data, without):
    """The oracle never runs out of memory, and halves its microbatches at the same batch."""
    # Stock DDP cannot recover when a synchronised forward pass is cut short, so that one comes first of two.
    size = 4 if event == "before_forward" else 8
    run = partial(train, 5, drive=auto_microbatching, device_train_microbatch_size=size)
    failing = out_of_memory_once(event, 2, rank=1)
    return on_ranks(
        2, lambda: (run(guard=guard, data=data, callbacks=[failing]), run(without=without, callbacks=[halving(size)]))
    )


@pytest.mark.parametrize("event", ["before_forward", "after_backward", "after_train_batch"])
@pytest.mark.parametrize("guard", [{}, {"replay": "diagnose"}, {"skip_backward": True}], ids=str)
def test_one_rank_runs_out_of_memory_in_a_bad_step(event, guard):
    """`after_backward` is just before the verdict, and `after_train_batch` just after it."""
    data = edit_batches(regression_batch, [2], nan_in_row(0), rank=0)
    for guarded, oracle in out_of_memory_and_oracle(event, guard, data, without=[2]):
        assert_same(guarded, oracle)
        assert (guarded.extra, guarded.timeline) == (oracle.extra, [(2, "nonfinite_loss", "skip")])
        assert guarded.metrics["lossguard/skipped_total"] == [0, 0, 1, 1, 1]


@pytest.mark.parametrize("event", ["before_forward", "after_backward"])
def test_one_rank_runs_out_of_memory_in_a_healthy_step(event):
    for guarded, oracle in out_of_memory_and_oracle(event, {}, regression_batch, without=[]):
        assert_same(guarded, oracle)
        assert guarded.metrics["lossguard/skipped"] == [0] * 5


def test_one_rank_runs_out_of_memory_while_a_gradient_is_still_a_summand():
    """The other rank must not begin to all-reduce that gradient."""

    def run():
        mesh = init_device_mesh("cpu", (2,))
        weight = torch.nn.Parameter(distribute_tensor(torch.zeros(4), mesh, [Replicate()]))

        def add_gradient(state):
            state.model.module.register_parameter("extra", weight)
            weight.grad = DTensor.from_local(torch.ones(4), mesh, [Partial()])

        callbacks = [out_of_memory_once("after_backward", 2, rank=1), At("after_backward", add_gradient, [2])]
        options = {"drive": auto_microbatching, "device_train_microbatch_size": 8, "callbacks": callbacks}
        return train(3, guard={"preset": "minimal"}, **options)

    for guarded in on_ranks(2, run):
        assert (guarded.extra, guarded.timeline) == (4, [])


class Loader(list):
    batch_size = 8


class ShortOfMemory(Net):
    """Rank 1 runs out of memory once, between two FSDP units, in that pass over batch 2."""

    def __init__(self, direction):
        super().__init__()
        self.direction = direction

    def forward(self, batch):
        hidden = self.body(batch["x"])
        if is_at(batch, 2, rank=1):
            self.fail("forward")
            hidden.register_hook(lambda gradient: self.fail("backward"))
        return self.head(hidden)

    def fail(self, direction):
        if direction == self.direction:
            self.direction = None
            raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize("layout", ["fsdp1", "fsdp1_flat"])
class TestUnderFsdp1:
    """Composer adds a handshake around each FSDP unit, until three batches in a row have fitted."""

    @staticmethod
    def run(layout, data=regression_batch, without=(), **options):
        def drive(trainer):
            assert trainer.state.automicrobatch_fsdp_hook_handles
            return auto_microbatching(trainer)

        # Composer refuses 'auto' on a CPU. This is only ever done in a forked rank.
        trainer_module._is_auto_microbatching = lambda size, device: size == "auto"
        loader = Loader(data(index) for index in range(8) if index not in without)
        auto = {"train_dataloader": loader, "device_train_microbatch_size": "auto"}
        return train(len(loader), layout=layout, drive=drive, **auto, **options)

    @staticmethod
    def short_of_memory(where):
        if where in ("forward", "backward"):
            return {"model": partial(ShortOfMemory, where)}
        return {"callbacks": [out_of_memory_once(where, 2, rank=1)]}

    def oracle(self, layout, **options):
        return self.run(layout, callbacks=[halving(Loader.batch_size)], **options)

    @pytest.mark.parametrize("where", ["before_forward", "forward", "backward", "after_backward", "after_train_batch"])
    def test_a_bad_step(self, layout, where):
        """Batch 6 comes after Composer has taken its handshakes away."""
        data = edit_batches(regression_batch, [2, 6], nan_in_row(0), rank=0)
        guards = [{}, {"replay": "diagnose"}]
        if where != "backward":  # a pass that is spared cannot run out of memory
            guards.append({"skip_backward": True})

        def runs():
            guarded = [self.run(layout, guard=guard, data=data, **self.short_of_memory(where)) for guard in guards]
            return self.oracle(layout, without=[2, 6]), guarded

        for oracle, all_guarded in on_ranks(2, runs):
            for guarded in all_guarded:
                assert_same(guarded, oracle)
                assert (guarded.extra, guarded.skipped) == (4, [2, 6])

    @pytest.mark.parametrize("where", ["before_forward", "forward", "backward", "after_backward"])
    def test_a_healthy_step(self, layout, where):
        def runs():
            guards = [None, {}, {"skip_backward": True}]
            return self.oracle(layout), [self.run(layout, guard=x, **self.short_of_memory(where)) for x in guards]

        for rank, (oracle, (stock, *all_guarded)) in enumerate(on_ranks(2, runs)):
            for guarded in all_guarded:
                assert_same(guarded, oracle)
                assert (guarded.extra, guarded.incidents) == (4, [])
            if rank == 0:  # unguarded, it has stepped before it hears of the other rank, and then steps again
                assert (stock.state == oracle.state) == (where != "after_backward")
