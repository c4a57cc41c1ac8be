"""The guard's own passes leave no mark, and a failure in one costs only its answer."""

import copy
import pickle
import random
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from composer import DataSpec, Event
from composer.utils import dist
from torch import nn
from torch.distributed.nn.functional import all_to_all_single
from torch.fx.immutable_collections import immutable_dict
from torch.nn.utils import prune
from transformers.modeling_outputs import BaseModelOutput

from composer_lossguard import MoEMonitor
from tests.support.models import (
    Net,
    NetWithMetrics,
    edit_batches,
    llama,
    mixtral,
    nan_in_row,
    regression_batch,
    token_batch,
)
from tests.support.ranks import on_ranks
from tests.support.training import At, assert_same, evaluator, fault, mentions, train
from tests.support.zoo import own_ignore_index, text_batch

PRESET = {"preset": "unattended", "spikes": {"action": "warn", "window": 8}, "rollback": {"interval": 4}}
LAYOUTS = ["ddp", "fsdp1", "fsdp1_flat", "fsdp2"]
SLOWLY = partial(torch.optim.SGD, lr=1e-3)


def is_extra_pass():
    return torch._C._len_torch_dispatch_stack() > 0


def harder_from(first):
    return edit_batches(regression_batch, range(first, 99), lambda batch: batch["y"].add_(9))


class Failing(Net):
    """Rank 1 runs out of memory between two FSDP units, in that direction of every extra pass."""

    def __init__(self, direction):
        super().__init__()
        self.direction = direction

    def forward(self, batch):
        hidden = self.body(batch["x"])
        if is_extra_pass() and dist.get_global_rank() == 1:
            self.fail("forward")
            if hidden.requires_grad:
                hidden.register_hook(lambda gradient: self.fail("backward"))
        return self.head(hidden)

    def fail(self, direction):
        if direction == self.direction:
            raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize("layout", LAYOUTS)
class TestOneRankFails:
    def test_in_a_probe(self, layout):
        run_variant = partial(
            train, 14, model=partial(Failing, "forward"), data=harder_from(10), layout=layout, optimizer=SLOWLY
        )
        (guarded, stock), _ = on_ranks(2, lambda: (run_variant(guard=PRESET), run_variant()))
        assert_same(guarded, stock)
        assert sum(mentions(line, "OutOfMemoryError", "on rank 1") for line in guarded.console) == 1

    @pytest.mark.parametrize("direction", ["forward", "backward"])
    @pytest.mark.parametrize("replay", ["retry", "diagnose"])
    def test_in_a_replay_and_in_the_search_for_a_row(self, layout, direction, replay):
        run_variant = partial(train, 6, model=partial(Failing, direction), layout=layout)
        data, guard = edit_batches(regression_batch, [0, 3], nan_in_row(5), 0), {**PRESET, "replay": replay}
        for guarded, oracle in on_ranks(2, lambda: (run_variant(guard=guard, data=data), run_variant(without=[0, 3]))):
            assert_same(guarded, oracle)
            assert guarded.timeline == [(0, "nonfinite_loss", "skip"), (3, "nonfinite_loss", "skip")]


def test_one_rank_fails_in_the_replay_of_a_compiled_model():
    run_variant = partial(train, 4, model=partial(Failing, "forward"), compile_config={"backend": "eager"})
    data = edit_batches(regression_batch, [2], nan_in_row(5), 0)
    for guarded, oracle in on_ranks(2, lambda: (run_variant(guard=PRESET, data=data), run_variant(without=[2]))):
        assert_same(guarded, oracle)


def globally_normalised(mse, model, batch):
    rows = torch.tensor(float(len(batch["y"])))
    torch.distributed.all_reduce(rows)
    return mse / rows


