"""Real fp16 and bf16, NCCL, and real host syncs. Run with: scripts/test.sh -m gpu"""

import warnings
from functools import partial

import pytest
import torch
from composer.algorithms import GradientClipping

from tests.runs.test_memory import STEPS
from tests.support.models import as_composer_model, edit_batches, llama, token_batch
from tests.support.ranks import on_ranks
from tests.support.training import At, assert_same, fault, train
from tests.support.zoo import hf_llama, own_ignore_index, text_batch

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
    run_variant = partial(run, precision=precision, layout=layout)
    rolling = {"rollback": {"max_rollbacks": 1, "interval": 2}}

    def pairs():
        stock = run_variant()
        return [
            (run_variant(guard={}), stock),
            (run_variant(guard={}, faults=[fault("nan_loss", 2, ranks - 1)]), run_variant(without=[2])),
            (run_variant(guard={"replay": "retry"}, faults=[fault("nan_loss", 2, transient=True)]), stock),
            (run_variant(guard=rolling, faults=[fault("nan_weight", 3)]), run_variant(without=[2, 3])),
        ]

    for results in on_gpus(ranks, pairs):
        for guarded, oracle in results:
            assert_same(guarded, oracle)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_bad_token_never_reaches_a_kernel(device):
    bad = edit_batches(token_batch, [2], lambda batch: batch["input_ids"][1, 1].fill_(999))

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


def text_run(steps, **options):
    return train(
        steps,
        device="gpu",
        model=lambda: as_composer_model(hf_llama(hidden_size=32)),
        data=partial(text_batch, rows=16, length=16),
        **options,
    )


@pytest.mark.parametrize("precision", ["fp32", "amp_fp16", "amp_bf16"])
def test_the_preset_leaves_a_healthy_run_alone_and_rolls_damage_back(precision):
    guard = {"preset": "unattended", "health": {"interval": 25}}
    run_variant = partial(text_run, 60, precision=precision, deterministic_mode=True)
    damage = [fault("divergence", 53, module="model.lm_head", magnitude=2)]
    ((healthy, stock, damaged, oracle),) = on_gpus(
        1,
        lambda: (
            run_variant(guard=guard),
            run_variant(),
            run_variant(guard=guard, faults=damage),
            run_variant(without=range(50, 54)),
        ),
    )
    assert_same(healthy, stock)
    assert healthy.incidents == [] and healthy.metrics["lossguard/stability/attention_logit"][-1] > 0
    assert_same(damaged, oracle)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("model", [llama, own_ignore_index])
def test_a_row_with_a_bad_id_is_dropped(device, model):
    bad = edit_batches(text_batch, [2], lambda batch: batch["input_ids"][1, 1].fill_(999))
    good = edit_batches(text_batch, [2], lambda batch: batch.update({key: x[[0, 2, 3]] for key, x in batch.items()}))
    guard = {"rows": "drop"}
    ((guarded, oracle),) = on_gpus(
        1,
        lambda: (
            run(guard=guard, model=model, data=lambda at: {key: x.to(device) for key, x in bad(at).items()}),
            run(model=model, data=good),
        ),
    )
    assert guarded.timeline == [(2, "bad_token", "drop")] and guarded.losses == pytest.approx(oracle.losses, rel=1e-5)


class Loader(list):
    batch_size = 32


def heavy(recomputes=False, size=8, **options):
    """The allocator's peak, and the microbatch size at the end."""

    def model():
        made = hf_llama(
            vocab_size=8192, hidden_size=512, intermediate_size=2048, num_hidden_layers=8, num_attention_heads=8
        )
        if recomputes:
            made.gradient_checkpointing_enable({"use_reentrant": False})
        return as_composer_model(made)

    def drive(trainer):
        torch.cuda.reset_peak_memory_stats()
        trainer.fit()
        return torch.cuda.max_memory_allocated(), trainer.state.device_train_microbatch_size

    loader = Loader(text_batch(at, rows=32, length=512) for at in range(4))
    return train(
        4,
        device="gpu",
        precision="amp_bf16",
        model=model,
        train_dataloader=loader,
        device_train_microbatch_size=size,
        drive=drive,
        **options,
    ).extra


@pytest.mark.parametrize("recomputes", [False, True])
def test_the_peak_of_memory_on_each_kind_of_step(recomputes):
    kinds = [{"guard": guard, "faults": faults} for guard, faults in STEPS.values()]
    stock, *guarded = (on_gpus(1, partial(heavy, recomputes, **options))[0][0] for options in [{}, *kinds])
    print({name: round(peak / stock, 3) for name, peak in zip(STEPS, guarded, strict=True)})
    assert max(guarded) <= 1.1 * stock


def test_auto_microbatching_settles_alike_when_memory_really_runs_out():
    def size(limit, **options):
        torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties(0).total_memory)
        return heavy(size="auto", **options)[1]

    limit = 0.95 * on_gpus(1, partial(heavy, size=32))[0][0]
    stock, guarded = (
        on_gpus(1, partial(size, limit, **options))[0] for options in ({}, {"guard": {"preset": "unattended"}})
    )
    assert guarded == stock < 32
