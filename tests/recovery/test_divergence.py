"""Runs that really diverge are saved, and runs whose data changes are left alone."""

import json
import math
import re
import shutil
from functools import cache, partial
from pathlib import Path
from statistics import median

import pytest
import torch
import transformers
from composer.algorithms import GradientClipping
from composer.callbacks import LRMonitor
from composer.optim import CosineAnnealingWarmRestartsScheduler, DecoupledAdamW
from llmfoundry.registry import schedulers

from composer_lossguard.checks.curves import Curves
from composer_lossguard.cli.report.summary import read_run
from composer_lossguard.options.sections import SpikeOptions
from tests.support.models import SMALL, Net, as_composer_model, edit_batches, regression_batch
from tests.support.ranks import on_ranks
from tests.support.training import FOLDER, At, assert_same, barrier, fault, stopping_at, train
from tests.support.zoo import hf_llama, text_batch

PRESET = {"preset": "unattended"}
wide = partial(regression_batch, rows=64)
run = partial(
    train, 100, data=wide, device_train_microbatch_size=64, optimizer=partial(torch.optim.SGD, lr=0.002, momentum=0.5)
)
SAVING = {"save_folder": "checkpoints", "save_interval": "10ba", "save_num_checkpoints_to_keep": 1}


def rolling(max_rollbacks=2, **more):
    return {"rollback": {"max_rollbacks": max_rollbacks, "interval": 10, **more}}


def corrupt(*batches, event="batch_start"):
    """A finite error in the weights, on whichever ranks hold them. At `after_train_batch` it is the update's."""

    def scale(state):
        for weight in state.model.parameters():
            weight.data.mul_(-6)

    return [At(event, scale, batches)]


def comparison_of(incident):
    return next(detail for detail in incident["details"] if "blame" in detail)


def restored(run):
    return [x["restored_batch"] for incident in run.incidents for x in incident["details"] if "restored_batch" in x]


def last_loss(result):
    return sum(result.losses[-20:]) / 20


def kept():
    return sorted(path.name for path in Path("checkpoints").glob("ep*"))


