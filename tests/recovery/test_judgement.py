"""Runs that a rise in the loss could be mistaken for, and the limits of a rollback."""

from functools import partial
from statistics import fmean, median

import pytest
import torch
from composer.algorithms import MixUp
from composer.models import ComposerClassifier
from torch.nn.utils import prune

from composer_lossguard.step.setup import run_length
from tests.recovery.test_divergence import PRESET, comparison_of, corrupt, restored, rolling, run, text_run
from tests.support.models import Net, edit_batches, llama, regression_batch, token_batch
from tests.support.training import At, assert_same, fault, stopping_at, train


class Scheduled(Net):
    """Its loss is `change(loss, step)`, where a callback sets the step."""

    def __init__(self, change):
        super().__init__()
        self.change, self.step = change, 0

    def loss(self, outputs, batch):
        return self.change(super().loss(outputs, batch), self.step)


def tell_step(state):
    state.model.step = int(state.timestamp.batch)


@pytest.mark.parametrize(
    "change",
    [
        lambda loss, step: loss * (1 + 3 * (step >= 60)),
        lambda loss, step: loss * (1 + max(0, step - 40) / 10),
        lambda loss, step: loss - loss.detach() + step / 100,
    ],
    ids=["a weight that jumps", "a weight that is annealed", "a loss that rises from 0"],
)
def test_a_changing_objective_is_not_rolled_back(change):
    run_variant = partial(run, model=partial(Scheduled, change), callbacks=[At("batch_start", tell_step)])
    assert_same(run_variant(guard={**PRESET, "spikes": "warn"}), run_variant())


def test_pruning_is_not_rolled_back():
    def prune_most(state):
        for module in state.model.modules():
            if isinstance(module, torch.nn.Linear):
                prune.l1_unstructured(module, "weight", 0.8)

    guarded = text_run(90, 0.01, guard=PRESET, callbacks=[At("batch_start", prune_most, [60])])
    assert guarded.losses[60] > 1.3 * guarded.losses[59] and not restored(guarded)


@pytest.mark.parametrize("batches", [[4], [52, 55, 58, 61]], ids=["in the warm-up", "in a burst"])
def test_nan_weights_do_not_lower_the_learning_rate(batches):
    guarded = text_run(70, 0.01, guard=PRESET, faults=[fault("nan_weight", batch) for batch in batches])
    assert len(restored(guarded)) == len(batches) and set(guarded.metrics["lossguard/lr_scale"]) == {1}


def test_a_nan_at_the_last_step_goes_back_to_the_newest_checkpoint_and_not_to_the_start():
    saving = {"save_folder": "saved", "save_interval": "10ba", "save_num_checkpoints_to_keep": 1}
    guarded = train(24, guard=PRESET, faults=[fault("nan_weight", 23)], **saving)
    assert restored(guarded) == [20]
    assert_same(guarded, train(20))


def test_no_rollback_undoes_more_than_its_limit():
    guard = {"rollback": {"max_rollbacks": 1, "interval": 50, "max_steps_undone": 8}}
    (batch,) = restored(train(45, guard=guard, faults=[fault("nan_weight", 41)]))
    assert 41 - 8 <= batch <= 41


def test_the_restored_point_stays_within_the_limit_until_the_next_snapshot():
    guarded = run(guard=rolling(max_steps_undone=20), callbacks=corrupt(59, 65))
    assert restored(guarded) == [50, 50]
    assert_same(guarded, run(without=range(50, 71)))


def test_a_rollback_works_after_a_layer_was_frozen_and_a_group_added():
    def change(state):
        state.model.head.requires_grad_(False)
        state.optimizers[0].add_param_group({"params": [torch.nn.Parameter(torch.ones(2))]})

    run_variant = partial(run, callbacks=[At("batch_start", change, [42])])
    guarded = run_variant(guard=rolling(), faults=[fault("nan_weight", 53)])
    assert restored(guarded) == [50]
    assert_same(guarded, run_variant(without=range(50, 54)))


def test_the_user_is_told_when_a_checkpoint_no_longer_fits_the_optimizer():
    def without_head(parameters):
        return torch.optim.AdamW(list(parameters)[:-2], lr=0.01)

    def add_head(state):
        state.optimizers[0].add_param_group({"params": list(state.model.head.parameters())})

    options = {"optimizer": without_head, "save_folder": "saved", "save_interval": "40ba"}
    faults = [fault("nan_weight", 45)]
    guarded = train(
        50, guard=rolling(snapshots=0), faults=faults, callbacks=[At("batch_start", add_head, [42])], **options
    )
    assert restored(guarded) == [40]
    assert any("the optimizer starts afresh" in line for line in guarded.console)


