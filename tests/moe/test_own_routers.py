"""A router that a user wrote is found by its shape. One that is not understood is refused, and never crashes a run."""

import copy
import gc
import pickle
import weakref
from functools import partial
from statistics import fmean

import pytest
import torch
from composer import ComposerModel
from torch import nn
from torch.nn import functional

from composer_lossguard import LossGuardError, LossSanitizer, MoEBalancer, MoEMonitor
from composer_lossguard.moe.blocks import find_blocks, find_counted_blocks
from tests.support import own_routers as routes
from tests.support.models import mixtral, token_batch
from tests.support.moe import busiest_shares, count_expert_tokens, hf_moe
from tests.support.optimizers import Idle
from tests.support.own_routers import WIDTH, OwnModel, Switchboard
from tests.support.ranks import on_ranks
from tests.support.training import At, assert_same, fingerprint, mentions, train, wrapped_methods

LOAD = "lossguard/moe/max_load"
ZLOSS = {"preset": "minimal", "loss": {"router_zloss": 0.01}}
DATA = partial(token_batch, rows=8, length=16)
run_whole = partial(train, data=DATA, device_train_microbatch_size=8)

UNDERSTOOD = {
    "softmax": (routes.softmax,),
    "bare rows": (routes.bare_rows, "rows"),
    "bare columns": (routes.bare_columns, "columns"),
    "square rows": (routes.bare_rows, "rows", WIDTH),
    "square columns": (routes.bare_columns, "columns", WIDTH),
    "einsum": (routes.einsum, "columns"),
    "max": (routes.top_1_by_max,),
    "argmax": (routes.top_1_by_argmax,),
    "sort": (routes.by_sorting,),
    "noisy": (routes.noisy_with_a_runner_up,),
    "with a statistic": (routes.with_a_statistic,),
    "bias in a buffer": (routes.bias_in_a_buffer,),
    "bias in a parameter": (routes.bias_in_a_parameter,),
    "bias that is not saved": (routes.bias_that_is_not_saved,),
    "bias before the softmax": (routes.bias_before_the_softmax,),
    "bias in the weights too": (routes.bias_in_the_weights_too,),
    "bias that is bound anew": (routes.bias_that_is_bound_anew,),
    "a sort that is sliced twice": (routes.by_slicing_a_sort_twice,),
}
NOT_UNDERSTOOD = {
    "hash": (routes.by_hash,),
    "hash beside a top-k": (routes.by_hash_beside_an_idle_top_k,),
    "lowest score": (routes.by_lowest_score,),
    "cosine": (routes.by_cosine, "rows"),
    "soft mixture": (routes.soft_mixture,),
    "two rounds": (routes.in_two_rounds,),
    "two rounds with a mask": (routes.in_two_rounds_with_a_mask,),
    "logits overwritten": (routes.in_rounds_that_overwrite_the_logits,),
    "drawn": (routes.by_drawing_beside_a_statistic,),
    "overwritten": (routes.with_dropped_tokens_marked,),
}


def own(*kinds, **options):
    return lambda: OwnModel(*(Switchboard(*(UNDERSTOOD | NOT_UNDERSTOOD)[kind]) for kind in kinds), **options)


def with_true_loads(steps, make, callbacks, **options):
    """Train, and return the run with the load that the experts saw in each step."""
    torch.manual_seed(7)
    model = make()
    counts = count_expert_tokens(model)
    experts = len(model.body.layers[0].workers)
    loads = []

    def end_step(state):
        loads.append(experts * max(busiest_shares(counts)))
        counts.clear()

    run = run_whole(steps, model=lambda: model, callbacks=[*callbacks, At("batch_end", end_step)], **options)
    return run, loads


@pytest.mark.parametrize("kind", UNDERSTOOD)
class TestARouterThatIsUnderstood:
    def test_the_monitor_logs_the_true_load_and_changes_nothing(self, kind):
        run, loads = with_true_loads(3, own(kind), [MoEMonitor(interval=1, patience=9)])
        assert run.metrics[LOAD] == pytest.approx(loads) and run.console == []
        assert_same(run, with_true_loads(3, own(kind), [])[0])

    def test_the_balancer_levels_it(self, kind):
        run, loads = with_true_loads(16, own(kind), [MoEBalancer(force=True)], optimizer=Idle)
        assert run.metrics[LOAD] == pytest.approx(loads)
        assert fmean(loads[-4:]) < min(2.1, 0.7 * loads[0])


