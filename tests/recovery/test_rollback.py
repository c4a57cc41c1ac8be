import gc
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from composer.algorithms import EMA
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch_optimizer import Lookahead

from composer_lossguard import SetupError, TrainingHalted
from composer_lossguard.recovery import host_memory
from tests.support.models import Net, NetWithMetrics, regression_batch
from tests.support.ranks import on_ranks
from tests.support.training import At, assert_same, evaluator, fault, train


def rolling(max_rollbacks=2, interval=4, **more):
    return {"rollback": {"max_rollbacks": max_rollbacks, "interval": interval}, "max_consecutive_skips": 1, **more}


def actions(run):
    return [(batch, action) for batch, _, action in run.timeline]


@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp1_flat", "fsdp2"])
@pytest.mark.parametrize("fp16_scale", [None, 64.0])
def test_it_is_exact_also_when_one_snapshot_is_restored_twice(layout, fp16_scale):
    faults = [fault("nan_loss", 7, 1, repeat=2), fault("nan_weight", 10, 0)]
    run = partial(train, 12, layout=layout, fp16_scale=fp16_scale, model=partial(Net, batch_norm=True))
    for guarded, oracle in on_ranks(
        2, lambda: (run(guard=rolling(interval=6), faults=faults), run(without=range(6, 11)))
    ):
        assert_same(guarded, oracle)
        assert actions(guarded) == [(7, "skip"), (8, "rollback"), (10, "rollback")]
        assert (guarded.batches, guarded.metrics["lossguard/rollbacks"]) == (12, [0] * 8 + [1, 1, 2, 2])


@pytest.mark.parametrize("batch", [2, 6], ids=["to the start", "to a later snapshot"])
def test_ema_goes_back_too(batch):
    def run(**options):
        return train(algorithms=[EMA(half_life="3ba")], **options)

    guarded = run(guard=rolling(), faults=[fault("nan_weight", batch)])
    assert_same(guarded, run(without=range(batch - 2, batch + 1)))


def test_the_learning_rate_does_not_rewind():
    def rates(**options):
        seen = []
        watch = At("before_train_batch", lambda state: seen.append(state.optimizers[0].param_groups[0]["lr"]))
        train(schedulers=lambda state, ssr=1.0: 1 / (1 + int(state.timestamp.batch)), callbacks=[watch], **options)
        return seen

    assert rates(guard=rolling(), faults=[fault("nan_weight", 6)]) == rates()


def test_a_snapshot_that_holds_the_failing_weights_is_passed_over():
    """Finite weights can overflow the forward pass. Those of batch 4 do, and are snapshotted before that shows."""
    blow_up = At("batch_end", lambda state: state.model.head.weight.data.fill_(1e30), [4])
    guarded = train(guard=rolling(interval=2), callbacks=[blow_up])
    assert_same(guarded, train(without=range(2, 6)))
    assert "from before batch 2" in guarded.incidents[-1]["message"]


@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp2"])
def test_damage_found_at_a_checkpoint_after_an_evaluation(layout):
    def ruin(state):
        next(x["exp_avg"] for x in state.optimizers[0].state.values()).fill_(torch.nan)

    def run(**options):
        held_out = evaluator([regression_batch(30)], "1ba")
        averaging = [EMA(half_life="3ba")] if layout == "ddp" else []
        return train(model=NetWithMetrics, layout=layout, eval_dataloader=held_out, algorithms=averaging, **options)

    saving = {"save_folder": "checkpoints", "save_interval": "6ba", "callbacks": [At("batch_end", ruin, [6], rank=1)]}
    for guarded, oracle in on_ranks(
        2, lambda: (run(guard=rolling(), **saving), run(without=[4, 5], save_folder="other", save_interval="6ba"))
    ):
        assert_same(guarded, oracle)
        assert guarded.timeline == [(5, "nonfinite_state", "rollback")]


def test_when_the_rollbacks_run_out_every_rank_halts_with_the_checkpoint_intact():
    saving = {"save_folder": "checkpoints", "save_interval": "2ba", "save_num_checkpoints_to_keep": 1}
    runs = on_ranks(2, lambda: train(12, guard=rolling(1), faults=[fault("nan_weight", 6, 1, repeat=9)], **saving))
    (message,) = {str(run.error) for run in runs}
    assert actions(runs[0]) == [(6, "rollback"), (7, "halt")] and "no rollback" in message
    kept = Path("checkpoints/ep0-ba4-rank0.pt")
    assert f"Last good checkpoint: {kept}" in message
    assert all(x.isfinite().all() for x in torch.load(kept, weights_only=False)["state"]["model"].values())


class Adapted(Net):
    def __init__(self):
        super().__init__()
        self.body.requires_grad_(False)


@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp2"])
def test_frozen_weights_are_not_copied(layout):
    def fit_and_reshard(trainer):  # FSDP2 leaves frozen weights gathered after a step, and a probe does not
        trainer.fit()
        for module in trainer.state.model.modules():
            getattr(module, "reshard", lambda: None)()

    run_variant = partial(train, model=Adapted, layout=layout, drive=fit_and_reshard)
    faults = [fault("nan_weight", 6, "all", module="head")]
    results = on_ranks(2, lambda: (run_variant(guard=rolling(), faults=faults), run_variant(without=[4, 5, 6])))
    for guarded, oracle in results:
        assert_same(guarded, oracle)
    assert "2 snapshots of about 0.1 kB" in results[0][0].startup_lines[0]


