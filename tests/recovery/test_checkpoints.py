"""Promise 6, and the guard's own state in checkpoints."""

import json
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch
from composer.algorithms import EMA
from composer.utils import dist
from llmfoundry.callbacks import HuggingFaceCheckpointer, MonolithicCheckpointSaver
from safetensors.torch import load_file

from composer_lossguard import SetupError, TrainingHalted
from tests.support.models import Net, mpt, token_batch
from tests.support.ranks import on_ranks
from tests.support.training import FOLDER, At, assert_same, barrier, build, fault, train

SAVING = {"save_folder": "checkpoints", "save_interval": "2ba", "save_filename": "ba{batch}-rank{rank}.pt"}


def saved():
    return sorted(path.name for path in Path("checkpoints").glob("ba*"))


def is_finite(path):
    return all(weight.isfinite().all() for weight in torch.load(path, weights_only=False)["state"]["model"].values())


def ruin_weight(state):
    list(state.model.parameters())[-1].data.fill_(torch.nan)


def ruin_moment(state):
    next(iter(state.optimizers[0].state.values()))["exp_avg_sq"].fill_(torch.inf)


def ruin_average(state):
    next(iter(state.algorithms[0].ema_model.named_parameters_dict.values())).fill_(torch.nan)


def guard_state(trainer):
    return next(x for x in trainer.state.algorithms if type(x).__name__ == "LossGuardAlgorithm").state_dict()


@pytest.mark.parametrize("ruin", [ruin_weight, ruin_moment, ruin_average])
def test_the_last_good_checkpoint_survives_rotation(ruin):
    def run():
        plant = At("batch_end", ruin, [6], rank=1)
        return train(guard={}, algorithms=[EMA()], callbacks=[plant], save_num_checkpoints_to_keep=1, **SAVING)

    first, second = on_ranks(2, run)
    assert saved() == ["ba4-rank0.pt"] and is_finite("checkpoints/ba4-rank0.pt")
    assert first.story == [(5, "nonfinite_state", "halt")] and first.incidents[0]["ranks"] == [1]
    assert str(first.error) == str(second.error)
    assert "Last good checkpoint: checkpoints/ba4-rank0.pt" in str(first.error)


def test_without_the_guard_it_is_rotated_out():
    train(callbacks=[At("batch_end", ruin_weight, [6])], save_num_checkpoints_to_keep=1, **SAVING)
    assert saved() == ["ba8-rank0.pt"] and not is_finite("checkpoints/ba8-rank0.pt")


def test_a_dry_run_goes_on_but_saves_nothing_bad():
    run = train(guard={"action": "warn"}, faults=[fault("nan_loss", 4)], save_num_checkpoints_to_keep=1, **SAVING)
    assert (run.error, run.batches, saved()) == (None, 8, ["ba4-rank0.pt"])


def test_a_ruined_weight_halts_at_once_instead_of_spending_the_budget():
    for run in on_ranks(2, lambda: train(guard={}, faults=[fault("nan_weight", 3, 1)])):
        assert run.story == [(3, "nonfinite_state", "halt")]
        assert "the weight 'body.0.weight' is nan on rank 1" in str(run.error)


def test_a_run_that_ends_with_ruined_weights_does_not_succeed():
    assert train(guard={}, callbacks=[At("batch_end", ruin_weight, [8])]).error.cause == "nonfinite_state"


