"""The guard follows a model that changes in mid-run, with no global hook."""

from functools import partial

import pytest
import torch
from composer.algorithms import GradientClipping
from torch import nn

from composer_lossguard.libraries import train_state
from tests.support.ranks import on_ranks
from tests.support.training import At, assert_same, train


def replace_a_module(state):
    state.model.head = nn.Linear(8, 1)


def replace_a_weight(state):
    state.model.head.weight = nn.Parameter(torch.ones(1, 8))


def give_a_leaf_its_first_child(state):
    state.model.head.inner = nn.Linear(8, 1)
    state.model.head.register_forward_hook(lambda head, args, output: output + head.inner(*args))


def newest_weight(model):
    return getattr(model.head, "inner", model.head).weight


@pytest.mark.parametrize("event", ["batch_start", "before_train_batch"])
@pytest.mark.parametrize("change", [replace_a_module, replace_a_weight, give_a_leaf_its_first_child])
def test_a_new_weight_is_judged_and_clipped_in_its_first_step(change, event):
    def run(*callbacks, guard):
        return train(
            4, guard=guard, callbacks=[At(event, change, [2]), *callbacks], algorithms=[GradientClipping("norm", 0.1)]
        )

    spoil = At("after_backward", lambda state: newest_weight(state.model).grad.fill_(torch.nan), [2])
    assert run(spoil, guard={}).skipped == [2]
    assert_same(run(guard={}), run(guard=None))


@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp1_flat", "fsdp2"])
def test_a_model_that_stays_the_same_is_not_walked_again(layout):
    def walks_after_the_first_step():
        walks = []
        index_class = train_state._ModelIndex
        train_state._ModelIndex = lambda *args: walks.append(None) or index_class(*args)  # only in this forked rank
        train(5, guard={}, layout=layout, callbacks=[At("batch_start", lambda state: walks.clear(), [1])])
        return len(walks)

    assert on_ranks(2, walks_after_the_first_step) == [0, 0]


def test_no_global_hook_is_registered():
    def count_hooks(counts, state):
        tables = [table for name, table in vars(nn.modules.module).items() if name.startswith("_global_") and table]
        counts.append(len(tables))

    counts = []
    train(1, guard={"preset": "unattended"}, callbacks=[At("before_forward", partial(count_hooks, counts))])
    assert counts == [0, 0]