class TestDamagedWeights:
    @pytest.mark.parametrize("spikes", ["warn", "skip", "clip", "ignore"])
    def test_they_are_rolled_back_exactly_after_two_spikes_and_four_probes(self, spikes):
        guarded = run(guard={**rolling(lr_factor=0.25), "spikes": spikes}, callbacks=corrupt(53))
        assert_same(guarded, run(without=range(50, 59)))
        (rollback,) = guarded.incidents_with(action="rollback")
        comparison = comparison_of(rollback)
        assert (rollback["batch"], rollback["cause"], comparison["blame"]) == (58, "divergence", "weights")
        assert comparison["current_on_new"] > 5 * comparison["earlier_on_new"]
        assert set(guarded.metrics["lossguard/lr_scale"]) == {1}, "a one-off is no reason to lower the rate"

    def test_a_suspicion_in_the_last_step_is_settled_on_the_older_microbatch(self):
        guarded = run(guard=rolling(), callbacks=corrupt(98))
        assert guarded.error is None
        assert guarded.timeline[-1] == (99, "divergence", "rollback")
        assert_same(guarded, run(without=range(90, 100)))

    def test_checkpoints_that_cannot_be_read_do_not_clear_them(self):
        def tear(state):
            for path in Path("checkpoints").glob("ep*"):
                path.write_bytes(b"PK")

        guarded = run(guard=rolling(snapshots=0), callbacks=[*corrupt(53), At("batch_start", tear, [53])], **SAVING)
        assert guarded.error.cause == "divergence"
        assert guarded.timeline[-1] == (58, "divergence", "halt")

    def test_unguarded_they_do_harm(self):
        assert not last_loss(run(callbacks=corrupt(90))) < 2 * last_loss(run())

    @pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp1_flat", "fsdp2"])
    @pytest.mark.parametrize(("snapshots", "fp16_scale"), [(2, None), (2, 4.0), (0, None)])
    def test_every_rank_goes_back_alike_to_a_snapshot_or_a_checkpoint(self, layout, snapshots, fp16_scale):
        run_variant = partial(train, 50, **run.keywords, layout=layout, fp16_scale=fp16_scale)
        guard = {**rolling(snapshots=snapshots), "spikes": "clip"}
        saving = {} if snapshots else SAVING
        faults = [fault("divergence", 43, "all", magnitude=4, module="head")]
        for guarded, oracle in on_ranks(
            2, lambda: (run_variant(guard=guard, faults=faults, **saving), run_variant(without=range(40, 49)))
        ):
            assert_same(guarded, oracle)
            assert guarded.timeline[-1] == (48, "divergence", "rollback") and guarded.batches == 50

    def test_a_halt_says_what_was_tried_and_keeps_the_good_checkpoint(self):
        guarded = run(guard=rolling(1), callbacks=corrupt(41, 72), **SAVING)
        assert [x[::2] for x in guarded.timeline if x[1] == "divergence"] == [(46, "rollback"), (77, "halt")]
        assert kept() == ["ep0-ba70-rank0.pt"]
        for words in ("ep0-ba70-rank0.pt", "no rollback", "batch 46", "Nothing points at the learning rate"):
            assert words in str(guarded.error)

    def test_by_default_it_warns_keeps_the_good_checkpoint_and_says_so_last(self):
        frozen = {"optimizer": partial(torch.optim.SGD, lr=1e-7), "callbacks": corrupt(45)}
        guarded = run(guard={}, **frozen, **SAVING)
        assert_same(guarded, run(**frozen))
        assert len(guarded.incidents_with(cause="divergence", action="warn")) == 1
        assert kept() == ["ep0-ba100-rank0.pt", "ep0-ba40-rank0.pt"]
        assert "ended diverged" in guarded.console[-1] and "ep0-ba40-rank0.pt" in guarded.console[-1]

    def test_raise_halts_on_damage_and_not_on_new_data(self):
        assert run(guard={"divergence": "raise"}, callbacks=corrupt(45)).error.cause == "divergence"
        assert run(guard={"divergence": "raise"}, data=harder(range(45, 100))).error is None


def harder(batches):
    return edit_batches(wide, batches, lambda batch: batch["y"].add_(3 * (-1) ** torch.arange(64)[:, None]))


class TestChangedData:
    @pytest.mark.parametrize("batches", [range(45, 100), [*range(40, 60), *range(80, 100)], range(40, 100, 3)], ids=str)
    def test_it_is_trained_on_and_spends_nothing(self, batches):
        guarded = run(guard={**PRESET, "spikes": "warn"}, data=harder(batches))
        assert_same(guarded, run(data=harder(batches)))
        assert {x[1:] for x in guarded.timeline} == {("spike", "warn")}
        assert len(guarded.incidents) <= 12

    def test_skipping_gives_way_to_a_lasting_shift_and_to_a_minority_source(self):
        assert run(guard={"spikes": "skip"}, data=harder(range(45, 100))).skipped == list(range(45, 53))
        assert run(guard={"spikes": "skip"}, data=harder(range(40, 100, 8))).skipped == [40, 48, 56]

    def test_a_stretch_of_nan_data_keeps_the_weights(self):
        broken = edit_batches(wide, range(50, 66), lambda batch: batch["x"].fill_(math.nan))
        guarded = run(guard=rolling(), data=broken)
        assert_same(guarded, run(without=range(50, 66)))
        assert comparison_of(guarded.incidents[10])["blame"] == "data"