@pytest.mark.parametrize("kind", ["softmax", "bare rows", "bare columns", "bias in a buffer"])
def test_the_zloss_is_that_of_the_gates_logits(kind):
    torch.manual_seed(7)
    model = own(kind)()
    layer = model.body.layers[0]
    x = model.body.table(DATA(0)["input_ids"]) / 2 + 1
    if hasattr(layer, "scorer"):
        logits = layer.scorer(x)
    else:
        logits = x @ (layer.matrix.T if kind == "bare rows" else layer.matrix)
    run = run_whole(1, model=own(kind), guard=ZLOSS)
    assert run.metrics["loss/train/router_zloss"] == [pytest.approx(0.01 * logits.logsumexp(-1).square().mean().item())]


@pytest.mark.parametrize("kind", ["bias in a buffer", "bias in a parameter", "bias that is bound anew"])
def test_a_selection_bias_is_shifted_in_place_of_the_gate(kind):
    run = run_whole(2, model=own(kind), optimizer=Idle, callbacks=[MoEBalancer(force=True)])
    stock = run_whole(2, model=own(kind), optimizer=Idle)
    (changed,) = [name for name in run.state if run.state[name] != stock.state[name]]
    assert changed.endswith("lean")


@pytest.mark.parametrize("kinds", [*([kind] for kind in NOT_UNDERSTOOD), ["hash", "softmax"]], ids=str)
class TestARouterThatIsNotUnderstood:
    def test_the_monitor_says_so_once_and_the_run_is_unchanged(self, kinds):
        run = run_whole(4, model=own(*kinds), guard={"health": "off"}, callbacks=[MoEMonitor(interval=2, patience=9)])
        assert_same(run, run_whole(4, model=own(*kinds)))
        (line,) = run.console
        assert mentions(line, "moe_monitor", "understand")
        assert (LOAD in run.metrics) == ("softmax" in kinds)

    @pytest.mark.parametrize("user", ["balancer", "guard", "sanitizer"])
    def test_it_is_refused_before_the_first_update(self, kinds, user):
        settings = {
            "balancer": {"callbacks": [MoEBalancer()]},
            "guard": {"guard": ZLOSS},
            "sanitizer": {"callbacks": [LossSanitizer(router_zloss=0.01)]},
        }
        run = run_whole(2, model=own(*kinds), **settings[user])
        assert mentions(run.error, "understand", "docs/moe.md")
        assert ("body.layers.0" in str(run.error)) == (len(kinds) == 2)
        assert run.state == run_whole(2, model=own(*kinds), drive=lambda trainer: None).state


class OnlyOnRank1(nn.Module):
    """Runs its layer on rank 1 alone, from the batch `start` on."""

    def __init__(self, layer, start=0):
        super().__init__()
        self.inner = nn.Sequential(layer)
        self.calls = -start

    def forward(self, hidden):
        self.calls += 1
        if torch.distributed.get_rank() == 1 and self.calls > 0:
            return self.inner(hidden)
        return hidden


def test_all_ranks_refuse_what_one_of_them_has_seen():
    def model():
        return OwnModel(Switchboard(routes.softmax), OnlyOnRank1(Switchboard(routes.by_hash)))

    def work():
        balanced = run_whole(2, model=model, guard={"preset": "minimal"}, callbacks=[MoEBalancer()])
        return str(balanced.error), str(run_whole(2, model=model, guard=ZLOSS).error)

    first, second = on_ranks(2, work)
    assert first == second and all("body.layers.1.inner.0" in message for message in first)


def test_a_layer_that_first_runs_later_and_on_one_rank_is_balanced_from_then_on():
    def model():
        return OwnModel(Switchboard(routes.softmax), OnlyOnRank1(Switchboard(routes.softmax), start=2))

    def work():
        options = {"guard": {"preset": "minimal"}, "optimizer": Idle}
        return run_whole(12, model=model, callbacks=[MoEBalancer(force=True)], **options)

    first, second = on_ranks(2, work)
    loads = first.metrics[LOAD]
    assert first.state == second.state and loads[2] > loads[1] and loads[-1] < 2


