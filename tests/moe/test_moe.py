"""Router health, the z-loss and the aux loss, on real MegaBlocks, llm-foundry and Hugging Face models."""

import math
from functools import partial

import pytest
import torch
from composer.callbacks import NaNMonitor
from llmfoundry.callbacks import KillLossSpike, MegaBlocksMoE_TokPerExpert
from torch.nn import functional

from composer_lossguard import LossSanitizer, MoEBalancer, MoEMonitor, SetupError
from composer_lossguard.cli.report.summary import read_run
from composer_lossguard.moe.monitor import Load
from tests.support.costs import count_costs
from tests.support.models import Net, edit_batches, mixtral, qwen_moe, token_batch
from tests.support.moe import gates, hf_moe, megablocks, torch_dmoe
from tests.support.ranks import on_ranks
from tests.support.training import FOLDER, At, assert_same, evaluator, fault, train

ZLOSS_KEY = "loss/train/router_zloss"
small_batch = partial(token_batch, rows=2, length=4)
run_moe = partial(train, 2, data=small_batch, device_train_microbatch_size=1)


def test_dropless_experts_in_float32_are_refused_as_on_a_gpu():
    with pytest.raises(RuntimeError, match="only bfloat16"):
        run_moe(model=megablocks(0.01, casts=False))


MODELS = {
    "mb_dmoe": megablocks,
    "mb_moe": partial(megablocks, kind="mb_moe", moe_capacity_factor=2),
    "torch_dmoe": torch_dmoe,
    "mixtral": lambda: mixtral,
    "qwen2_moe": lambda: qwen_moe,
}


def pad_second_row(batch):
    batch["attention_mask"][1, 2:] = 0
    batch["labels"][1, 2:] = -100


def expected_figures(counts_by_layer):
    shares = [counts / counts.sum() for counts in counts_by_layer]
    return {
        "max_load": max(float(share.max()) * len(share) for share in shares),
        "dead_experts": max(int((share == 0).sum()) for share in shares),
        "entropy": min(float(-torch.xlogy(share, share).sum()) / math.log(len(share)) for share in shares),
    }


def figures(run, at=0):
    return {name: run.metrics[f"lossguard/moe/{name}"][at] for name in ("max_load", "dead_experts", "entropy")}


class TestMonitor:
    @pytest.mark.parametrize("name", MODELS)
    def test_it_counts_real_tokens_and_changes_nothing(self, name):
        model, data = MODELS[name](), edit_batches(small_batch, [0], pad_second_row)
        logits = {}

        def spy(state):
            for path, module in state.model.named_modules():
                if path.endswith(("router.layer", ".gate")):
                    module.register_forward_hook(lambda m, i, out: logits.setdefault(m, []).append(out.detach()))

        watched = run_moe(model=model, data=data, callbacks=[LossSanitizer(), MoEMonitor(interval=1), At("init", spy)])
        stock = run_moe(model=model, data=data, callbacks=[LossSanitizer()])
        assert_same(watched, stock)
        assert (watched.rng, watched.losses) == (stock.rng, stock.losses)
        real = [torch.cat([rows[0].reshape(-1, 4), rows[1].reshape(-1, 4)[:2]]) for rows in logits.values()]
        counts = [rows.topk(2).indices.flatten().bincount(minlength=4) for rows in real]
        assert len(counts) == 2 and figures(watched) == pytest.approx(expected_figures(counts))

    def test_the_counts_are_those_of_megablocks_over_all_ranks(self):
        model = megablocks(0.01)

        def run():
            from megablocks.layers.moe import get_load_balancing_loss

            own = []
            read = At(
                "after_forward", lambda _: own.append(torch.stack([x for x, _ in get_load_balancing_loss()])), [1]
            )
            return run_moe(model=model, callbacks=[MoEMonitor(interval="2ba", per_layer=True), read]), sum(own)

        (first, counts), (second, more) = on_ranks(2, run)
        assert figures(first) == figures(second) == pytest.approx(expected_figures(counts + more))
        layer = first.metrics["lossguard/moe/model.transformer.blocks.1.ffn.router/max_load"]
        assert layer == [pytest.approx(expected_figures((counts + more)[1:])["max_load"])]

    def test_recomputation_and_replays_are_not_counted(self, monkeypatch):
        totals = []
        monkeypatch.setattr(Load, "is_concentrated", lambda load, threshold: totals.append(sum(load.counts)) or False)

        def recomputing():
            model = mixtral()
            model.model.gradient_checkpointing_enable({"use_reentrant": False})
            return model

        glitch = [fault("nan_grad", 1, transient=True)]
        run_moe(model=recomputing, guard={"replay": "retry"}, faults=glitch, callbacks=[MoEMonitor(interval=1)])
        assert totals == [2 * 4 * 2] * 4  # rows x tokens x top_k, for two layers in two batches

    def test_it_costs_one_all_reduce_on_an_interval_and_nothing_between(self):
        def run(callbacks):
            # A rank may leave an expert unused, which DDP allows only with this strategy.
            options = {"model": mixtral, "data": token_batch, "ddp_sync_strategy": "forced_sync"}
            return train(4, callbacks=callbacks, drive=count_costs, **options).extra

        for watched, stock in on_ranks(2, lambda: (run([MoEMonitor(interval=3)]), run([]))):
            assert [a["collectives"] - b["collectives"] for a, b in zip(watched, stock, strict=True)] == [0, 0, 1, 0]
            has_hooks = [a["hooks"] > b["hooks"] for a, b in zip(watched, stock, strict=True)]
            assert has_hooks == [True, False, True, False]  # The first pass confirms the routers.

    @pytest.mark.parametrize("guard", [None, {}])
    def test_a_collapsed_router_is_recorded_once_with_its_layer(self, guard):
        def collapse(state):
            gate = state.model.model.model.layers[1].block_sparse_moe.gate
            favour = torch.tensor([9.0, 9.0] + [0.0] * 6)
            gate.register_forward_hook(lambda module, inputs, logits: logits + favour, prepend=True)

        model = partial(mixtral, num_local_experts=8, router_aux_loss_coef=0.0)

        def run(*more):
            options = {"model": model, "data": partial(token_batch, rows=8, length=16)}
            sgd = partial(torch.optim.SGD, lr=0.01)
            return train(12, guard=guard, optimizer=sgd, callbacks=[MoEMonitor(interval=2), *more], **options)

        collapsed = run(At("batch_start", collapse, [2]))
        assert collapsed.timeline == [(7, "router_collapse", "warn")]
        assert [x["layer"] for x in collapsed.incidents[0]["details"]] == ["model.model.layers.1.block_sparse_moe"]
        assert figures(collapsed, -1) == pytest.approx({"max_load": 4, "dead_experts": 6, "entropy": 1 / 3})
        assert "add moe_balancer" in read_run(FOLDER).advice[0]
        run(At("batch_start", collapse, [2]), MoEBalancer(rate=0.001))
        assert "moe_balancer has not kept up" in read_run(FOLDER).advice[0]
        healthy = run()
        assert (healthy.incidents, healthy.console) == ([], [])

    def test_a_model_without_routers_is_told_so(self):
        (line,) = train(2, callbacks=[MoEMonitor(interval=1)]).console
        assert "found no router" in line

    def test_a_compiled_model_is_refused(self):
        run = run_moe(model=mixtral, callbacks=[MoEMonitor()], compile_config={"backend": "eager"})
        assert isinstance(run.error, SetupError) and run.batches == 0