def text_run(steps, rate, **options):
    def warm_up(state, ssr=1.0):
        return min(1, (int(state.timestamp.batch) + 1) / 40)

    settings = {
        "model": lambda: as_composer_model(hf_llama(hidden_size=32)),
        "data": partial(text_batch, rows=16, length=16),
        "device_train_microbatch_size": 16,
        "optimizer": partial(torch.optim.AdamW, lr=rate, betas=(0.9, 0.95), weight_decay=0),
        "schedulers": warm_up,
        "algorithms": [GradientClipping("norm", 1.0)],
    }
    return train(steps, **{**settings, **options})


@pytest.mark.parametrize("guard", [{}, PRESET], ids=["defaults", "unattended"])
@pytest.mark.parametrize(("factor", "is_accepted"), [(2.5, True), (10, False)])
def test_no_data_explains_a_loss_far_above_a_uniform_guess(guard, factor, is_accepted):
    def data(index):
        return {**text_batch(index, rows=4, length=16), "weight": torch.full((4,), 1.0 if index < 30 else factor)}

    def model():
        net = as_composer_model(hf_llama(hidden_size=32))
        forward, loss = net.forward, net.loss
        net.forward = lambda batch: forward({key: batch[key] for key in ("input_ids", "labels")})
        net.loss = lambda outputs, batch: loss(outputs, batch) * batch["weight"][0]
        return net

    guarded = text_run(60, 1e-4, guard=guard, model=model, data=data)
    messages = [incident["message"] for incident in guarded.incidents_with(cause="divergence")]
    assert guarded.error is None and not guarded.incidents_with(action="rollback")
    assert ["uniform guess" in message for message in messages] == [True] * (not is_accepted)


class TestNoise:
    @staticmethod
    def with_stretch(change):
        def edit(batch):
            ids = change(batch["input_ids"], torch.Generator().manual_seed(int(batch["input_ids"].sum())))
            batch.update(input_ids=ids, labels=ids.clone())

        return edit_batches(partial(text_batch, rows=16, length=16), range(70, 85), edit)

    @pytest.mark.parametrize(
        "noise",
        [
            lambda ids, generator: torch.randint(64, ids.shape, generator=generator),
            lambda ids, generator: ids.flatten()[torch.randperm(256, generator=generator)].view_as(ids),
        ],
        ids=["uniform", "shuffled"],
    )
    def test_it_is_trained_on_and_not_taken_for_damaged_weights(self, noise):
        guarded = text_run(120, 0.01, data=self.with_stretch(noise), schedulers=None, guard=PRESET)
        assert guarded.error is None and not restored(guarded)
        assert guarded.timeline[0][:2] == (70, "spike") and set(guarded.metrics["lossguard/lr_scale"]) == {1}

    def test_a_new_language_with_as_high_a_loss_is_learnt(self):
        guarded = text_run(90, 0.01, guard=PRESET, data=self.with_stretch(lambda ids, _: ids + 30))
        assert not restored(guarded) and guarded.losses[70] > math.log(64) > guarded.losses[84]


