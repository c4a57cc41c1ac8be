"""The balancer shifts the gates alike on every rank, under any layout, and harms no run."""

import copy
import json
from functools import cache, partial
from statistics import fmean

import peft
import pytest
import torch
from composer import ComposerModel
from composer.algorithms import EMA
from composer.optim import ConstantWithWarmupScheduler
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from composer_lossguard import MoEBalancer, MoEMonitor, OptionError, SetupError
from composer_lossguard.libraries import fsdp
from composer_lossguard.moe import quantiles, statistics
from composer_lossguard.moe.blocks import find_blocks
from composer_lossguard.moe.fine_tune import are_trained
from composer_lossguard.moe.gate_update import shifts_and_directions
from composer_lossguard.moe.routers import Routing
from composer_lossguard.moe.trained_gates import values_of
from tests.support.costs import count_costs
from tests.support.models import edit_batches, mixtral, qwen_moe, token_batch
from tests.support.moe import EXPERTS, WIDTH, busiest_load, gates, moe_builder, torch_dmoe, with_skewed_routing
from tests.support.optimizers import Idle
from tests.support.ranks import on_ranks
from tests.support.tools import ROOT
from tests.support.training import At, assert_same, build, fault, mentions, stopping_at, train
from tests.support.zoo import selectively_checkpointed

DATA = partial(token_batch, rows=8, length=8)
wide_mixtral = partial(mixtral, num_local_experts=8, hidden_size=64)
SKEWED = with_skewed_routing(torch_dmoe())
LOAD = "lossguard/moe/max_load"
SHIFT = "lossguard/moe/max_bias"


def whole_gates(model):
    with FullyShardedDataParallel.summon_full_params(model):
        weights = [gate.tensor for block in find_blocks(model) for gate in block.gates]
        return torch.stack([x.full_tensor() if isinstance(x, DTensor) else x for x in weights]).detach()


def initial_gates():
    torch.manual_seed(7)
    return whole_gates(SKEWED())


def mean_inputs(make, batch):
    """Return the mean input of each gate in a new model."""
    torch.manual_seed(7)
    model = make()
    means = []
    for gate in gates(model):
        gate.register_forward_pre_hook(lambda _, inputs: means.append(inputs[0].flatten(0, -2).mean(0)))
    with torch.no_grad():
        model(batch)
    return torch.stack(means)


def deepseek_with_offset(offset):
    model = moe_builder("deepseek_v3")()
    for gate in gates(model):
        gate.e_score_correction_bias.copy_(offset + torch.tensor([0.0625, 0.0625, 0, 0]))
    return model


def fit_and_read_gates(trainer):
    trainer.fit()
    return whole_gates(trainer.state.model)


def balanced(steps=6, *, options=None, callbacks=(), **more):
    """Train with `force` unless there are other options, since a skewed gate looks trained."""
    callbacks = [MoEBalancer(**({"force": True} if options is None else options)), *callbacks]
    return train(steps, **{"model": SKEWED, "data": DATA, "drive": fit_and_read_gates, **more}, callbacks=callbacks)


def test_the_shift_gives_an_expert_its_share():
    scores = torch.randn(1, 4000, 8, generator=torch.Generator().manual_seed(0))
    scores[..., 0] += 1.5

    def count(scores):
        return quantiles.count_margins(scores, scores.topk(2).indices, torch.ones(1, 4000, dtype=torch.bool))

    shifted = scores + 0.9 * quantiles.shift_to_balance(count(scores))[:, None]
    assert quantiles.loads(count(scores)).max() > 2500 and quantiles.loads(count(shifted)).max() < 1300
    assert not quantiles.shift_to_balance(torch.zeros(1, 8, quantiles.BINS)).any()


def test_nothing_but_the_gates_changes_and_the_first_step_is_the_stock_one():
    run, stock = balanced(1), train(1, model=SKEWED, data=DATA)
    changed = [name for name in run.state if run.state[name] != stock.state[name]]
    assert changed == [f"model.transformer.blocks.{index}.ffn.router.layer.weight" for index in (0, 1)]
    assert (run.losses, run.rng) == (stock.losses, stock.rng)


