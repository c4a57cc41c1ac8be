"""The balancer evens the load, changes nothing but the choice, and keeps its bias through skips and restarts."""

import copy
from functools import partial

import pytest
import torch
from composer import Trainer

from composer_lossguard import MoEBalancer, MoEMonitor, OptionError, SetupError
from composer_lossguard.hosts.algorithms import expert_biases
from composer_lossguard.moe import quantiles
from composer_lossguard.moe.routers import find_routers
from tests.moe.test_moe import MODELS, torch_dmoe
from tests.support.costs import count_costs
from tests.support.models import edited, mixtral, qwen_moe, token_batch
from tests.support.ranks import on_ranks
from tests.support.training import At, assert_same, build, fault, stopping_at, train
from tests.support.zoo import selectively_checkpointed

DATA = partial(token_batch, rows=8, length=8)


def bias_of(state):
    return expert_biases(state)[0].values


def fit(trainer):
    trainer.fit()
    return bias_of(trainer.state).tolist()


def balanced(steps=6, *, options=None, callbacks=(), **more):
    callbacks = [MoEBalancer(**{"release": 0, **(options or {})}), *callbacks]
    return train(steps, **{"model": torch_dmoe(), "data": DATA, "drive": fit, **more}, callbacks=callbacks)


def skewed(make):
    """Every token prefers experts 0 and 1."""

    def build_model():
        model = make()
        for router in find_routers(model):
            router.gate.register_forward_hook(lambda _, inputs, logits: logits + torch.tensor([2.0, 2, 0, 0]))
        return model

    return build_model


@pytest.mark.parametrize("name", MODELS)
def test_starved_experts_get_their_share_within_a_few_steps(name):
    run = balanced(guard={}, callbacks=[MoEMonitor(interval=1)], model=skewed(MODELS[name]()), data=token_batch)
    # Both callbacks log it, and they agree, so the monitor counts the real choices.
    ours, monitors = (run.metrics["lossguard/moe/max_load"][first::2] for first in (0, 1))
    assert ours == pytest.approx(monitors) and ours[0] > 1.8 and min(ours) < 1.5
    assert run.metrics["lossguard/moe/dead_experts"][-1] == 0 and run.metrics["lossguard/moe/max_bias"][-1] > 0.5


@pytest.mark.parametrize("top_k", [1, 2])
def test_the_weights_of_the_chosen_experts_are_the_unbiased_scores(top_k):
    trainer = build(model=torch_dmoe(moe_top_k=top_k, moe_normalize_expert_weights=None), callbacks=[MoEBalancer()])
    router, tokens = find_routers(trainer.state.model)[0], torch.randn(5, 16)
    bias_of(trainer.state)[3] = 50
    scores, weights, chosen = router.owner.eval()(tokens)
    assert (chosen[:, 0] == 3).all() and torch.equal(weights, scores.gather(1, chosen)) and weights.requires_grad
    assert torch.equal(scores, (tokens @ router.gate.weight.T).softmax(-1))
    assert not (copy.deepcopy(router.owner)(tokens)[2][:, 0] == 3).all()


@pytest.mark.parametrize("model", [torch_dmoe(), mixtral, qwen_moe], ids=["torch_dmoe", "mixtral", "qwen2_moe"])
def test_while_the_bias_is_zero_the_step_is_the_stock_one(model):
    assert_same(balanced(1, model=model), train(1, model=model, data=DATA))


def test_the_bias_comes_from_the_global_batch_however_it_is_split():
    def whole(index):
        return {key: torch.cat([DATA(index, rank=r)[key] for r in (0, 1)]) for key in DATA(index, rank=0)}

    on_two = on_ranks(2, lambda: balanced(1, device_train_microbatch_size=2).extra)
    assert on_two[0] == on_two[1] == balanced(1, data=whole, device_train_microbatch_size=16).extra


def test_padding_is_not_counted():
    def pad(filler, batch):
        batch["input_ids"][:, 4:], batch["attention_mask"][:, 4:], batch["labels"][:, 4:] = filler, 0, -100

    first, second = (balanced(1, data=edited(DATA, [0], partial(pad, filler))).extra for filler in (3, 9))
    assert first == second and any(first)


def test_scores_that_are_not_finite_are_not_counted():
    histogram, logits = torch.zeros(4, quantiles.BINS, dtype=torch.int32), torch.randn(6, 4)
    logits[0], logits[1, 2] = torch.nan, torch.inf
    quantiles.count_margins(histogram, logits, logits.topk(3).indices, logits.isfinite().all(-1))
    assert quantiles.loads(histogram).sum() == 8 and quantiles.shift_to_balance(histogram).isfinite().all()
    assert not quantiles.shift_to_balance(torch.zeros_like(histogram)).any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(reentrant):
    def recomputing():
        model = mixtral()
        model.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    assert balanced(3, model=recomputing).extra == balanced(3, model=mixtral).extra


