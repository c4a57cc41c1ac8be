"""The report gives the batches and shards of noise, and quarantines only samples with evidence of their own."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from streaming import MDSWriter

from tests.cli.test_report import folder, record, report, summary
from tests.recovery.test_divergence import PRESET, corrupt, text_run
from tests.support.datasets import build_loader, text_loader
from tests.support.models import edit_batches
from tests.support.ranks import on_ranks
from tests.support.training import At, assert_same
from tests.support.zoo import text_batch

ROWS = 16


def write_data(batches, noise=()):
    """Write text with noise in some samples, and return the shard of each sample."""
    with MDSWriter(out="data", columns={"tokens": "ndarray:int32"}, size_limit=20_000) as writer:
        for batch in range(batches):
            for row, tokens in enumerate(text_batch(batch, rows=ROWS, length=16)["input_ids"].numpy()):
                sample = batch * ROWS + row
                if sample in noise:
                    tokens = np.random.default_rng(sample).integers(2, 64, 16)
                writer.write({"tokens": tokens.astype(np.int32)})
    shards = json.loads(Path("data/index.json").read_text())["shards"]
    return [shard["raw_data"]["basename"] for shard in shards for _ in range(shard["samples"])]


def run_on_shards(steps, **options):
    def work():
        loader = build_loader(text_loader(local="data", shuffle=False, num_canonical_nodes=1), ROWS)
        return text_run(steps, 0.01, schedulers=None, train_dataloader=loader, **options)

    return on_ranks(1, work)[0]


def quarantined(path="run"):
    report(path, "--quarantine", "bad.txt")
    lines = Path("bad.txt").read_text().splitlines()
    return [line.split()[0] for line in lines if not line.startswith(("#", "dataset"))]


@pytest.mark.parametrize("guard", [PRESET, {}], ids=["preset", "defaults"])
def test_noise_that_runs_from_one_shard_into_the_next(guard):
    noise = range(70 * ROWS + 5, 92 * ROWS + 9)
    shard_of = write_data(105, noise)
    run = run_on_shards(105, guard=guard)
    advice = " ".join(summary("run")["advice"])
    touched = {shard_of[sample] for sample in noise}
    assert len(touched) > 1 and {shard for shard in shard_of if shard in advice} == touched
    assert "batches 70 to 9" in advice
    listed = set(map(int, quarantined()))
    assert len(listed) > 100 and listed <= set(noise)
    assert not [line for line in run.console if "rolled back" in line and "no action" in line]
    assert "no action" not in advice


def for_one_step(batch):
    def scale(factor, state):
        for weight in state.model.parameters():
            weight.data.mul_(factor)

    return [At("batch_start", partial(scale, -4), [batch]), At("batch_start", partial(scale, -0.25), [batch + 1])]


@pytest.mark.parametrize("damage", [corrupt, for_one_step])
def test_damaged_weights_condemn_no_sample(damage):
    write_data(75)
    run = run_on_shards(75, guard={"divergence": "ignore"}, callbacks=damage(70))
    rows = [detail for detail in run.incidents_with(batch=70, cause="spike")[0]["details"] if "sample" in detail]
    assert rows and all(row["loss"] > np.log(64) for row in rows)
    assert quarantined() == []


def test_ranks_trace_noise_together_and_training_is_unchanged():
    def spoil(batch):
        ids = torch.randint(64, (ROWS, 16), generator=torch.Generator().manual_seed(int(batch["input_ids"].sum())))
        batch.update(input_ids=ids, labels=ids.clone())

    data = edit_batches(partial(text_batch, rows=ROWS, length=16), range(60, 66), spoil, rank=1)
    run_variant = partial(text_run, 72, 0.01, data=data, schedulers=None, device_train_microbatch_size=8)
    (stock, guarded), _ = on_ranks(2, lambda: (run_variant(), run_variant(guard={})))
    assert_same(guarded, stock)
    (summed_up,) = [x["details"][0] for x in guarded.incidents if "rows_at_chance" in x["details"][0]]
    assert (summed_up["first_batch"], summed_up["last_batch"]) == (60, 65)
    assert len(quarantined()) == len(summed_up["rows_at_chance"]) > 20


def spike(batch, sample, **more):
    place = {"shard_file": "shard.00000.mds", "sample_in_shard": sample, "shard_samples": 10}
    return record(batch, "spike", action="warn", sample=sample, **place, **more)


def test_a_few_rows_condemn_neither_their_shard_nor_their_neighbours():
    rows = [spike(20, 1, is_at_chance=True), spike(21, 2, is_at_chance=True), spike(22, 3), spike(23, 4, stream=1)]
    path = folder([*rows, record(31, "spike", action="rollback", first_batch=20, last_batch=30)])
    assert quarantined(path) == ["1", "2"]
    (advice,) = summary(path)["advice"]
    assert "batches 20 to 30" in advice and "shard.00000.mds, shard.00000.mds of stream 1" in advice


def test_an_earlier_releases_rows_under_damaged_weights_are_not_quarantined():
    assert quarantined(folder([spike(20, 1, is_at_chance=True), record(27, "divergence", blame="weights")])) == []


def test_a_nan_is_evidence_only_against_a_row_that_fails_alone():
    alone = record(5, sample=7, rows=[2])
    with_the_others = record(20, sample=8, rows=[0, 1, 2, 3])
    with_the_next_step = [record(40, sample=9, rows=[0]), record(41)]
    assert quarantined(folder([alone, with_the_others, *with_the_next_step])) == ["7"]
