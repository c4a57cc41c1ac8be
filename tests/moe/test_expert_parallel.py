"""MegaBlocks' own expert parallelism, on two gloo ranks under FSDP1."""

from functools import partial

import torch
from llmfoundry.models.mpt import modeling_mpt
from llmfoundry.models.utils.config_moe_args import config_megablocks_moe_args
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel

from composer_lossguard import MoEBalancer
from tests.support.models import token_batch
from tests.support.moe import gates, megablocks, with_skewed_routing
from tests.support.ranks import on_ranks
from tests.support.training import At, assert_same, fault, train


def expert_parallel_run(steps, make=lambda build: build, **options):
    """Only for a forked rank, because it replaces llm-foundry's mesh of GPUs for good."""
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("weight_parallel", "expert_parallel"))
    modeling_mpt.config_moe_args = partial(config_megablocks_moe_args, get_device_mesh=lambda **_: mesh)
    model = megablocks(0.01, kind="mb_moe", moe_capacity_factor=2, moe_world_size=2)
    data = partial(token_batch, rows=2, length=8)
    return train(steps, model=make(model), data=data, layout="fsdp1_flat", **options)


def test_tokens_with_nan_scores_go_to_all_experts_and_a_healthy_step_is_the_same():
    def work(guard):
        rows_received = []

        def count_rows(state):
            experts = state.model.model.transformer.blocks[0].ffn.experts.module
            compute = experts.permute_and_compute
            experts.permute_and_compute = lambda x, *args, **more: (
                rows_received.append(len(x)) or compute(x, *args, **more)
            )

        def poison(state):
            state.model.model.transformer.wte.register_forward_hook(lambda module, args, output: output * torch.nan)

        callbacks = [At("batch_start", count_rows, [1]), At("batch_start", poison, [1])]
        expert_parallel_run(2, guard=guard, callbacks=callbacks)
        return rows_received[0], expert_parallel_run(1, guard=guard)

    guarded, unguarded = (on_ranks(2, partial(work, guard)) for guard in ({}, None))
    assert [rows for rows, _ in guarded] == [32, 32]
    assert sorted(rows for rows, _ in unguarded) == [0, 64]
    for (_, run), (_, oracle) in zip(guarded, unguarded, strict=True):
        assert_same(run, oracle)


def test_the_balancer():
    def fit_and_read_gates(trainer):
        trainer.fit()
        with FullyShardedDataParallel.summon_full_params(trainer.state.model):
            return torch.stack([gate.weight.detach() for gate in gates(trainer.state.model)])

    def work():
        options = {"guard": {}, "callbacks": [MoEBalancer()], "faults": [fault("nan_loss", 1, rank=1)]}
        return expert_parallel_run(5, with_skewed_routing, drive=fit_and_read_gates, **options)

    first, second = on_ranks(2, work)
    loads = first.metrics["lossguard/moe/max_load"]
    assert loads[0] == 2 and loads[-1] < 1.6 and torch.equal(first.extra, second.extra)
    assert first.timeline == [(1, "nonfinite_loss", "skip")]