@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp1_flat", "fsdp2"])
def test_the_shift_comes_from_the_global_batch_under_any_layout(layout):
    def global_batch(index):
        return {key: torch.cat([DATA(index, rank=rank)[key] for rank in range(3)]) for key in DATA(index, rank=0)}

    alone = balanced(2, data=global_batch, optimizer=Idle, device_train_microbatch_size=6).extra
    first, second, third = on_ranks(3, lambda: balanced(2, layout=layout, optimizer=Idle).extra)
    assert torch.equal(first, second) and torch.equal(first, third)
    torch.testing.assert_close(first, alone)
    assert (first - initial_gates()).abs().max() > 0.1


@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2"])
def test_under_fsdps_mixed_precision(layout):
    def work():
        in_bf16 = {"mixed_precision": dict.fromkeys(["param_dtype", "reduce_dtype", "buffer_dtype"], "bf16")}
        return balanced(layout=layout, fsdp=in_bf16, model=with_skewed_routing(moe_builder("dbrx")), optimizer=Idle)

    loads = on_ranks(2, work)[0].metrics[LOAD]
    assert loads[0] == 2 and loads[-1] < 1.4


def test_bf16_weights():
    loads = balanced(model=lambda: with_skewed_routing(mixtral)().bfloat16(), optimizer=Idle).metrics[LOAD]
    assert loads[0] == 2 and loads[-1] < 1.4


def test_padding_is_not_counted():
    def pad(filler, batch):
        batch["input_ids"][:, 4:], batch["attention_mask"][:, 4:], batch["labels"][:, 4:] = filler, 0, -100

    first, second = (balanced(1, data=edit_batches(DATA, [0], partial(pad, x)), optimizer=Idle) for x in (3, 9))
    assert torch.equal(first.extra, second.extra) and first.metrics[SHIFT][0] > 0.1


def test_values_that_are_not_finite_are_not_counted():
    def poison(state):
        embedding = state.model.model.transformer.wte
        is_first = state.batch["input_ids"].equal(DATA(0)["input_ids"][:4])
        if is_first:
            hook = embedding.register_forward_hook(lambda *args: (hook.remove(), args[2] * torch.nan)[1])

    def second_half(index):
        return {key: rows[4:] for key, rows in DATA(index).items()}

    run = balanced(1, optimizer=Idle, callbacks=[At("before_forward", poison)])
    assert torch.equal(run.extra, balanced(1, data=second_half, optimizer=Idle).extra)
    assert run.metrics[SHIFT][0] > 0.1


def test_counting_a_few_layers_at_a_time_gives_the_same(monkeypatch):
    together = balanced(2)
    monkeypatch.setattr(statistics, "_MOST_PENDING_VALUES", 1)
    torch.testing.assert_close(balanced(2).extra, together.extra)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["mixtral", "dbrx", "deepseek_v3"])
def test_activation_checkpointing_changes_nothing(family, reentrant):
    def recomputing():
        model = moe_builder(family)()
        model.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    assert_same(balanced(3, model=recomputing), balanced(3, model=moe_builder(family)))


def test_selective_checkpointing_is_not_handed_what_was_only_counted():
    def checkpointed():
        model = qwen_moe(use_cache=False)
        saved = [torch.ops.aten.div.Tensor]
        return selectively_checkpointed(model, model.model.model.layers[0], saved)

    def run(model):
        return balanced(4, model=model, callbacks=[MoEMonitor(interval=1)])

    assert_same(run(checkpointed), run(qwen_moe))


def test_a_compiled_model_is_balanced_and_is_not_compiled_again():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def model():
        net = with_skewed_routing(moe_builder("llama4_text"))()
        for layer in net.model.model.layers:
            layer.compile(backend=backend)
        return net

    counts = []
    run = balanced(model=model, callbacks=[At("batch_end", lambda state: counts.append(len(graphs)))])
    assert_same(run, balanced(model=with_skewed_routing(moe_builder("llama4_text"))))
    assert counts[0] == counts[-1] > 0
    (line,) = run.console
    assert mentions(line, "torch.compile", "activation checkpointing")


@pytest.mark.parametrize(
    ("layout", "family"), [("ddp", "torch_dmoe"), ("fsdp1", "torch_dmoe"), ("fsdp2", "dbrx"), ("fsdp1", "deepseek_v3")]
)
def test_a_skip_changes_nothing_and_a_resume_is_exact(layout, family):
    def work():
        run = partial(balanced, 5, options={}, layout=layout, model=moe_builder(family))
        guarded = partial(run, guard={}, faults=[fault("nan_loss", 1, rank=1)], save_overwrite=True)
        whole, oracle = guarded(save_folder="saved", save_interval="3ba"), run(without=[1])
        resumed = guarded(load_path="saved/ep0-ba3-rank0.pt" if layout == "ddp" else "saved/ep0-ba3")
        assert_same(whole, oracle)
        assert_same(resumed, oracle)
        return whole.timeline, whole.metrics[SHIFT]

    timeline, shifts = on_ranks(2, work)[0]
    assert timeline == [(1, "nonfinite_loss", "skip")] and [shift > 0 for shift in shifts] == [1, 0, 1, 1, 1]