@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp2"])
def test_every_layout_and_kind_of_checkpointing_gives_the_same(layout):
    kinds = ("softmax", "bare columns", "bias in a buffer", "bias in a parameter")

    def run(reentrant):
        callbacks = [MoEBalancer(force=True), MoEMonitor(interval=1, patience=99)]
        guard = {"preset": "minimal"} if reentrant else ZLOSS
        model = own(*kinds, reentrant=reentrant)
        return run_whole(10, model=model, layout=layout, optimizer=Idle, guard=guard, callbacks=callbacks)

    (plain, *checkpointed), (other_rank, *_) = on_ranks(2, lambda: [run(kind) for kind in (None, False, True)])
    loads = plain.metrics[LOAD]
    assert loads[0::2] == pytest.approx(loads[1::2]) and loads == other_rank.metrics[LOAD]
    assert loads[0] > 3.5 and fmean(loads[-6:]) < 1.8, loads
    for recomputed in checkpointed:
        assert_same(recomputed, plain)


@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2"])
def test_from_the_meta_device(layout, monkeypatch):
    to_empty = nn.Module.to_empty  # Composer always asks for a GPU.
    monkeypatch.setattr(
        nn.Module, "to_empty", lambda self, device, recurse=True: to_empty(self, device="cpu", recurse=recurse)
    )

    def model():
        with torch.device("meta"):
            return own("softmax", "bare rows")()

    def work():
        callbacks = [MoEBalancer(force=True), MoEMonitor(interval=1, patience=99)]
        return run_whole(10, model=model, layout=layout, optimizer=Idle, guard=ZLOSS, callbacks=callbacks)

    run = on_ranks(2, work)[0]
    assert run.error is None and run.metrics[LOAD][0] > 3 and run.metrics[LOAD][-1] < 1.8


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_monitor_changes_nothing_in_a_checkpointed_deepseek(reentrant):
    def model():
        net = hf_moe("deepseek_v3")
        net.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return net

    assert_same(run_whole(4, model=model, callbacks=[MoEMonitor(interval=3)]), run_whole(4, model=model))


def test_a_block_that_routes_its_tokens_in_chunks_is_counted_whole():
    class InChunks(Switchboard):
        def forward(self, hidden):
            return torch.cat([Switchboard.forward(self, chunk) for chunk in hidden.split(4)])

    def data(index):
        return DATA(index, rows=4 if index == 0 else 8)

    callbacks = [MoEBalancer(force=True)]
    run, loads = with_true_loads(3, lambda: OwnModel(InChunks(routes.softmax)), callbacks, data=data)
    assert run.metrics[LOAD] == pytest.approx(loads)


def test_a_layer_that_returns_early_at_first_is_watched_later():
    class WarmingUp(Switchboard):
        calls = 0

        def forward(self, hidden):
            self.calls += 1
            return hidden if self.calls == 1 else Switchboard.forward(self, hidden)

    def model():
        return OwnModel(Switchboard(routes.softmax), WarmingUp(routes.softmax))

    run, loads = with_true_loads(8, model, [MoEBalancer(force=True)], optimizer=Idle)
    assert run.metrics[LOAD] == pytest.approx(loads) and loads[-1] < 1.8


@pytest.mark.parametrize("shared", ["layer", "gate", "weight"])
def test_layers_that_share_a_gate_are_all_counted(shared):
    def model():
        first, second = Switchboard(routes.softmax), Switchboard(routes.softmax)
        if shared == "layer":
            second = first
        elif shared == "gate":
            second.scorer = first.scorer
        else:
            second.scorer.weight, second.scorer.bias = first.scorer.weight, first.scorer.bias
        return OwnModel(first, second)

    run, loads = with_true_loads(8, model, [MoEBalancer(force=True), MoEMonitor(interval=1)], optimizer=Idle)
    assert run.metrics[LOAD][1::2] == pytest.approx(loads) and loads[-1] < 1.8 and run.console == []


def test_two_gates_of_one_layer_are_logged_apart():
    def by_task(layer, x):
        pairs = [layer.scorer(x[:64]).softmax(-1).topk(2), layer.second_scorer(x[64:]).softmax(-1).topk(2)]
        return map(torch.cat, zip(*pairs, strict=True))

    def model():
        layer = Switchboard(by_task)
        layer.second_scorer = nn.Linear(WIDTH, 8)
        return OwnModel(layer)

    run = run_whole(1, model=model, callbacks=[MoEMonitor(interval=1, per_layer=True)])
    assert {f"lossguard/moe/body.layers.0.{name}/max_load" for name in ("scorer", "second_scorer")} < run.metrics.keys()