class Gauged(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
        self.register_buffer("latest", torch.zeros(()))
        self.register_buffer("running", torch.zeros(()))

    def forward(self, batch):
        self.latest.copy_(batch["x"].max())
        return super().forward(batch)


def test_a_buffer_gets_one_step_to_heal():
    def run(name):
        shutil.rmtree("checkpoints", ignore_errors=True)
        plant = At("batch_end", lambda state: getattr(state.model, name).fill_(torch.inf), [4])
        return train(guard={}, model=Gauged, callbacks=[plant], **SAVING)

    assert run("latest").error is None
    assert saved() == ["ba2-rank0.pt", "ba6-rank0.pt", "ba8-rank0.pt"]
    assert run("running").story == [(4, "nonfinite_state", "halt")]
    assert saved() == ["ba2-rank0.pt"]


def test_hf_checkpointer():
    def run(guard, folder):
        saver = HuggingFaceCheckpointer(save_folder=folder, save_interval="2ba", precision="float32")
        callbacks = [At("batch_end", ruin_weight, [4]), saver]
        result = train(4, guard=guard, model=mpt, data=token_batch, callbacks=callbacks)
        files = sorted(Path(folder).glob("huggingface/*/model.safetensors"))
        return result, [all(x.isfinite().all() for x in load_file(file).values()) for file in files]

    guarded, finite = run({}, "guarded")
    assert finite == [True]
    assert "HuggingFaceCheckpointer saved at batch 2" in str(guarded.error)
    assert run(None, "stock")[1] == [True, False]


def test_mono_checkpoint_saver():
    def run(guard, folder):
        # It needs FSDP1, whose full state dict works on a CPU only when nothing is sharded.
        unsharded = {"layout": "fsdp1", "fsdp": {"sharding_strategy": "NO_SHARD"}}
        callbacks = [At("batch_end", ruin_weight, [4]), MonolithicCheckpointSaver(folder, 2)]
        on_ranks(2, lambda: train(4, guard=guard, callbacks=callbacks, **unsharded))
        return [is_finite(path) for path in sorted(Path(folder).glob("*.pt"))]

    assert run({}, "guarded") == [True]
    assert run(None, "stock") == [True, False]


def test_state_is_checked_after_a_load():
    train(4, faults=[fault("nan_loss", 1)], **SAVING)
    run = train(guard={}, load_path="checkpoints/ba4-rank0.pt")
    assert isinstance(run.error, TrainingHalted) and run.batches == 4
    assert "in the checkpoint checkpoints/ba4-rank0.pt" in str(run.error)


@pytest.mark.parametrize("layout", ["ddp", "fsdp1"])
def test_no_save_before_the_first_real_step(layout):
    def runs():
        run = partial(train, 4, layout=layout)
        guarded = run(guard={}, faults=[fault("nan_loss", 0, 1)], **{**SAVING, "save_interval": "1ba"})
        return guarded, run(without=[0])

    for guarded, oracle in on_ranks(2, runs):
        assert_same(guarded, oracle)
    assert len(list(Path("checkpoints").glob("*ba[0-9]*"))) == 3


def stopping_at(batch):
    def drive(trainer):
        class Preempted(Exception):
            pass

        def stop(state):
            raise Preempted

        trainer.state.callbacks.append(At("batch_start", stop, [batch]))
        with suppress(Preempted):
            trainer.fit()
        return guard_state(trainer) if any("Guard" in type(x).__name__ for x in trainer.state.algorithms) else None

    return drive


RESUMING = {"save_folder": "checkpoints", "save_interval": "4ba", "autoresume": True, "keep_log": True}


@pytest.mark.parametrize("layout", ["ddp", "fsdp1"])
@pytest.mark.parametrize("stops", [(4, 8, 12), (6, 11, 12)], ids=["at checkpoints", "past checkpoints"])
def test_twelve_steps_equal_three_times_four(layout, stops):
    faults = [fault("nan_loss", 3, 1, repeat=3), fault("nan_grad", 8, 0), fault("spike", 11, 0)]
    run = partial(train, 12, guard={"spikes": {"window": "8ba"}}, faults=faults, layout=layout)

    def runs():
        straight = run(drive=stopping_at(12))
        barrier()
        if dist.get_global_rank() == 0:
            shutil.rmtree(FOLDER)
        return straight, [run(drive=stopping_at(stop), **RESUMING) for stop in stops][-1]

    for straight, resumed in on_ranks(2, runs):
        assert_same(resumed, straight)
        assert resumed.extra == straight.extra and straight.extra["version"] == 1
        assert resumed.incidents == straight.incidents and len(straight.incidents) >= 4


def test_a_streak_of_skips_carries_over_a_resume():
    run = partial(train, 12, guard={"max_consecutive_skips": 3}, faults=[fault("nan_loss", 2, repeat=9)], **RESUMING)
    run(drive=stopping_at(4))
    assert run().story[-1] == (5, "nonfinite_loss", "halt")


@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp2"])
def test_the_guard_can_be_added_and_removed(layout):
    def runs():
        run = partial(train, 12, layout=layout)
        stages = zip((None, {}, None), (4, 8, 12), strict=True)
        return [run(guard=guard, drive=stopping_at(stop), **RESUMING) for guard, stop in stages], run()

    for stages, straight in on_ranks(2, runs):
        assert [len(stage.losses) for stage in stages] == [4, 4, 4]
        assert_same(stages[-1], straight)


def test_state_of_a_later_version_is_refused():
    train(2, guard={}, **SAVING)
    checkpoint = torch.load("checkpoints/ba2-rank0.pt", weights_only=False)
    dict(checkpoint["state"]["algorithms"])["LossGuardAlgorithm"]["version"] = 2
    torch.save(checkpoint, "later.pt")
    with pytest.raises(SetupError, match="version 2"):
        build(guard={}, load_path="later.pt")


def test_state_of_version_1_loads_whole():
    stored = json.loads((Path(__file__).parents[1] / "formats" / "state_v1.json").read_text())
    trainer = build(guard={})
    trainer.state.algorithms[-1].load_state_dict(stored)
    assert guard_state(trainer) == stored
    trainer.close()


class TestTheLog:
    def test_it_is_uploaded(self):
        run = train(guard={}, faults=[fault("nan_loss", 1), fault("nan_loss", 5)])
        assert run.uploads == {"run/lossguard/incidents.jsonl": (FOLDER / "incidents.jsonl").read_text()}

    def test_a_resume_on_a_new_node_does_not_overwrite_the_upload(self):
        run = partial(train, guard={}, faults=[fault("nan_loss", 1), fault("nan_loss", 5)], **RESUMING)
        run(drive=stopping_at(4))
        shutil.rmtree(FOLDER)
        assert list(run().uploads) == ["run/lossguard/incidents.from-ba5.jsonl"]

    def test_a_failed_write_only_warns(self):
        Path("taken").write_text("a file where the folder should be")
        run = train(guard={"folder": "taken/lossguard"}, faults=[fault("nan_loss", 1), fault("nan_loss", 5)])
        assert_same(run, train(without=[1, 5]))
        assert sum("could not write" in line and "incidents.jsonl" in line for line in run.console) == 1

    def test_a_torn_last_line_does_not_swallow_the_next_record(self):
        FOLDER.mkdir(parents=True)
        (FOLDER / "incidents.jsonl").write_text('{"schema": 1, "bat')
        trainer = build(guard={}, faults=[fault("nan_loss", 1)])
        trainer.fit()
        trainer.close()
        torn, record = (FOLDER / "incidents.jsonl").read_text().splitlines()
        assert (torn, json.loads(record)["batch"]) == ('{"schema": 1, "bat', 1)