@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp2"])
def test_a_skip_leaves_the_bias_alone_and_a_resume_is_exact(layout):
    def work():
        same = partial(balanced, 5, layout=layout, guard={}, faults=[fault("nan_loss", 1, rank=1)], save_overwrite=True)
        whole, oracle = same(save_folder="saved", save_interval="3ba"), balanced(5, layout=layout, without=[1])
        resumed = same(load_path="saved/ep0-ba3-rank0.pt" if layout == "ddp" else "saved/ep0-ba3")
        assert whole.skipped == [1] and whole.extra == oracle.extra == resumed.extra
        assert_same(whole, oracle)
        assert_same(resumed, oracle)
        return whole.extra

    first, second = on_ranks(2, work)
    assert first == second and any(first)


@pytest.mark.parametrize("snapshots", [2, 0])
def test_a_rollback_restores_it(snapshots):
    guard = {"rollback": {"max_rollbacks": 1, "interval": 4, "snapshots": snapshots}}
    run = balanced(8, guard=guard, faults=[fault("nan_weight", 6)], save_folder="saved", save_interval="4ba")
    oracle = balanced(8, without=[4, 5, 6])
    assert run.having(action="rollback") and run.extra == oracle.extra
    assert_same(run, oracle)


def test_a_step_costs_one_all_reduce_and_no_sync():
    def work():
        return balanced(4, drive=count_costs).extra[-1], train(
            4, model=torch_dmoe(), data=DATA, drive=count_costs
        ).extra[-1]

    with_it, without = on_ranks(2, work)[0]
    # The test's logger reads the two metrics.
    assert (with_it["collectives"], with_it["syncs"]) == (without["collectives"] + 1, without["syncs"] + 2)


class TestShipping:
    @pytest.mark.parametrize("duration", ["10ba", "1ep", "640tok"])
    def test_the_final_weights_work_without_it_and_gain_no_key(self, duration):
        def drive(trainer):
            trainer.fit()
            stock, model = torch_dmoe()().eval(), trainer.state.model.eval()
            stock.load_state_dict(model.state_dict())
            return torch.equal(stock(DATA(0)).logits, model(DATA(0)).logits)

        run = balanced(10, options={"release": 0.45}, drive=drive, max_duration=duration)
        sizes = run.metrics["lossguard/moe/max_bias"]
        assert run.extra and not run.console and sizes[5] > sizes[6] > sizes[7] > sizes[8] == 0

    @pytest.mark.parametrize("release", [0, 0.3])
    def test_weights_that_leave_without_their_bias_are_called_out_once(self, release):
        saving = {"save_folder": "saved", "save_interval": "2ba", "save_weights_only": True} if release else {}
        (line,) = balanced(options={"release": release}, **saving).console
        assert f"batch {2 if release else 6}" in line and "release" in line

    def test_so_is_a_load_without_the_balancer_or_without_the_bias(self):
        balanced(4, guard={}, save_folder="saved", save_interval="2ba")
        path = "saved/ep0-ba2-rank0.pt"
        assert "moe_balancer" in train(4, model=torch_dmoe(), data=DATA, guard={}, load_path=path).console[0]
        assert "load_weights_only" in balanced(load_path=path, load_weights_only=True).console[0]


def test_it_can_join_a_run_that_already_has_checkpoints():
    same = {"model": skewed(torch_dmoe()), "data": DATA}
    train(10, **same, save_folder="saved", save_interval="2ba", drive=stopping_at(3))
    loads = balanced(10, **same, load_path="saved/ep0-ba2-rank0.pt").metrics["lossguard/moe/max_load"]
    assert loads[0] > 1.8 and min(loads[-3:]) < 1.5


def test_what_it_cannot_balance_is_refused():
    with pytest.raises(SetupError, match="no router"):
        build(callbacks=[MoEBalancer()])
    assert "torch.compile" in str(balanced(compile_config={"backend": "eager"}, drive=Trainer.fit).error)
    with pytest.raises(OptionError, match="release"):
        MoEBalancer(release=1)


def test_the_bias_is_applied_in_evaluation_and_does_not_move_there():
    def evaluate(state):
        before, model = bias_of(state).clone(), state.model.eval()
        assert not torch.equal(model(DATA(0)).logits, copy.deepcopy(model)(DATA(0)).logits)
        assert torch.equal(before, bias_of(state)) and model.train()

    assert balanced(callbacks=[At("batch_start", evaluate, [3])]).extra == balanced().extra


def test_selective_checkpointing_is_not_handed_what_was_only_counted():
    def checkpointed():
        model = qwen_moe(use_cache=False)
        return selectively_checkpointed(model, model.model.model.layers[0], [torch.ops.aten.gather.default])

    def run(model):
        return train(4, model=model, data=DATA, callbacks=[MoEBalancer(release=0), MoEMonitor(interval=1)])

    assert_same(run(checkpointed), run(qwen_moe))
