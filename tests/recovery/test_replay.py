from functools import partial

import pytest
import torch
from composer.metrics import LanguageCrossEntropy
from composer.utils import dist
from safetensors.torch import load_file
from torch.distributed.nn.functional import all_gather

from tests.support.models import (
    CheckpointedNet,
    Net,
    edit_batches,
    is_at,
    llama,
    nan_in_row,
    regression_batch,
    token_batch,
)
from tests.support.ranks import on_ranks
from tests.support.training import FOLDER, At, assert_same, fault, train

DIAGNOSE, RETRY = {"replay": "diagnose"}, {"replay": "retry"}
LAYOUTS = ["ddp", "fsdp1", "fsdp1_flat", "fsdp2"]


def place(incident, *keys):
    return [incident["details"][0].get(key) for key in keys]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("kind", "direction"), [("nan_loss", "forward"), ("nan_grad", "backward")])
def test_diagnose_names_the_module_the_row_and_the_rank(layout, kind, direction):
    faults = [fault(kind, 2, 1, module="body.4", microbatch=1)]
    run = partial(train, 4, layout=layout, model=partial(Net, batch_norm=True))
    for oracle, guarded in on_ranks(2, lambda: (run(without=[2]), run(guard=DIAGNOSE, faults=faults))):
        assert_same(guarded, oracle)
        (incident,) = guarded.incidents
        assert incident["ranks"] == [1]
        assert place(incident, "module", "pass", "microbatch", "rows") == ["body.4", direction, 1, [0]]
        saved = load_file(FOLDER / incident["details"][0]["file"])
        assert torch.equal(saved["x"], regression_batch(2, rank=1)["x"][4:])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("fp16_scale", [None, 64.0])
def test_retry_equals_a_run_that_never_had_the_glitch(layout, fp16_scale):
    kinds = ("nan_loss", "nan_grad" if fp16_scale is None else "inf_loss")
    faults = [fault(kinds[0], 0, 1, transient=True), fault(kinds[1], 2, 1, transient=True)]
    run = partial(train, 4, layout=layout, fp16_scale=fp16_scale, model=partial(Net, batch_norm=True, dropout=0.3))
    for guarded, healthy in on_ranks(2, lambda: (run(guard=RETRY, faults=faults), run())):
        assert_same(guarded, healthy)
        assert (guarded.rng, guarded.losses, guarded.skipped) == (healthy.rng, healthy.losses, [])
        assert guarded.timeline == [(0, "transient", "retry"), (2, "transient", "retry")]


@pytest.mark.parametrize("batch", [0, 1])
def test_retry_around_the_step_where_ddp_regroups_its_buckets(batch):
    glitch = [fault("nan_loss", batch, 1, transient=True)]
    for guarded, stock in on_ranks(3, lambda: (train(4, guard={"replay": "retry"}, faults=glitch), train(4))):
        assert_same(guarded, stock)
        assert guarded.timeline == [(batch, "transient", "retry")]


def test_retry_counts_train_metrics_once():
    def run(**options):
        model = partial(llama, metrics=[LanguageCrossEntropy()], use_logits=True)
        return train(3, model=model, data=token_batch, **options).metrics["metrics/train/LanguageCrossEntropy"]

    assert run(guard=RETRY, faults=[fault("nan_loss", 1, transient=True)]) == run()


def test_retry_after_spared_backward_passes():
    glitch = [fault("nan_loss", 2, 1, transient=True, microbatch=1)]
    guard = {**RETRY, "skip_backward": True}
    for guarded, healthy in on_ranks(2, lambda: (train(guard=guard, faults=glitch), train())):
        assert_same(guarded, healthy)


def test_diagnose_only_reports_a_glitch_and_calls_out_a_repeating_host():
    faults = [fault("nan_loss", batch, transient=True) for batch in (1, 4)]
    run = train(guard=DIAGNOSE, faults=faults)
    assert_same(run, train(without=[1, 4]))
    assert run.timeline == [(1, "transient", "skip"), (4, "transient", "skip")]
    assert ["number 2" in x["message"] for x in run.incidents] == [False, True]


def test_diagnose_under_fp16():
    run = partial(train, fp16_scale=64.0)
    guarded = run(guard=DIAGNOSE, faults=[fault("nan_loss", 2, module="head")])
    assert_same(guarded, run(without=[2]))
    assert place(guarded.incidents[0], "module") == ["head"]


def test_only_the_first_step_of_a_streak_is_replayed_and_its_hooks_go_away():
    def drive(trainer):
        trainer.fit()
        return [len(x._forward_hooks) + len(x._forward_pre_hooks) for x in trainer.state.model.modules()]

    run = train(guard=DIAGNOSE, faults=[fault("nan_loss", 1, repeat=2), fault("nan_loss", 5)], drive=drive)
    assert ["module" in incident["details"][0] for incident in run.incidents] == [True, False, True]
    assert set(run.extra) == {0}


def test_the_random_state_ends_as_without_a_replay():
    run = partial(train, model=partial(Net, dropout=0.5), faults=[fault("nan_loss", 2)])
    replayed, skipped = run(guard=DIAGNOSE), run(guard={})
    assert_same(replayed, skipped)
    assert replayed.rng == skipped.rng