class TestRouterZLoss:
    @pytest.mark.parametrize(
        ("name", "setting", "weight"), [("mb_dmoe", "model", 0.5), ("mb_dmoe", 0.25, 0.25), ("mixtral", 0.25, 0.25)]
    )
    def test_its_gradients_match_a_direct_computation(self, name, setting, weight):
        model = megablocks(0.01, moe_zloss_weight=0.5) if name == "mb_dmoe" else mixtral
        gradients = {}

        def keep(state):
            gradients.update({key: p.grad.clone() for key, p in state.model.named_parameters() if p.grad is not None})

        guard = {"loss": {"router_zloss": setting}}
        run = train(1, model=model, data=small_batch, guard=guard, callbacks=[At("after_train_batch", keep)])

        torch.manual_seed(7)
        net, batch, logits = model(), small_batch(0), []
        for gate in gates(net):
            gate.register_forward_hook(lambda module, inputs, output: logits.append(output))
        loss = net.loss(net(batch), batch)
        zloss = weight * sum((x.exp().sum(-1).log() ** 2).mean() for x in logits) / len(logits)
        total = (loss["total"] if isinstance(loss, dict) else loss) + zloss
        total.backward()
        assert run.metrics["loss/train/router_zloss"] == [pytest.approx(zloss.item(), rel=1e-5)]
        assert run.losses == [pytest.approx(total.item(), rel=1e-5)]
        assert run.metrics["loss/train/loss"][0] < run.losses[0]
        torch.testing.assert_close(gradients, {k: p.grad for k, p in net.named_parameters() if p.grad is not None})

    def test_padding_is_left_out(self):
        def zloss(data):
            return train(1, model=mixtral, data=data, guard={"loss": {"router_zloss": 1}}).metrics[ZLOSS_KEY]

        def padded(index):
            fillers = {"input_ids": 1, "attention_mask": 0, "labels": -100}
            return {key: functional.pad(x, (0, 9), value=fillers[key]) for key, x in small_batch(index).items()}

        assert zloss(padded) == pytest.approx(zloss(small_batch), rel=1e-6)

    def test_probes_include_it_so_logits_that_blow_up_are_rolled_back(self):
        def blow_up(state):
            """The same row is added for every expert, so the routing and the task loss do not change."""
            for gate in gates(state.model):
                gate.weight.data += 30

        guard = {"loss": {"router_zloss": 0.001}, "rollback": {"max_rollbacks": 1, "interval": 10}}
        run = train(60, model=mixtral, data=token_batch, guard=guard, callbacks=[At("batch_start", blow_up, [45])])
        (rollback,) = run.incidents_with(action="rollback")
        assert rollback["cause"] == "divergence" and run.metrics[ZLOSS_KEY][-1] < 0.1

    def test_left_at_0_it_warns_once_and_changes_nothing(self):
        model = megablocks(0.01, moe_zloss_weight=1.0)
        guarded = run_moe(model=model, guard={})
        assert_same(guarded, run_moe(model=model))
        (line,) = guarded.console
        assert "moe_zloss_weight: 1.0" in line and "not applied" in line

    @pytest.mark.parametrize("setting", [0, "model"])
    def test_the_global_lists_stay_bounded(self, setting):
        model = megablocks(0.01, moe_zloss_weight=1.0)
        from megablocks.layers import moe, router

        def longest(**options):
            router.clear_router_zloss()
            lengths = []

            def measure(state):
                lengths.append(max(len(router._ROUTER_LOGITS), len(moe.get_load_balancing_loss())))

            callbacks = [At("after_forward", measure), At("eval_after_forward", measure)]
            evaluation = {
                "eval_dataloader": evaluator(
                    [small_batch(9), small_batch(10)], "2ba", metric_names=["LanguageCrossEntropy"]
                )
            }
            assert run_moe(model=model, callbacks=callbacks, **evaluation, **options).error is None
            return max(lengths)

        guard = {"loss": {"router_zloss": setting}, "replay": "diagnose"}
        assert longest(guard=guard, faults=[fault("nan_grad", 1)]) == 2
        assert longest() >= 12

    def test_a_model_without_routers_is_refused(self):
        assert "no MoE router" in str(train(guard={"loss": {"router_zloss": 0.1}}, model=Net).error)

    def test_reentrant_checkpointing_is_refused(self):
        def model():
            net = mixtral()
            net.model.gradient_checkpointing_enable({"use_reentrant": True})
            return net

        assert "reentrant" in str(run_moe(guard={"loss": {"router_zloss": 0.1}}, model=model).error)