@pytest.mark.parametrize("fused", [False, True])
def test_an_fp16_overflow_changes_nothing(fused):
    optimizer = partial(torch.optim.AdamW, fused=fused)
    run = balanced(1, optimizer=optimizer, fp16_scale=2.0, faults=[fault("nan_grad", 0)])
    assert torch.equal(run.extra, initial_gates())


@pytest.mark.parametrize("family", ["torch_dmoe", "deepseek_v3"])
@pytest.mark.parametrize("snapshots", [2, 0])
def test_a_rollback_takes_the_shifts_back(snapshots, family):
    guard = {"rollback": {"max_rollbacks": 1, "interval": 4, "snapshots": snapshots}}
    run = partial(balanced, 8, options={}, model=moe_builder(family))
    rolled_back = run(guard=guard, faults=[fault("nan_weight", 6)], save_folder="saved", save_interval="4ba")
    assert rolled_back.incidents_with(action="rollback")
    assert_same(rolled_back, run(without=[4, 5, 6]))


def test_ema_weights_are_balanced_too():
    def load_of_the_average(trainer):
        trainer.fit()
        return busiest_load(trainer.state.algorithms[0].get_ema_model(trainer.state.model), DATA(99, rows=32))

    assert balanced(10, algorithms=[EMA("1ba")], optimizer=Idle, drive=load_of_the_average).extra < 1.4


def test_evaluation_is_not_counted():
    def evaluate(state):
        busiest_load(state.model, DATA(50))

    assert_same(balanced(callbacks=[At("after_backward", evaluate)]), balanced())


def test_a_step_costs_one_all_reduce_and_no_sync():
    def work():
        with_it = balanced(4, model=torch_dmoe(), drive=count_costs)
        without = train(4, model=torch_dmoe(), data=DATA, drive=count_costs)
        return with_it.extra[-1], without.extra[-1]

    with_it, without = on_ranks(2, work)[0]
    # The test's logger reads the two metrics.
    assert (with_it["collectives"], with_it["syncs"]) == (without["collectives"] + 1, without["syncs"] + 2)


def test_no_floats_are_summed_cumulatively_which_cuda_may_refuse_in_deterministic_mode():
    summed = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.cumsum.default:
                summed.append(args[0].dtype)
            return function(*args, **(kwargs or {}))

    with Watch():
        quantiles.shift_to_balance(torch.ones(1, 8, quantiles.BINS))
    assert summed == [torch.int64]


def test_each_layer_adds_only_a_few_operators_to_a_microbatch():
    def operators(layers, callbacks):
        profiler = torch.profiler.profile()
        window = [
            At("before_forward", lambda _: profiler.start(), [1]),
            *callbacks,
            At("before_loss", lambda _: profiler.stop(), [1]),
        ]
        model = partial(moe_builder("llama4_text"), num_hidden_layers=layers)
        train(2, model=model, data=token_batch, callbacks=window)
        return sum(event.cpu_parent is None for event in profiler.events())

    added = [operators(layers, [MoEBalancer()]) - operators(layers, []) for layers in (2, 6)]
    assert 0 < (added[1] - added[0]) / 4 <= 8  # four of them are views


@pytest.mark.parametrize(("trained", "is_balanced"), [([], False), (["gate"], True)])
def test_under_lora_only_gates_that_are_trained_are_shifted(trained, is_balanced):
    def model():
        net = with_skewed_routing(mixtral)()
        net.model = peft.get_peft_model(net.model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=trained))
        return net

    run = balanced(model=model, optimizer=Idle, guard={"health": "off"})
    if is_balanced:
        assert run.metrics[LOAD][-1] < 1.4
    else:
        (line,) = run.console
        assert "2 frozen gates" in line and set(run.metrics[SHIFT]) == {0}
        assert run.state == train(6, model=model, data=DATA, optimizer=Idle).state