def test_bad_data_is_told_from_a_bad_module():
    run = train(guard=DIAGNOSE, data=edit_batches(regression_batch, [2], nan_in_row(6)))
    assert place(run.incidents[0], "module", "microbatch", "rows", "nonfinite_input") == ["body.0", 1, [2], True]


def test_a_fault_in_the_loss_function_is_named_so():
    def root_of_zero(mse, model, batch):
        return mse + (mse * 0).sqrt() if is_at(batch, 2, rank=1) else mse

    run, _ = on_ranks(2, lambda: train(guard=DIAGNOSE, model=partial(Net, root_of_zero)))
    assert place(run.incidents[0], "rank", "module", "operation") == [1, "loss", "SqrtBackward0"]


def test_attention_masks_are_not_mistaken_for_the_fault():
    module = "model.model.layers.1.mlp"
    run = train(2, guard=DIAGNOSE, model=llama, data=token_batch, faults=[fault("nan_loss", 1, module=module)])
    assert place(run.incidents[0], "module", "rows") == [module, [0]]


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_activation_checkpointing(reentrant):
    run = train(
        guard=DIAGNOSE, model=partial(CheckpointedNet, reentrant), faults=[fault("nan_grad", 2, module="body.4")]
    )
    assert place(run.incidents[0], "module", "pass") == ["body.4", "backward"]


def test_a_compiled_model():
    run = partial(train, 4, compile_config={"backend": "aot_eager"})
    for guard in (DIAGNOSE, RETRY):
        diagnosed = run(guard=guard, data=edit_batches(regression_batch, [2], nan_in_row(1)))
        assert_same(diagnosed, run(without=[2]))
        assert place(diagnosed.incidents[0], "module", "rows") == ["body.0", [1]]
    assert_same(run(guard=RETRY, faults=[fault("nan_loss", 2, transient=True)]), run())


class TestSavedBatches:
    @staticmethod
    def saved(**limits):
        faults = [fault("nan_loss", batch) for batch in (1, 3, 5)]
        run = train(guard={**DIAGNOSE, "saved_batches": limits}, faults=faults)
        return run, [load_file(path) for path in sorted(FOLDER.glob("*.safetensors"))]

    def test_their_count_is_capped(self):
        assert len(self.saved(max_count=2)[1]) == 2

    def test_a_large_one_is_cut_to_its_bad_rows(self):
        assert [len(batch["x"]) for batch in self.saved(max_megabytes=50e-6)[1]] == [1, 1, 1]

    def test_one_that_is_still_too_large_is_left_out_and_said_to_be(self):
        run, files = self.saved(max_megabytes=1e-6)
        assert files == [] and "max_megabytes" in run.incidents[0]["details"][0]["not_saved"]


class Gathering(Net):
    """Its loss depends on every rank's rows, as a contrastive one does."""

    def forward(self, batch):
        hidden = self.body(batch["x"])
        return self.head(hidden + torch.cat(all_gather(hidden)).mean(0))


def test_a_nan_that_the_models_own_collective_spreads_is_put_where_it_began():
    faults = [fault("nan_loss", 1, rank=1, module="body.0")]
    run = on_ranks(2, lambda: train(3, guard={"replay": "diagnose"}, model=Gathering, faults=faults))[0]
    (incident,) = run.incidents
    assert (incident["ranks"], incident["details"][0]["module"]) == ([1], "body.0")
    assert "on every rank" in incident["message"]


def test_a_halt_for_unequal_terms_names_the_nan_of_the_same_step():
    def without_a_bad_term(loss, *_):
        return {"total": loss, "extra": loss.detach()} if loss.isfinite() else {"total": loss}

    model = partial(Net, shape_loss=without_a_bad_term)
    faults = [fault("nan_loss", 1, rank=1, module="body.0")]
    run = on_ranks(2, lambda: train(3, guard={}, model=model, faults=faults, device_train_microbatch_size=8))[0]
    assert run.error.cause == "invalid_loss" and "is nan on rank 1" in str(run.error).splitlines()[0]


def test_nans_in_different_microbatches_are_not_taken_for_one_that_spread():
    def data(index):
        batch = regression_batch(index)
        if index == 1:
            batch["x"][4 * dist.get_global_rank()] = torch.nan
        return batch

    (incident,) = on_ranks(2, lambda: train(3, guard={"replay": "diagnose"}, data=data))[0].incidents
    assert incident["ranks"] == [0, 1]


def test_a_nan_from_a_hook_that_a_callback_adds_is_put_in_the_hooked_module():
    handles = []

    def add_hook(state):
        handles.append(state.model.body[0].register_forward_hook(lambda module, inputs, output: output * torch.nan))

    hooking = [At("before_forward", add_hook, [1]), At("after_forward", lambda _: handles.pop().remove(), [1])]
    (incident,) = train(3, guard={"replay": "diagnose"}, callbacks=hooking).incidents
    assert {detail["module"] for detail in incident["details"] if "module" in detail} == {"body.0"}