def test_a_microbatch_of_only_padding_logs_finite_terms_and_trains_nothing():
    def only_padding(batch):
        batch["attention_mask"][1] = 0
        batch["labels"][1] = -100

    model = partial(hf_moe, "mixtral", 0.5, output_router_logits=True)
    run = run_moe(model=model, data=edit_batches(small_batch, [0], only_padding), guard={"loss": {"router_zloss": 0.1}})
    assert run.incidents == [] and run.is_finite
    assert all(math.isfinite(run.metrics[f"loss/train/{name}"][0]) for name in ("total", "aux_loss", "router_zloss"))


class TestStockCallbacks:
    @pytest.mark.parametrize("order", [1, -1])
    def test_nan_monitor_works_beside_the_sanitizer(self, order):
        model = megablocks()
        assert run_moe(model=model, callbacks=[LossSanitizer(), NaNMonitor()][::order]).batches == 2
        ruin = At("batch_start", lambda state: state.model.model.transformer.norm_f.weight.data.fill_(torch.nan), [1])
        with pytest.raises(RuntimeError, match="NaN"):
            run_moe(model=model, callbacks=[ruin, *[LossSanitizer(), NaNMonitor()][::order]])
        with pytest.raises(TypeError):
            run_moe(model=model, callbacks=[NaNMonitor()])

    def test_kill_loss_spike_gets_the_total_and_never_a_nan(self):
        killer, model = KillLossSpike(), megablocks(0.01)
        assert run_moe(model=model, guard={}, faults=[fault("nan_loss", 0)], callbacks=[killer]).error is None
        assert [math.isfinite(loss) for loss in killer.loss_window] == [True]
        with pytest.raises(NotImplementedError):
            run_moe(model=model, callbacks=[KillLossSpike()])

    def test_tok_per_expert_works_with_a_balancing_loss_and_is_refused_without(self):
        def run(weight):
            counter = MegaBlocksMoE_TokPerExpert(log_interval=1)
            return run_moe(model=megablocks(weight), guard={}, faults=[fault("nan_grad", 0)], callbacks=[counter])

        assert any(name.startswith("mb_moe/") for name in run(0.01).metrics)
        refused = run(0.0)
        assert isinstance(refused.error, SetupError) and "moe_monitor" in str(refused.error) and refused.batches == 0


@pytest.mark.parametrize("zero_terms", ["drop", "keep"])
def test_megablocks_at_weight_0(zero_terms):
    run = run_moe(model=megablocks(), guard={"loss": {"zero_terms": zero_terms}})
    assert run.losses == run.metrics["loss/train/loss"]
    assert run.metrics.get("loss/train/lbl") == (None if zero_terms == "drop" else [0, 0])


@pytest.mark.parametrize(
    ("counts", "top_k", "expected"),
    [
        ([50, 50, 0, 0], 2, True),
        ([40, 30, 20, 10], 2, False),
        ([97, 1, 1, 1], 1, True),
        ([1, 1, 0, 0], 2, False),  # too few tokens to tell
        ([50, 50], 2, False),  # every token goes to both
    ],
)
def test_what_counts_as_concentrated(counts, top_k, expected):
    assert Load(counts, top_k).is_concentrated(0.25) is expected