class TestTooHighARate:
    @staticmethod
    @cache
    def tuned():
        return last_loss(text_run(300, 0.01))

    @pytest.mark.parametrize("more", [{}, {"schedulers": None}], ids=["warmed up", "cold"])
    def test_most_of_the_damage_is_undone(self, more):
        guarded = text_run(300, 1.0, guard=PRESET, **more)
        advice = read_run(FOLDER).advice[0]
        stock = last_loss(text_run(300, 1.0, **more))
        assert stock > 1.1 * self.tuned() and (stock - last_loss(guarded)) / (stock - self.tuned()) > 0.75
        assert guarded.error is None and guarded.metrics["lossguard/lr_scale"][-1] <= 0.25
        advised = float(re.search(r"optimizer.lr: (\d+\.\d+)", advice)[1])
        assert advised <= 0.25 and "lr_scale" not in advice

    def test_a_model_whose_qk_norm_holds_its_logits_down_is_saved_too(self):
        def model():
            shape = {**SMALL, "hidden_size": 32, "num_hidden_layers": 1, "num_key_value_heads": 2, "head_dim": 16}
            return as_composer_model(transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**shape, use_cache=False)))

        guarded = text_run(300, 1.0, model=model, guard=PRESET)
        assert last_loss(guarded) < 0.9 * last_loss(text_run(300, 1.0, model=model))
        assert "weight_size" in [x["details"][0]["sign"] for x in guarded.incidents_with(cause="instability")]

    def test_a_run_that_is_nearly_over_goes_back_to_its_best_weights_and_not_to_the_start(self):
        run_variant = partial(
            text_run, 95, 0.003, schedulers=lambda state, ssr=1.0: 300 ** (int(state.timestamp.batch) / 85)
        )
        guarded = run_variant(guard=PRESET)
        assert restored(guarded) == [50]
        assert guarded.losses[-1] < run_variant().losses[-1]

    def test_the_message_gives_the_rates_that_are_used(self):
        used = []
        watch = At("after_train_batch", lambda state: used.append(state.optimizers[0].param_groups[0]["lr"]))
        guarded = text_run(200, 2.0, guard={**PRESET, "lr_scale": 0.5}, schedulers=None, callbacks=[watch])
        rollback = guarded.incidents_with(action="rollback")[-1]
        assert f"lowered from {used[rollback['batch']]:.3g} to {used[-1]:.3g}" in rollback["message"]

    def test_a_new_start_warms_up_for_a_third_of_a_short_run(self):
        guarded = text_run(210, 2.0, guard=PRESET, schedulers=None)
        rollback = guarded.incidents_with(action="rollback")[-1]
        scales = guarded.metrics["lossguard/lr_scale"][rollback["batch"] + 1 :]
        assert scales.index(max(scales)) + 1 == 70

    def test_by_default_the_layer_and_the_remedy_are_named_and_nothing_changes(self):
        guarded = text_run(40, 1.0, guard={})
        assert_same(guarded, text_run(40, 1.0))
        (detail,) = (
            x["details"][0] for x in guarded.incidents_with(cause="instability") if "attention" in x["message"]
        )
        assert detail["layer"] == "model.model.layers.0.self_attn" and "learning rate" in detail["remedy"]

    @staticmethod
    def jumping(state, ssr=1.0):
        return 1000 if int(state.timestamp.batch) >= 45 else 1

    def test_the_cut_and_the_spent_budget_survive_a_restart(self):
        run_variant = partial(run, guard={**PRESET, **rolling(8, lr_factor=0.25)}, schedulers=self.jumping)
        straight = run_variant()
        resuming = {"save_folder": "checkpoints", "save_interval": "70ba", "autoresume": True}
        run_variant(drive=stopping_at(70), **resuming)
        resumed = run_variant(keep_log=True, **resuming)
        assert_same(resumed, straight)
        assert resumed.metrics["lossguard/rollbacks"][0] == 2
        assert resumed.metrics["lossguard/lr_scale"][-1] == pytest.approx(1e-3)

    @pytest.mark.parametrize("name", sorted(schedulers.get_all()))
    def test_the_cut_holds_under_every_scheduler(self, name):
        settings = {"t_warmup": "5ba"}
        if name == "inv_sqrt_with_warmup":
            settings |= {"t_scale": "50ba", "t_cooldown": "10ba"}
        used = []
        watch = At("after_train_batch", lambda state: used.append(state.optimizers[0].param_groups[0]["lr"]))
        options = {
            "schedulers": schedulers.get(name)(**settings),
            "callbacks": [watch, *corrupt(41, 50, event="after_train_batch")],
        }
        guarded = run(guard=rolling(lr_factor=0.25), **options)
        first, second = guarded.incidents_with(action="rollback")
        assert "lowered" not in first["message"] and "set divergence: ignore" in second["message"]
        after = used[second["batch"] + 1 :]
        assert 0 < after[0] < after[5] < max(after) <= 0.25 * max(used) * 1.0001