def test_it_can_join_a_run_that_already_has_checkpoints():
    train(10, model=SKEWED, data=DATA, optimizer=Idle, save_folder="saved", save_interval="2ba", drive=stopping_at(3))
    run = balanced(10, options={}, load_path="saved/ep0-ba2-rank0.pt", optimizer=Idle)
    assert run.metrics[LOAD][0] == 2 and run.metrics[LOAD][-1] < 1.5 and run.console == []


class TestTheSpeedLimit:
    @pytest.mark.parametrize("lr", [0, 1e-4, 1e-3])
    def test_a_row_moves_by_two_learning_rates_at_most(self, lr):
        change = balanced(1, optimizer=partial(Idle, lr=lr)).extra - initial_gates()
        assert float(change.square().mean(-1).sqrt().max()) == pytest.approx(2 * lr, rel=1e-3)

    def test_it_follows_the_schedule_and_the_group_of_each_gate(self):
        def two_groups(parameters):
            first, second = (weight for weight in parameters if weight.shape == (EXPERTS, WIDTH))
            return Idle([{"params": [first], "lr": 1e-3}, {"params": [second], "lr": 2e-3}])

        run = balanced(1, optimizer=two_groups, schedulers=lambda state: 0.5)
        largest_changes = (run.extra - initial_gates()).square().mean(-1).sqrt().amax(-1)
        assert largest_changes.tolist() == pytest.approx([1e-3, 2e-3], rel=1e-3)

    def test_the_busiest_expert_is_relieved_where_the_limit_holds_all_overloaded_ones_back(self):
        generator = torch.Generator().manual_seed(0)
        inputs = 1 + torch.randn(4096, WIDTH, generator=generator)
        gate = torch.randn(16, WIDTH, generator=generator) / 16
        gate -= gate.mean(1, keepdim=True)
        gate[:3] += torch.tensor([0.2, 0.19, 0.19])[:, None]
        gate[0] += 0.01
        loads = loads_while_levelling(inputs, gate, steps=10, lr=0.002)
        assert loads[-1] < 0.8 * loads[0]


def loads_while_levelling(inputs, gate, steps, lr):
    """Shift a top-1 gate in place, on the same tokens in each step, and return its loads."""
    sums = statistics.RoutingStatistics(1, *gate.shape, "cpu")
    loads = []
    for _ in range(steps):
        sums.reset()
        logits = inputs @ gate.T
        sums.add(0, Routing(None, inputs, logits, logits, logits.topk(1).indices))
        sums.count_pending()
        sums.add_learning_rates([lr], is_taken=True)
        shifts, directions = shifts_and_directions(sums, rate=0.7)
        gate += (shifts * directions)[0]
        loads.append(float(sums.max_load()))
    return loads


def test_an_expert_whose_tokens_point_away_from_the_mean_is_relieved():
    """A fifth of the tokens lie opposite to the rest, and all choose expert 0. A push along the mean draws them in."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(4096, WIDTH, generator=generator) / 2
    inputs[:, 0] = torch.where(torch.arange(4096) % 5 == 0, -2, 2)
    gate = torch.randn(16, WIDTH, generator=generator) / 4
    gate[0, 0] = -2
    loads = loads_while_levelling(inputs, gate, steps=60, lr=0.01)
    assert loads[0] > 3 and loads[-1] < 1.3
    assert gate.abs().max() < 2


def test_the_gate_does_not_grow_where_the_inputs_have_no_mean():
    """The tokens lie in two opposite clusters, as they may after a step at a high rate."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(512, WIDTH, generator=generator) / 4
    inputs[:, 0] += torch.where(torch.arange(512) % 2 == 0, -4, 4)
    gate = torch.randn(16, WIDTH, generator=generator) / 16
    loads = loads_while_levelling(inputs, gate, steps=100, lr=0.01)
    assert loads[-1] < loads[0] / 2 and gate.abs().max() < 0.5