@pytest.mark.parametrize("user", ["balancer", "monitor", "z-loss"])
def test_no_activation_outlives_its_step_even_without_garbage_collection(user):
    inputs = []
    alive = []

    def model():
        net = own("bias in a buffer")()
        net.body.layers[0].scorer.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0])))
        return net

    def count_alive(state):
        state.outputs = state.loss = None
        alive.append(sum(reference() is not None for reference in inputs))

    callbacks = {"balancer": [MoEBalancer()], "monitor": [MoEMonitor(interval=2)], "z-loss": []}[user]
    guard = ZLOSS if user == "z-loss" else None
    gc.disable()
    try:
        run_whole(4, model=model, guard=guard, callbacks=[*callbacks, At("batch_checkpoint", count_alive)])
    finally:
        gc.enable()
    assert alive == [0] * 4


def test_padding_is_left_out_where_the_sequence_comes_first():
    class SequenceFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Sequential(Switchboard(routes.softmax))

        def forward(self, hidden):
            return self.inner(hidden.transpose(0, 1)).transpose(0, 1)

    def load(padding):
        def data(index):
            return {key: functional.pad(rows, (0, padding)) for key, rows in DATA(index).items()}

        monitor = MoEMonitor(interval=1)
        return run_whole(1, model=lambda: OwnModel(SequenceFirst()), data=data, callbacks=[monitor]).metrics[LOAD]

    assert load(48) == load(0)


class Padded(ComposerModel):
    """Makes padded rows of its own from the batch, as a preference model does."""

    def __init__(self, padding):
        super().__init__()
        self.lm = mixtral(initializer_range=0.2).model
        self.padding = padding

    def forward(self, batch):
        ids = functional.pad(batch["input_ids"], (0, self.padding), value=1)
        mask = functional.pad(batch["attention_mask"], (0, self.padding))
        return self.lm(ids, mask).logits[:, : batch["labels"].shape[1]]

    def loss(self, logits, batch):
        return functional.cross_entropy(logits.mT, batch["labels"])


def test_padding_that_the_model_adds_is_left_out():
    def metrics(padding):
        callbacks = [MoEBalancer(force=True), MoEMonitor(interval=1, patience=9)]
        run = run_whole(2, model=partial(Padded, padding), guard=ZLOSS, callbacks=callbacks)
        return run.metrics[LOAD] + run.metrics["loss/train/router_zloss"]

    assert metrics(48) == pytest.approx(metrics(0), rel=1e-4)


def test_a_classifier_is_not_taken_for_a_router_of_the_layers():
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(Switchboard(routes.softmax) for _ in range(3))
            self.head = nn.Linear(WIDTH, 3)

    assert [block.name for block in find_blocks(Classifier())] == ["layers.0", "layers.1", "layers.2"]


def test_the_defaults_use_no_block_that_the_model_does_not_count():
    model = own("softmax")()
    assert find_blocks(model) and not find_counted_blocks(model)


def test_a_shared_expert_of_the_gates_shape_is_not_taken_for_it():
    model = partial(hf_moe, "qwen2_moe", shared_expert_intermediate_size=4, moe_intermediate_size=4)
    run = run_whole(2, model=model, optimizer=Idle, callbacks=[MoEBalancer(force=True)])
    stock = run_whole(2, model=model, optimizer=Idle)
    assert {name.split(".", 4)[-1] for name in run.state if run.state[name] != stock.state[name]} == {"mlp.gate.weight"}


def test_a_copy_of_a_watched_model_is_a_plain_one_and_the_model_is_left_as_it_was():
    copies = []

    def take_copies(state):
        layer = state.model.model.model.layers[0].block_sparse_moe
        copies.extend([copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))])

    def drive(trainer):
        trainer.fit()
        return trainer.state

    callbacks = [MoEBalancer(), At("before_loss", take_copies, [0])]
    state = run_whole(1, model=mixtral, guard=ZLOSS, callbacks=callbacks, drive=drive).extra
    before = fingerprint(state)
    for layer in copies:
        layer.zero_grad()
        layer(torch.randn(1, 4, WIDTH))[0].sum().backward()
        assert layer.gate.weight.grad is not None
    assert fingerprint(state) == before
    assert not any(wrapped_methods(module) for module in state.model.modules())


def test_an_error_in_a_block_leaves_no_watch_behind():
    def fail(layer, x):
        raise LossGuardError("the user's own")

    run = run_whole(1, model=lambda: OwnModel(Switchboard(fail)), callbacks=[MoEBalancer()])
    assert "user's own" in str(run.error) and not torch.overrides._get_current_function_mode_stack()