@pytest.mark.parametrize(("empty", "halts"), [(range(5, 25), False), (range(60), True)], ids=["a stretch", "all"])
def test_batches_with_no_labels(empty, halts):
    data = edit_batches(token_batch, empty, lambda batch: batch["labels"].fill_(-100))
    guarded = train(60, guard=PRESET, model=llama, data=data)
    assert (guarded.error is not None) == halts and not restored(guarded)


@pytest.mark.parametrize(
    ("guard", "loading", "keeps_cut"),
    [({}, {}, True), ({"keep_cut": False}, {}, False), ({}, {"load_ignore_keys": ["state/timestamp"]}, False)],
    ids=["a resume", "keep_cut false", "a new run"],
)
def test_who_inherits_a_cut(guard, loading, keeps_cut):
    first = text_run(400, 1.0, guard=PRESET, save_folder="saved", save_interval="60ba", drive=stopping_at(61))
    assert first.metrics["lossguard/lr_scale"][-1] < 1
    stop = stopping_at(2 if loading else 62)
    second = text_run(
        400, 1.0, guard={**PRESET, "rollback": guard}, load_path="saved/ep0-ba60-rank0.pt", drive=stop, **loading
    )
    assert (second.metrics["lossguard/lr_scale"][0] < 1) == keeps_cut


def test_a_rise_by_less_than_the_divergence_ratio_is_left_alone():
    def shrink(state):
        for weight in state.model.parameters():
            weight.data.mul_(0.8)

    run_variant = partial(text_run, 100, 0.01, callbacks=[At("batch_start", shrink, [70])])
    guarded = run_variant(guard={**PRESET, "spikes": "warn"})
    assert 1.1 * fmean(guarded.losses[60:70]) < max(guarded.losses[70:75])
    assert_same(guarded, run_variant())


def test_mixup_is_left_alone():
    def classes(index):
        x = regression_batch(index, rows=32)["x"]
        return [x, x.argmax(1)]

    def classifier():
        return ComposerClassifier(torch.nn.Linear(4, 4), num_classes=4)

    def run_variant(**options):
        adam = partial(torch.optim.Adam, lr=0.1)
        settings = {"data": classes, "optimizer": adam, "device_train_microbatch_size": 32}
        return train(200, model=classifier, algorithms=[MixUp()], **settings, **options)

    guarded = run_variant(guard=PRESET)
    assert max(guarded.losses[100:]) > 1.5 * median(guarded.losses[100:])
    assert not restored(guarded)


def test_a_kernel_that_writes_nan_gradients_is_not_the_learning_rate():
    def break_kernel(state):
        state.model.head.weight.register_hook(lambda gradient: gradient * torch.nan)

    guarded = run(
        guard=PRESET, data=partial(regression_batch, rows=4), callbacks=[At("batch_start", break_kernel, [1])]
    )
    assert guarded.error.cause == "nonfinite_grad"
    assert set(guarded.metrics["lossguard/lr_scale"]) == {1}
    assert "learning rate was" not in str(guarded.error)


def test_steps_that_fail_only_with_the_trained_weights_lower_the_rate_though_rows_are_searched():
    def nan_once_grown(mse, model, batch):
        return mse * torch.nan if model.head.weight.abs().max() > 1 else mse

    adam = partial(torch.optim.Adam, lr=1.0)
    guarded = train(60, guard=PRESET, model=partial(Net, nan_once_grown), optimizer=adam)
    first, second = guarded.incidents_with(action="rollback")[:2]
    assert comparison_of(first)["blame"] == "weights"
    assert "learning rate was lowered" in second["message"]


def test_a_restart_under_suspicion_still_rolls_back():
    run_variant = partial(run, guard=rolling(), save_folder="saved", save_interval="5ba", autoresume=True)
    run_variant(callbacks=corrupt(52), drive=stopping_at(56))
    assert restored(run_variant(keep_log=True)) == [50]


def test_the_length_of_a_run_in_epochs_is_right_after_a_resume_with_another_batch_size():
    lengths = []
    watch = At("batch_start", lambda state: lengths.append(run_length(state)))
    train(16, guard={}, max_duration="2ep", save_folder="saved", save_interval="1ep")
    resumed = train(4, guard={}, max_duration="4ep", load_path="saved/ep2-ba32-rank0.pt", callbacks=[watch])
    assert set(lengths) == {resumed.batches} == {40}
