"""Real fp16 and bf16, NCCL, and real host syncs. Run with: scripts/test.sh -m gpu"""

import warnings
from functools import partial

import pytest
import torch
from composer.algorithms import GradientClipping

from tests.support.models import edited, llama, token_batch
from tests.support.ranks import on_ranks
from tests.support.training import At, assert_same, fault, train

GPUS = torch.cuda.device_count()  # this does not initialise CUDA, so ranks can still be forked
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a GPU and -m gpu")]


def on_gpus(ranks, work):
    if ranks > GPUS:
        pytest.skip(f"needs {ranks} GPUs")
    return on_ranks(ranks, work, timeout=200, backend="nccl")


def run(**options):
    defaults = {"model": llama, "data": token_batch, "device_train_microbatch_size": 2}
    clipping = [GradientClipping("norm", 0.5)]
    return train(6, device="gpu", deterministic_mode=True, algorithms=clipping, **{**defaults, **options})


@pytest.mark.parametrize("precision", ["fp32", "amp_fp16", "amp_bf16"])
@pytest.mark.parametrize(("layout", "ranks"), [("ddp", 1), ("ddp", 2), ("fsdp1", 2), ("fsdp2", 2)])
def test_healthy_runs_skips_retries_and_rollbacks(precision, layout, ranks):
    same = partial(run, precision=precision, layout=layout)
    rolling = {"rollback": {"max_rollbacks": 1, "interval": 2}}

    def pairs():
        stock = same()
        return [
            (same(guard={}), stock),
            (same(guard={}, faults=[fault("nan_loss", 2, ranks - 1)]), same(without=[2])),
            (same(guard={"replay": "retry"}, faults=[fault("nan_loss", 2, transient=True)]), stock),
            (same(guard=rolling, faults=[fault("nan_weight", 3)]), same(without=[2, 3])),
        ]

    for results in on_gpus(ranks, pairs):
        for guarded, oracle in results:
            assert_same(guarded, oracle)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_bad_token_never_reaches_a_kernel(device):
    bad = edited(token_batch, [2], lambda batch: batch["input_ids"][1, 1].fill_(999))

    def data(index):
        return {key: value.to(device) for key, value in bad(index).items()}

    ((guarded, oracle),) = on_gpus(1, lambda: (run(guard={}, data=data), run(without=[2])))
    assert_same(guarded, oracle)
    assert guarded.incidents[0]["details"][0]["id"] == 999


@pytest.mark.parametrize("microbatch_size", [4, 1])
def test_a_healthy_step_adds_one_host_sync(microbatch_size):
    def syncs_in_batch_4(guard):
        start = At("after_dataloader", lambda state: torch.cuda.set_sync_debug_mode("warn"), [4])
        stop = At("batch_checkpoint", lambda state: torch.cuda.set_sync_debug_mode("default"), [5])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run(
                guard=guard, precision="amp_bf16", callbacks=[start, stop], device_train_microbatch_size=microbatch_size
            )
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    assert on_gpus(1, lambda: syncs_in_batch_4({}) - syncs_in_batch_4(None)) == [1]