@pytest.mark.parametrize("guard", [{"spikes": {"window": 8}}, PRESET], ids=["defaults", "preset"])
def test_a_loss_that_all_reduces_meets_a_spike_with_unequal_rows(guard):
    def data(index):
        batch = regression_batch(index, rows=8 + 2 * dist.get_global_rank())
        return {**batch, "y": batch["y"] + 9 * (index == 11)}

    run_variant = partial(
        train, 13, model=partial(Net, globally_normalised), data=data, device_train_microbatch_size=16, optimizer=SLOWLY
    )
    for guarded, stock in on_ranks(2, lambda: (run_variant(guard=guard), run_variant())):
        assert_same(guarded, stock)
        assert guarded.timeline == [(11, "spike", "warn")]


@pytest.mark.parametrize("name", ["llama", "custom"])
def test_with_the_defaults_a_healthy_run_has_no_extra_pass(name):
    passes = []

    def model():
        made = llama() if name == "llama" else own_ignore_index()
        made.register_forward_pre_hook(lambda *_: passes.append(is_extra_pass()))
        return made

    run = train(
        110,
        guard={"health": {"interval": 25}},
        model=model,
        data=partial(text_batch, rows=16),
        device_train_microbatch_size=16,
    )
    assert run.losses[-1] < run.losses[0] / 2 and passes == [False] * 110