class TestWarmRestarts:
    def test_the_rise_after_a_restart_is_left_alone(self):
        def few(index):
            return text_batch(index % 4, rows=16, length=16)

        run_variant = partial(text_run, 200, 0.03, data=few, schedulers=CosineAnnealingWarmRestartsScheduler("80ba"))
        stock = run_variant()
        assert median(stock.losses[160:176]) > 2 * median(stock.losses[144:160])
        guarded = run_variant(guard=PRESET)
        assert not guarded.incidents_with(action="rollback") and guarded.metrics["lossguard/lr_scale"][-1] == 1


class TestLrScale:
    @staticmethod
    def at(rate):
        return partial(DecoupledAdamW, lr=rate, weight_decay=1e-3)

    def test_it_equals_a_lower_rate_and_other_callbacks_see_it(self):
        def decay(state, ssr=1.0):
            return 0.5 ** int(state.timestamp.batch)

        scaled = train(guard={"lr_scale": 0.25}, optimizer=self.at(0.04), schedulers=decay, callbacks=[LRMonitor()])
        lower = train(optimizer=self.at(0.01), schedulers=decay, callbacks=[LRMonitor()])
        assert_same(scaled, lower)
        assert scaled.metrics["lr-DecoupledAdamW/group0"] == lower.metrics["lr-DecoupledAdamW/group0"]

    def test_a_checkpoint_neither_overrides_it_nor_applies_it_twice(self):
        run_variant = partial(
            train, 12, optimizer=self.at(0.04), save_folder="checkpoints", save_interval="4ba", autoresume=True
        )
        for stop in (4, 8, 12):
            resumed = run_variant(guard={"lr_scale": 0.25}, drive=stopping_at(stop))
        assert_same(resumed, train(12, optimizer=self.at(0.01)))

    def test_a_new_rate_that_the_checkpoint_overrides_is_called_out(self):
        run_variant = partial(train, guard={}, save_folder="checkpoints", save_interval="4ba", autoresume=True)
        run_variant(optimizer=self.at(0.04), drive=stopping_at(4))
        (line,) = run_variant(optimizer=self.at(0.01)).console
        assert "0.04, has overridden the configured 0.01" in line and "lr_scale: 0.25" in line


@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp2"])
def test_a_clipped_spike_has_the_usual_norm(layout):
    def norms():
        before = []

        def measure(optimizer, *_):
            local = (
                getattr(p.grad, "to_local", p.grad.detach)()
                for p in optimizer.param_groups[0]["params"]
                if p.grad is not None
            )
            square = sum(x.square().sum() for x in local)
            if layout != "ddp":
                torch.distributed.all_reduce(square)
            before.append(float(square.sqrt()))

        watch = At("fit_start", lambda state: state.optimizers[0].register_step_post_hook(measure))
        options = {"layout": layout, "callbacks": [watch], "faults": [fault("spike", 38, 1)], "model": Net}
        return train(40, **run.keywords, guard={"spikes": "clip"}, **options), before

    for guarded, used in on_ranks(2, norms):
        (incident,) = guarded.incidents_with(action="clip")
        usual = next(x["expected"] for x in incident["details"] if x.get("signal") == "grad_norm")
        assert used[38] == pytest.approx(usual, rel=1e-4) and guarded.metrics["lossguard/grad_norm"][38] > 10 * usual


def test_a_spike_that_the_run_has_clipped_enough_is_left_as_it_is():
    def run_variant(**options):
        return train(
            40, **run.keywords, faults=[fault("spike", 38)], algorithms=[GradientClipping("norm", 1.0)], **options
        )

    guarded = run_variant(guard={"spikes": "clip"})
    assert_same(guarded, run_variant())
    assert guarded.timeline == [(38, "spike", "warn")]


