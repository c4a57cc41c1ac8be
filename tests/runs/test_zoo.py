"""Promises 1 and 7: healthy runs of every kind keep their bits, and draw no incident."""

import math

import pytest
import torch
from composer import DataSpec
from composer.algorithms import GradientClipping

from tests.support.models import edit_batches, llama, regression_batch
from tests.support.ranks import on_ranks
from tests.support.training import At, evaluator, train
from tests.support.zoo import ZOO, text_batch

# Every health check is due by then, at this interval.
STEPS, HEALTH = 52, {"interval": 25}


def assert_untouched(guarded, stock):
    assert guarded.error is None and guarded.state == stock.state and math.isfinite(stock.losses[-2])
    assert guarded.rng == stock.rng and guarded.incidents == []
    for name, values in stock.metrics.items():
        # A mean over no labels is logged as NaN unguarded, and as 0 with the guard.
        assert all(a == b or math.isnan(b) for a, b in zip(guarded.metrics[name], values, strict=True)), name


@pytest.mark.parametrize("name", ZOO)
def test_it_is_left_alone(name):
    stock = train(STEPS, **ZOO[name]())
    # A batch with no labels has a lower loss, which makes the others look like spikes.
    spikes = {"spikes": "ignore"} if "unlabelled" in name else {}
    for preset in ("default", "unattended"):
        assert_untouched(train(STEPS, guard={"preset": preset, "health": HEALTH, **spikes}, **ZOO[name]()), stock)


@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp1_flat", "fsdp2"])
def test_experiments_and_looks_leave_no_trace_on_two_ranks(layout):
    def run(**options):
        return train(STEPS, layout=layout, **ZOO["gpt2 with dropout"](), **options)

    for guarded, stock in on_ranks(2, lambda: (run(guard={"preset": "unattended", "health": HEALTH}), run())):
        assert_untouched(guarded, stock)


def test_alibi_evaluates_past_the_position_table():
    def run(**options):
        longer = evaluator([text_batch(90, length=12)], "2ba")
        settings = {**ZOO["alibi past the position table"](), "data": text_batch}
        return train(2, eval_dataloader=longer, **settings, **options)

    assert_untouched(run(guard={}), run())


def test_ids_that_a_microbatch_transform_maps():
    def run(**options):
        stored = [{**text_batch(index), "input_ids": text_batch(index)["input_ids"] + 1000} for index in range(3)]
        loader = DataSpec(stored, microbatch_transforms=lambda x: {**x, "input_ids": x["input_ids"] - 1000})
        return train(3, train_dataloader=loader, **ZOO["llama"](), **options)

    assert_untouched(run(guard={}), run())


def test_a_batch_with_a_sparse_tensor():
    def run(**options):
        graphs = [{**regression_batch(index), "edges": torch.eye(8).to_sparse()} for index in range(3)]
        loader = DataSpec(graphs, split_batch=lambda batch, size: [batch], get_num_samples_in_batch=lambda batch: 8)
        return train(3, train_dataloader=loader, **options)

    assert_untouched(run(guard={"preset": "unattended"}), run())


def test_a_parameter_that_the_optimizer_gains_later_is_not_clipped_with_the_model():
    def run(**options):
        weight = torch.nn.Parameter(torch.ones(()))
        callbacks = [
            At("batch_start", lambda state: state.optimizers[0].add_param_group({"params": [weight]}), [2]),
            At("after_loss", lambda state: setattr(state, "loss", state.loss * weight), range(2, 5)),
        ]
        return train(5, algorithms=[GradientClipping("norm", 0.01)], callbacks=callbacks, **options)

    assert_untouched(run(guard={}), run())


@pytest.mark.parametrize("size", [20, 80])
def test_an_embedding_that_is_resized_in_mid_run(size):
    def resize(state):
        state.loss = state.outputs = None  # their graph knows the old shapes
        state.model.model.resize_token_embeddings(size, mean_resizing=False)
        state.optimizers[0].param_groups[0]["params"] = [*state.model.parameters()]
        state.optimizers[0].state.clear()

    def run(**options):
        data = edit_batches(text_batch, range(4, 8), lambda batch: batch["input_ids"][0, 1].fill_(size - 1))
        return train(8, model=llama, data=data, callbacks=[At("batch_start", resize, [3])], **options)

    assert_untouched(run(guard={"preset": "unattended"}), run())


@pytest.mark.parametrize("preset", ["default", "unattended"])
def test_a_module_that_a_callback_adds_on_one_rank(preset):
    def run(**options):
        adding = At("batch_end", lambda state: state.model.module.add_module("probe", torch.nn.Linear(3, 3)), [3], 0)
        return train(12, callbacks=[adding], **options)

    for guarded, stock in on_ranks(2, lambda: (run(guard={"preset": preset}), run())):
        assert_untouched(guarded, stock)


@pytest.mark.parametrize("preset", ["default", "unattended"])
def test_ranks_whose_learning_rates_differ(preset):
    """As they do under a schedule by the wall clock, or by each rank's own loss."""

    def climb(state):
        state.optimizers[0].param_groups[0]["lr"] += 1e-6

    def run(**options):
        return train(62, callbacks=[At("batch_end", climb, range(55), rank=1)], layout="fsdp2", **options)

    guard = {"preset": preset, "health": {"interval": 10}}
    for guarded, stock in on_ranks(2, lambda: (run(guard=guard), run())):
        assert_untouched(guarded, stock)