@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp1_flat", "fsdp2"])
def test_a_shift_that_the_optimizer_gives_all_tokens_is_taken_back_at_once(layout):
    """Every token has a large first input, so a change of a gate's first column is such a shift."""

    def favour_expert_0(model):
        for piece in fsdp.pieces(model):
            if "router" in piece.name:
                change = torch.zeros(EXPERTS, WIDTH)
                change[0, 0] = 0.5
                values_of(piece).add_(piece.part_of(change))

    def gates_after_a_step(is_favoured):
        def drive(trainer):
            if is_favoured:
                trainer.state.optimizers[0].register_step_post_hook(lambda *_: favour_expert_0(trainer.state.model))
            return fit_and_read_gates(trainer)

        return balanced(1, layout=layout, optimizer=Idle, drive=drive).extra

    inputs = mean_inputs(SKEWED, DATA(0, rank=0))
    for plain, favoured in on_ranks(2, lambda: (gates_after_a_step(False), gates_after_a_step(True))):
        shifts = ((favoured - plain) * inputs[:, None]).sum(-1)
        advantages = shifts[:, 0] - shifts[:, 1]
        assert (advantages.abs() < 0.2 * 0.5 * inputs[:, 0]).all()


class TestWhatIsTrained:
    class Distillation(ComposerModel):
        def __init__(self, family):
            super().__init__()
            self.student = with_skewed_routing(moe_builder(family))()
            self.teacher = with_skewed_routing(moe_builder(family))()

        def forward(self, batch):
            with torch.no_grad():
                wanted = self.teacher(batch).logits.softmax(-1)
            return torch.nn.functional.cross_entropy(self.student(batch).logits.mT, wanted.mT)

        def loss(self, outputs, batch):
            return outputs

    @pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
    @pytest.mark.parametrize("is_in_the_optimizer", [False, True])
    def test_a_teacher_is_left_alone(self, family, is_in_the_optimizer):
        def optimizer(parameters):
            weights = list(parameters)
            return Idle(weights if is_in_the_optimizer else weights[: len(weights) // 2])

        settings = {"model": partial(self.Distillation, family), "data": DATA, "optimizer": optimizer}
        run, stock = balanced(2, **settings), train(2, **settings)
        assert {name.split(".")[0] for name in run.state if run.state[name] != stock.state[name]} == {"student"}

    def test_a_selection_bias_keeps_its_offset_at_a_rate_of_0(self):
        settings = {"model": partial(deepseek_with_offset, 7), "data": DATA, "optimizer": partial(Idle, lr=0)}
        assert_same(balanced(2, **settings), train(2, **settings))

    def test_a_selection_bias_in_bfloat16_is_levelled_at_any_offset(self):
        def load(offset):
            run = balanced(12, model=lambda: deepseek_with_offset(offset).bfloat16(), optimizer=Idle)
            return fmean(run.metrics[LOAD][-5:])

        assert load(7) < 1.35 and load(0) < 1.35


@cache
def _pretrained():
    torch.manual_seed(0)
    model = wide_mixtral()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for index in range(40):
        model(DATA(index, rank=0)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def pretrained():
    """Return a model that has been trained with no balancing."""
    return copy.deepcopy(_pretrained())


def upcycled():
    """Return the pretrained model with copies of one expert, and new gates."""
    model = pretrained()
    for layer in model.model.model.layers:
        first, *others = layer.block_sparse_moe.experts
        for expert in others:
            expert.load_state_dict(first.state_dict())
        torch.nn.init.normal_(layer.block_sparse_moe.gate.weight, std=0.02)
    return model


FINE_TUNE = {"model": pretrained, "data": DATA, "optimizer": partial(torch.optim.AdamW, lr=1e-4)}


class TestTheDecision:
    @pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp2"])
    def test_a_fine_tune_is_left_alone_and_is_told_once(self, layout):
        def work():
            return balanced(3, options={}, layout=layout, **FINE_TUNE), train(3, layout=layout, **FINE_TUNE)

        (first, first_stock), (second, second_stock) = on_ranks(2, work)
        assert_same(first, first_stock)
        assert_same(second, second_stock)
        (line,) = first.console + second.console
        assert mentions(line, f"load of {first.metrics[LOAD][0]:.1f}", "force: true")

    @pytest.mark.parametrize(
        "change",
        [
            {"options": {"force": True}},
            {"model": wide_mixtral},
            {"model": upcycled},
            {"optimizer": partial(torch.optim.AdamW, lr=0.01)},
        ],
        ids=["forced", "from scratch", "upcycled", "pretraining goes on"],
    )
    def test_other_runs_are_levelled(self, change):
        run = balanced(3, **{"options": {}, **FINE_TUNE, **change})
        assert min(run.metrics[SHIFT]) > 0 and run.console == []

    def test_the_peak_of_the_schedule_counts_and_not_its_warm_up(self):
        settings = {**FINE_TUNE, "optimizer": partial(torch.optim.AdamW, lr=0.01)}
        run = balanced(3, options={}, schedulers=ConstantWithWarmupScheduler("2ba"), **settings)
        assert run.metrics[SHIFT][0] == 0 and run.metrics[SHIFT][-1] > 0

    def test_a_length_in_samples_is_known_from_the_second_step(self):
        settings = {**FINE_TUNE, "optimizer": partial(torch.optim.AdamW, lr=0.01)}
        run = balanced(4, options={}, max_duration="32sp", **settings)
        assert [shift > 0 for shift in run.metrics[SHIFT]] == [False, True, True, True] and run.console == []

    def test_a_resume_keeps_the_decision(self):
        """With one step left, the same run would be taken for a fine-tune."""
        run = partial(balanced, 16, options={}, **{**FINE_TUNE, "optimizer": partial(torch.optim.AdamW, lr=0.005)})
        whole = run(save_folder="saved", save_interval="15ba")
        assert_same(run(load_path="saved/ep0-ba15-rank0.pt"), whole)
        deciding_anew = run(load_path="saved/ep0-ba15-rank0.pt", load_ignore_keys=["state/algorithms"])
        assert whole.metrics[SHIFT][-1] > 0 and deciding_anew.metrics[SHIFT] == [0]

    def test_force_overrides_a_stored_decision(self):
        balanced(3, options={}, save_folder="saved", save_interval="2ba", **FINE_TUNE)
        assert balanced(3, load_path="saved/ep0-ba2-rank0.pt", **FINE_TUNE).metrics[SHIFT][0] > 0

    @pytest.mark.parametrize(("layers", "experts", "width"), [(2, 4, 16), (2, 8, 32), (12, 64, 512)])
    @pytest.mark.parametrize("initialise", [torch.nn.init.normal_, torch.nn.init.kaiming_uniform_])
    def test_new_gates_are_not_taken_for_trained_ones(self, layers, experts, width, initialise):
        torch.manual_seed(0)
        for _ in range(20):
            assert not are_trained([initialise(torch.empty(experts, width)) for _ in range(layers)])


def test_a_dense_model_is_refused():
    with pytest.raises(SetupError, match="no router"):
        build(callbacks=[MoEBalancer()])


def test_release_is_no_option():
    with pytest.raises(OptionError, match="release"):
        MoEBalancer(release=0.15)


class TestOlderCheckpoints:
    """Release 0.3 kept a bias beside the model. Its stored bias evens out the favourites of SKEWED."""

    @pytest.fixture(autouse=True)
    def checkpoint(self, own_folder):
        train(6, model=SKEWED, data=DATA, optimizer=Idle, save_folder="saved")
        checkpoint = torch.load("saved/latest-rank0.pt", weights_only=False)
        stored = json.loads((ROOT / "tests" / "formats" / "balancer_v3.json").read_text())
        checkpoint["state"]["algorithms"] = list(stored.items())
        torch.save(checkpoint, "old.pt")

    def test_the_bias_is_moved_into_the_weights(self):
        def load_in_a_stock_model(trainer):
            trainer.fit()
            stock = SKEWED()
            stock.load_state_dict(trainer.state.model.state_dict())
            return busiest_load(stock, DATA(99, rows=32))

        options = {"optimizer": Idle, "options": {"rate": 0.001}, "guard": {"health": "off"}}
        run = balanced(7, load_path="old.pt", drive=load_in_a_stock_model, save_folder="new", **options)
        assert run.metrics[LOAD][0] < 1.6 and run.extra < 1.6 and run.console == []
        saved = dict(torch.load("new/latest-rank0.pt", weights_only=False)["state"]["algorithms"])
        assert saved["MoEBalancerAlgorithm"]["sections"]["bias"]["layers"] == {}

    def test_a_run_without_the_balancer_is_told_what_it_loses(self):
        run = train(7, model=SKEWED, data=DATA, optimizer=Idle, guard={"health": "off"}, load_path="old.pt")
        assert "moe_balancer" in run.console[0]

    def test_a_bias_of_other_routers_is_refused(self):
        with pytest.raises(SetupError, match="other routers"):
            build(
                model=mixtral,
                callbacks=[MoEBalancer()],
                load_path="old.pt",
                load_ignore_keys=["state/model", "state/optimizers"],
                load_strict_model_weights=False,
            )