@pytest.mark.parametrize("layout", ["ddp", "fsdp1"])
def test_a_restart_in_the_middle_of_a_skip_streak_recovers_from_the_good_checkpoint(layout):
    wreck = At("batch_start", lambda state: [weight.data.mul_(1e30) for weight in state.model.parameters()], [10])
    saving = {
        "save_folder": "checkpoints",
        "save_interval": "4ba",
        "save_num_checkpoints_to_keep": 1,
        "autoresume": True,
    }

    def runs():
        run_variant = partial(train, 26, layout=layout)
        run_variant(guard=rolling(), callbacks=[wreck], drive=stopping_at(17), **saving)
        resumed = run_variant(guard=rolling(), keep_log=True, **saving)
        about = json.loads((FOLDER / "run.json").read_text())
        barrier()
        shutil.rmtree(FOLDER, ignore_errors=True)
        return resumed, run_variant(without=range(8, 21)), about

    for resumed, oracle, about in on_ranks(2, runs):
        assert_same(resumed, oracle)
        assert "ep0-ba8" in resumed.incidents_with(action="rollback")[0]["message"]
        assert [start["batch"] for start in about["starts"]] == [0, 16]


@pytest.mark.parametrize("guard", [{"divergence": "raise"}, rolling()], ids=["raise", "rollback"])
def test_a_probe_that_lacks_what_a_callback_adds_to_the_batch_blames_no_weights(guard):
    """As in DPO, a callback supplies a term of the loss inside the step. The weights stand still."""

    def add_reference(state):
        state.batch["offset"] = 9.0 if int(state.timestamp.batch) >= 50 else 0.0

    model = partial(Net, shape_loss=lambda mse, _, batch: mse + batch.get("offset", 100.0))
    still = partial(torch.optim.SGD, lr=1e-9)
    guarded = run(guard=guard, model=model, optimizer=still, callbacks=[At("before_forward", add_reference)])
    messages = [incident["message"] for incident in guarded.incidents_with(cause="divergence")]
    assert guarded.error is None
    assert messages and all("no probe shows" in message for message in messages)


@pytest.mark.parametrize(("last_level", "is_diverged"), [(0.0, False), (9.0, True)])
def test_a_term_that_dips_below_0_sets_no_best(last_level, is_diverged):
    def with_constraint(mse, _, batch):
        step = int(batch["index"][0])
        constraint = 0 * mse + (0.0 if step < 10 else -4.0 if step < 50 else last_level)
        return {"total": mse + 5 + constraint, "task": mse + 5, "constraint": constraint}

    guarded = run(guard={}, model=partial(Net, shape_loss=with_constraint), callbacks=corrupt(50) * is_diverged)
    assert bool(guarded.incidents_with(cause="divergence")) == is_diverged
    if not is_diverged:
        assert not json.loads((FOLDER / "run.json").read_text())["is_diverged"]


def test_a_rollback_to_the_initial_weights_does_not_forget_the_kind_of_loss():
    """After it the loss may be wild from the first step on, and would then pass for one that is meant to rise."""
    curves = Curves(SpikeOptions(), learns_sources=False)
    at_the_start = curves.state_dict()
    for loss in [4.8, 4.7] * 4:
        curves.observe(loss, 1.0)
    curves.go_back_to(at_the_start)
    for loss in [4.8, 30.0] * 4:
        curves.observe(loss, 1.0)
    assert curves.trend.began_above_zero


@pytest.mark.parametrize(("value", "is_added"), [(-1e-6, True), (-4.0, False), (-math.inf, True)])
def test_a_dip_that_is_tiny_or_untrained_or_skipped_does_not_count(value, is_added):
    def with_term(mse, _, batch):
        term = torch.tensor(value if int(batch["index"][0]) == 3 else 0.0)
        return {"total": mse + term if is_added else mse, "task": mse, "other": term}

    guarded = train(6, guard={}, model=partial(Net, shape_loss=with_term), drive=stopping_at(5))
    assert guarded.extra["sections"]["curves"]["trend"]["has_dipped"] is False