def test_a_weight_that_is_unfrozen_after_a_snapshot_goes_back_too():
    def unfreeze(batch):
        return [At("batch_start", lambda state: state.model.requires_grad_(True), [batch])]

    ruin = At("batch_end", lambda state: state.model.head.weight.data.fill_(torch.nan), [6])
    guarded = train(model=Adapted, guard=rolling(), callbacks=[*unfreeze(5), ruin])
    assert_same(guarded, train(model=Adapted, callbacks=unfreeze(4), without=[4, 5, 6]))


def test_a_ruined_frozen_weight_is_restored_from_a_checkpoint():
    saving = {"save_folder": "checkpoints", "save_interval": "4ba"}
    guarded = train(model=Adapted, guard=rolling(), faults=[fault("nan_weight", 6, module="body.0")], **saving)
    assert_same(guarded, train(model=Adapted, without=[4, 5, 6]))


def test_ema_goes_back_to_a_checkpoint_too():
    guard, saving = (
        {"rollback": {"max_rollbacks": 1, "snapshots": 0}},
        {"save_folder": "checkpoints", "save_interval": "4ba"},
    )
    guarded = train(10, guard=guard, faults=[fault("nan_weight", 6)], algorithms=[EMA("3ba")], **saving)
    assert_same(guarded, train(10, without=[4, 5, 6], algorithms=[EMA("3ba")], **{**saving, "save_folder": "other"}))


def test_no_snapshot_is_taken_during_a_spike_in_the_gradient_norm():
    def steep(mse, model, batch):
        return mse + 1000 * (mse - mse.detach()) if int(batch["index"][0]) == 39 else mse

    guarded = train(44, model=partial(Net, steep), guard=rolling(interval=10), faults=[fault("nan_weight", 42)])
    assert "from before batch 30" in guarded.incidents_with(action="rollback")[0]["message"]


def test_the_size_of_the_snapshots_is_stated():
    (line,) = train(guard=rolling()).startup_lines
    assert f"2 snapshots of about {3 * 4 * sum(p.numel() for p in Net().parameters()) / 1000:.1f} kB" in line


def test_snapshots_that_cannot_fit_are_refused_on_every_rank():
    def run():
        # One rank's snapshots would fit in this. Both ranks share the host.
        host_memory.available_bytes = lambda: 5000 if torch.distributed.get_rank() else 10**12
        return train(guard=rolling())

    runs = on_ranks(2, run)
    assert all(isinstance(run.error, SetupError) and run.batches == 0 for run in runs)
    (message,) = {str(run.error) for run in runs}
    assert "4.0 kB is free" in message


def test_a_containers_memory_limit_counts(tmp_path):
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 7000\n")
    (tmp_path / "memory.max").write_text("5000\n")
    assert host_memory.available_bytes(tmp_path) == 4000
    (tmp_path / "memory.max").write_text("max\n")
    assert host_memory.available_bytes(tmp_path) > 5000


@pytest.mark.parametrize(
    ("line", "job", "limit", "in_use"),
    [
        ("0::", "slurm/job_7", "memory.max", "anon"),
        ("5:memory:", "memory/slurm/job_7", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_limit_on_a_cgroup_above_the_process_counts(tmp_path, line, job, limit, in_use):
    (tmp_path / job / "step_0").mkdir(parents=True)
    (tmp_path / job / "memory.stat").write_text(f"{in_use} 1000\n")
    (tmp_path / job / limit).write_text("5000\n")
    (tmp_path / "membership").write_text(f"{line}/slurm/job_7/step_0\n")
    assert host_memory.available_bytes(tmp_path, tmp_path / "membership") == 4000


def test_a_run_can_be_trained_on_after_its_halt():
    def drive(trainer):
        with pytest.raises(TrainingHalted):
            trainer.fit()
        trainer.state.model.load_state_dict(Net().state_dict())
        trainer.state.callbacks.append(At("batch_end", lambda state: state.model.head.bias.data.fill_(torch.nan), [6]))
        with pytest.raises(TrainingHalted):
            trainer.fit()

    damage = At("batch_end", lambda state: state.model.head.bias.data.fill_(torch.nan), [3])
    assert actions(train(guard={}, callbacks=[damage], drive=drive)) == [(3, "halt"), (6, "halt")]


def test_the_snapshots_are_freed_when_the_fit_ends(monkeypatch):
    blocks, allocate = weakref.WeakSet(), host_memory._allocate
    monkeypatch.setattr(host_memory, "_allocate", lambda *args: (blocks.add(block := allocate(*args)), block)[1])
    during = []

    def drive(trainer):
        trainer.fit()
        return len(blocks)

    gc.disable()  # a second fit must not have to wait for the collector to get its memory
    try:
        run = train(guard=rolling(), callbacks=[At("batch_end", lambda _: during.append(len(blocks)))], drive=drive)
    finally:
        gc.enable()
    assert during[-1] >= 2 and run.extra == 0


WRAPPERS = {
    "zero": lambda parameters: ZeroRedundancyOptimizer([*parameters], torch.optim.AdamW, lr=0.01),
    "lookahead": lambda parameters: Lookahead(torch.optim.AdamW(parameters, lr=0.01), k=3),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_the_moments_of_a_wrapped_optimizer_go_back_too(name):
    run = partial(train, 10, optimizer=WRAPPERS[name])
    for guarded, oracle in on_ranks(
        2, lambda: (run(guard=rolling(), faults=[fault("nan_weight", 6)]), run(without=range(4, 7)))
    ):
        assert_same(guarded, oracle)
