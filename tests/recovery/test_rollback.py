from functools import partial
from pathlib import Path

import pytest
import torch
from composer.algorithms import EMA
from composer.callbacks import CheckpointSaver

from composer_lossguard import SetupError
from composer_lossguard.recovery import memory
from tests.support.models import Measured, Net, edited, regression_batch
from tests.support.ranks import on_ranks
from tests.support.training import At, assert_same, evaluator, fault, train


def rolling(max_rollbacks=2, interval=4, **more):
    return {"rollback": {"max_rollbacks": max_rollbacks, "interval": interval}, "max_consecutive_skips": 1, **more}


def actions(run):
    return [(batch, action) for batch, _, action in run.story]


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
        return train(model=Measured, layout=layout, eval_dataloader=held_out, algorithms=averaging, **options)

    saving = {"save_folder": "checkpoints", "save_interval": "6ba", "callbacks": [At("batch_end", ruin, [6], rank=1)]}
    for guarded, oracle in on_ranks(
        2, lambda: (run(guard=rolling(), **saving), run(without=[4, 5], save_folder="other", save_interval="6ba"))
    ):
        assert_same(guarded, oracle)
        assert guarded.story == [(5, "nonfinite_state", "rollback")]


def test_when_the_rollbacks_run_out_every_rank_halts_with_the_checkpoint_intact():
    saving = {"save_folder": "checkpoints", "save_interval": "2ba", "save_num_checkpoints_to_keep": 1}
    runs = on_ranks(2, lambda: train(12, guard=rolling(1), faults=[fault("nan_weight", 6, 1, repeat=9)], **saving))
    (message,) = {str(run.error) for run in runs}
    assert actions(runs[0]) == [(6, "rollback"), (7, "halt")] and "no rollback is left" in message
    (kept,) = Path("checkpoints").glob("ep*")
    assert str(kept) in message
    assert all(x.isfinite().all() for x in torch.load(kept, weights_only=False)["state"]["model"].values())


class TestDivergence:
    run = staticmethod(
        partial(
            train,
            100,
            data=partial(regression_batch, rows=64),
            device_train_microbatch_size=64,
            optimizer=partial(torch.optim.SGD, lr=0.0002, momentum=0.5),
        )
    )

    @staticmethod
    def corrupt(*batches):
        return [At("batch_end", lambda state: state.model.head.bias.data.add_(30), batches)]

    @pytest.mark.parametrize("spikes", ["warn", "skip", "ignore"])
    def test_a_loss_that_jumps_and_stays_is_rolled_back_to_before_the_jump(self, spikes):
        guarded = self.run(guard=rolling(interval=10, spikes=spikes), callbacks=self.corrupt(50))
        assert_same(guarded, self.run(without=range(40, 74)))
        assert guarded.story[-1] == (73, "spike", "rollback") and "diverged" in guarded.incidents[-1]["message"]

    def test_the_next_one_halts_when_no_rollback_is_left(self):
        guarded = self.run(guard=rolling(1, interval=10), callbacks=self.corrupt(41, 70))
        assert [entry for entry in actions(guarded) if entry[1] != "warn"] == [(64, "rollback"), (93, "halt")]

    def test_diverged_weights_do_not_rotate_the_good_checkpoint_out(self):
        saving = {"save_folder": "checkpoints", "save_interval": "10ba", "save_num_checkpoints_to_keep": 1}
        guarded = self.run(guard=rolling(1, interval=10), callbacks=self.corrupt(41, 72), **saving)
        assert guarded.story[-1] == (95, "spike", "halt")
        assert [path.name for path in Path("checkpoints").glob("ep*")] == ["ep0-ba70-rank0.pt"]
        assert "ep0-ba70-rank0.pt" in str(guarded.error)

    def test_a_checkpoint_that_meets_a_passing_spike_is_saved_a_little_later(self):
        saving = {"save_folder": "checkpoints", "save_interval": "50ba", "save_filename": "ba{batch}.pt"}
        self.run(guard=rolling(spikes="skip"), faults=[fault("spike", 49), fault("spike", 99)], **saving)
        assert sorted(path.name for path in Path("checkpoints").glob("ba*")) == ["ba100.pt", "ba54.pt"]

    def test_a_postponed_checkpoint_does_not_take_the_place_of_the_last_one(self):
        """`hf_checkpointer` registers the model only in the save that it makes itself on the last batch."""
        saved_already = []

        class Saver(CheckpointSaver):
            def batch_checkpoint(self, state, logger):
                saved_already.extend(self.saved_checkpoints)
                super().batch_checkpoint(state, logger)

        saver = Saver("checkpoints", "ba{batch}.pt", save_interval="96ba")
        self.run(guard=rolling(spikes="skip"), faults=[fault("spike", 95)], callbacks=[saver])
        assert (saved_already, saver.saved_checkpoints) == ([], ["checkpoints/ba100.pt"])

    def test_a_jump_that_restored_weights_share_is_new_data_and_is_accepted(self):
        swapped = edited(partial(regression_batch, rows=64), range(45, 100), lambda batch: batch["y"].add_(30))
        guarded = self.run(guard=rolling(interval=10, spikes="skip"), data=swapped)
        assert guarded.error is None and guarded.metrics["lossguard/rollbacks"][-1] == 1
        assert guarded.skipped == list(range(45, 93))


def test_the_size_of_the_snapshots_is_stated():
    (line,) = train(guard=rolling()).console
    assert f"2 snapshots of about {3 * 4 * sum(p.numel() for p in Net().parameters()) / 1000:.1f} kB" in line


def test_snapshots_that_cannot_fit_are_refused_on_every_rank():
    def run():
        # One rank's snapshots would fit in this. Both ranks share the host.
        memory.available_bytes = lambda: 5000 if torch.distributed.get_rank() else 10**12
        return train(guard=rolling())

    runs = on_ranks(2, run)
    assert all(isinstance(run.error, SetupError) and run.batches == 0 for run in runs)
    (message,) = {str(run.error) for run in runs}
    assert "4.0 kB is free" in message


def test_a_containers_memory_limit_counts(tmp_path):
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 7000\n")
    (tmp_path / "memory.max").write_text("5000\n")
    assert memory.available_bytes(tmp_path) == 4000
    (tmp_path / "memory.max").write_text("max\n")
    assert memory.available_bytes(tmp_path) > 5000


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
    assert memory.available_bytes(tmp_path, tmp_path / "membership") == 4000