class TestRowsThatBelongTogether:
    LOSSES = {  # noqa: RUF012
        "interleaved pairs": lambda out: out.view(-1, 2).diff().exp().mean(),
        "halves": lambda out: (out[: len(out) // 2] - out[(len(out) + 1) // 2 :]).exp().sum() / len(out),
        "a group's own baseline": lambda out: (out - out.mean()).square().mean(),
        "each row and the next": lambda out: (out - out.roll(1, 0)).exp().mean(),
    }

    @pytest.mark.parametrize("name", LOSSES)
    def test_the_step_is_skipped(self, name):
        def model():
            net = Net()
            net.loss = lambda outputs, batch: self.LOSSES[name](outputs) + 0 * batch["x"].sum()
            return net

        guarded = train(4, guard=PRESET, model=model, data=edit_batches(regression_batch, [1], nan_in_row(2)))
        assert_same(guarded, train(4, model=model, without=[1]))

    def test_a_loader_with_its_own_way_to_split_is_not_tried_row_by_row(self):
        sizes, data = set(), edit_batches(regression_batch, [1], nan_in_row(2))
        loader = DataSpec([data(index) for index in range(3)], split_batch=lambda batch, size: [batch])
        model = partial(Net, lambda mse, _, batch: sizes.add(len(batch["y"])) or mse)
        assert train(3, guard=PRESET, model=model, train_dataloader=loader).skipped == [1] and sizes == {8}


def test_under_expert_parallelism_only_the_bad_row_is_blamed():
    class Exchanging(Net):
        def forward(self, batch):
            sent = batch["x"].repeat(2, 1) + 0 * self.head.bias
            done = self.body(all_to_all_single(torch.empty_like(sent), sent))
            return self.head(all_to_all_single(torch.empty_like(done), done).unflatten(0, (2, -1)).mean(0))

    run, _ = on_ranks(
        2, lambda: train(4, guard=PRESET, model=Exchanging, data=edit_batches(regression_batch, [2], nan_in_row(1), 1))
    )
    assert {(x["rank"], x["row"]) for incident in run.incidents for x in incident["details"] if "row" in x} == {(1, 1)}
    assert run.is_finite and run.error is None


@pytest.mark.parametrize("kind", ["nan", "id"])
def test_a_bad_row_makes_no_rank_compile_again(kind):
    def run():
        compiled_at, now = [], [0]
        clock = At("batch_start", lambda state: now.append(int(state.timestamp.batch)))
        bad_id = edit_batches(partial(token_batch, rows=8), [3], lambda batch: batch["input_ids"][1, 2].fill_(900), 1)
        setup = (
            {"model": llama, "data": bad_id}
            if kind == "id"
            else {"data": edit_batches(regression_batch, [3], nan_in_row(1), 1)}
        )
        backend = {"backend": lambda graph, inputs: compiled_at.append(now[-1]) or graph.forward}
        return train(5, guard=PRESET, callbacks=[clock], compile_config=backend, **setup).timeline, set(compiled_at)

    for timeline, compiled_at in on_ranks(2, run):
        assert [action for _, _, action in timeline] == ["drop"] and compiled_at == {0}


class TestUsersCode:
    @pytest.mark.parametrize("model", [own_ignore_index, mixtral])
    def test_the_model_can_be_copied_and_pickled_at_every_event(self, model):
        left_in_copies = set()

        def copy_model(state):
            twin = copy.deepcopy(state.model)
            for module in twin.modules():
                for name, value in vars(module).items():
                    # A watched MoE layer's copy keeps its own plain method.
                    if isinstance(value, partial) and value.func != getattr(type(module), name).__get__(module):
                        left_in_copies.add(name)
            assert model is own_ignore_index or pickle.loads(pickle.dumps(twin))

        guard = {**PRESET, "loss": {"router_zloss": 0.01 * (model is mixtral)}}
        callbacks = [MoEMonitor(interval=1), *(At(event.value, copy_model) for event in Event)]
        held_out = evaluator([text_batch(9)], "1ba")

        def made():
            net = model()
            net.eval_forward = net.eval_forward if model is mixtral else net.forward
            return net

        run = train(
            2,
            guard=guard,
            model=made,
            data=text_batch,
            faults=[fault("nan_grad", 1)],
            callbacks=callbacks,
            eval_dataloader=held_out,
        )
        assert run.error is None and run.batches == 2 and left_in_copies == set()

    @pytest.mark.parametrize(
        "event", ["fit_start", "batch_start", "before_train_batch", "after_train_batch", "batch_end"]
    )
    def test_it_can_evaluate_at_any_event(self, event):
        def drive(trainer):
            def evaluate(state):
                batch = state.batch
                trainer.eval(evaluator([regression_batch(50)], "1ba"))
                state.batch = batch

            trainer.state.callbacks.insert(0, At(event, evaluate))
            trainer.fit()

        run_variant = partial(train, 12, model=NetWithMetrics, data=harder_from(10), drive=drive, optimizer=SLOWLY)
        assert_same(run_variant(guard=PRESET), run_variant())

    def test_buffers_can_come_and_go_and_a_skip_restores_the_new_ones(self):
        def changes(shift):
            return [
                At("batch_start", lambda state: prune.l1_unstructured(state.model.head, "weight", 0.5), [1]),
                At("batch_start", lambda state: state.model.body.insert(1, nn.BatchNorm1d(8, affine=False)), [2]),
                At("batch_start", lambda state: prune.remove(state.model.head, "weight"), [5 - shift]),
            ]

        data = edit_batches(regression_batch, [3], nan_in_row(0))
        assert_same(train(guard={}, data=data, callbacks=changes(0)), train(without=[3], callbacks=changes(1)))

    def test_a_buffer_may_be_nan_until_it_is_set(self):
        def model():
            net = Net()
            net.register_buffer("threshold", torch.tensor(torch.nan))
            return net

        guarded = train(guard=PRESET, model=model, save_folder="checkpoints", save_interval="2ba")
        assert guarded.error is None and guarded.incidents == []

    @pytest.mark.parametrize("event", ["batch_start", "before_train_batch", "after_train_batch", "batch_end"])
    @pytest.mark.parametrize("change", [lambda lr: lr * 0.5, lambda lr: 0.125], ids=["relative", "outright"])
    def test_lr_scale_applies_once_to_a_rate_that_a_callback_sets(self, event, change):
        def rates(**options):
            used = []

            def watch(state):
                state.optimizers[0].register_step_post_hook(lambda x, *_: used.append(float(x.param_groups[0]["lr"])))

            setting = At(
                event, lambda state: (group := state.optimizers[0].param_groups[0]).update(lr=change(group["lr"]))
            )
            train(4, callbacks=[At("fit_start", watch), setting], **options)
            return used

        assert rates(guard={"lr_scale": 0.25}) == [0.25 * rate for rate in rates()]


class Cache:
    def __init__(self):
        self.length, self.table = 0, None


@dataclass(slots=True)
class Tally:
    count: int = 0


class Awkward(Net):
    """Each of its habits changes something in a forward pass that later passes depend on."""

    HABITS = (
        "counter",
        "list",
        "cache",
        "attribute",
        "generator",
        "teacher",
        "renorm",
        "unsaved buffer",
        "python's rng",
        "last output",
        "numpy",
        "slots",
    )

    def __init__(self, habits):
        super().__init__(batch_norm=True, dropout=0.1)
        self.habits, self._passes, self.history, self.cache = habits, 0, [], Cache()
        self.average, self.generator = torch.zeros(()), torch.Generator().manual_seed(0)
        self.teacher, self.table = nn.Linear(4, 1).requires_grad_(False), nn.Embedding(4, 1, max_norm=0.9)
        self.output, self.settings = BaseModelOutput(last_hidden_state=torch.ones(1)), immutable_dict(weight=2)
        self.counts, self.legacy_rng, self.tally = np.zeros(2), np.random.RandomState(0), Tally()
        self.register_buffer("seen", torch.zeros(()), persistent=False)

    def forward(self, batch):
        return super().forward(batch) + 0.01 * sum(self.habit(name, batch["x"]) for name in self.habits)

    def habit(self, name, x):
        match name:
            case "counter":
                self._passes += 1
                return 1 / self._passes
            case "list":
                self.history.append(x.mean())
                return sum(self.history) / len(self.history)
            case "cache":
                self.cache.length += 1
                self.cache.table = torch.arange(1.0, self.cache.length + 1)
                return 1 / self.cache.table[-1]
            case "attribute":
                return self.average.lerp_(x.mean(), 0.5).clone()
            case "generator":
                return torch.rand((), generator=self.generator)
            case "teacher":
                self.teacher.weight.data = 0.9 * self.teacher.weight.data
                self.teacher.bias.data.add_(0.01)
                return self.teacher(x)
            case "renorm":
                return self.table(torch.arange(4)).mean()
            case "last output":
                earlier, self.output = self.output, BaseModelOutput(last_hidden_state=x)
                return self.settings["weight"] * earlier.last_hidden_state.mean()
            case "numpy":
                self.counts[self.legacy_rng.randint(2)] += 1
                return 1 / float(self.counts @ [1, 2])
            case "slots":
                self.tally.count += 1
                return 1 / self.tally.count
            case "unsaved buffer":
                return 1 / self.seen.add_(1).clone()
        return random.random()


CHANGES = [
    lambda state: state.model.head.requires_grad_(False),
    lambda state: state.model.head.requires_grad_(True),
    lambda state: state.model.head.register_buffer("extra", torch.ones(2)),
    lambda state: state.optimizers[0].param_groups[0].update(lr=state.optimizers[0].param_groups[0]["lr"] * 0.9),
    lambda state: copy.deepcopy(state.model),
]


@pytest.mark.parametrize("seed", range(12))
def test_awkward_models_and_callbacks_keep_their_bits_when_probes_are_forced(seed):
    """The data turns much harder and drifts away, which sets off probes with and without earlier weights."""
    chance = random.Random(seed)
    habits = [name for name in Awkward.HABITS if chance.random() < 0.5] or ["counter"]
    changes = [
        (chance.choice(["batch_start", "batch_end"]), chance.choice(CHANGES), [chance.randrange(20)]) for _ in range(3)
    ]
    probes = []

    def run(**options):
        def model():
            net = Awkward(habits)
            net.register_forward_pre_hook(lambda *_: probes.append(is_extra_pass()))
            return net

        callbacks = [At(*change) for change in changes]
        return train(36, model=model, data=harder_from(14), optimizer=SLOWLY, callbacks=callbacks, **options)

    stock = run()
    for guard in ({"spikes": {"window": 8}}, PRESET):
        probes.clear()
        guarded = run(guard=guard)
        assert_same(guarded, stock)
        assert guarded.rng == stock.rng and any(probes)
