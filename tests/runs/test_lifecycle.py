"""Any options, any faults and any order of calls on one Trainer: it trains or it halts, and the report reads."""

import random
from functools import partial
from pathlib import Path

import pytest
import torch
from composer.algorithms import EMA, GradientClipping
from composer.optim import CosineAnnealingWithWarmupScheduler

from composer_lossguard import MoEBalancer, MoEMonitor, TrainingHalted
from composer_lossguard.cli.report.page import write_page
from composer_lossguard.cli.report.summary import read_run
from tests.support.models import NetWithMetrics, edit_batches, llama, mixtral, regression_batch, token_batch
from tests.support.ranks import on_ranks
from tests.support.training import FOLDER, evaluator, fault, state_tensors, train

STEPS = 30
IN_ANY_MODEL = ("nan_loss", "inf_loss", "nan_grad", "spike", "nan_weight", "divergence")


def draw_guard(pick):
    rollback = {
        "max_rollbacks": pick([0, 1, 8]),
        "interval": pick([1, 4, 50]),
        "snapshots": pick([0, 1, 2]),
        "max_steps_undone": pick([None, 1, 6]),
        "keep_cut": pick([True, False]),
    }
    return {
        "preset": pick(["default", "unattended"]),
        "action": pick(["skip", "skip", "skip", "raise", "warn"]),
        "max_consecutive_skips": pick([0, 2, 10]),
        "skip_backward": pick([False, False, True]),
        "replay": pick(["never", "diagnose", "retry"]),
        "lr_scale": pick([1, 1, 0.5]),
        "spikes": {"action": pick(["warn", "skip", "clip", "ignore"]), "window": 8},
        "divergence": pick(["warn", "warn", "raise", "ignore"]),
        "tokens": pick(["skip", "skip", "replace", "raise"]),
        "rows": pick(["skip", "drop"]),
        "health": {"action": pick(["warn", "warn", "raise", "ignore"]), "interval": pick([3, 100])},
        "rollback": rollback,
    }


def draw_run(chance, ranks):
    """A function that gives new options for `train`, since callbacks and algorithms serve one Trainer."""
    pick = chance.choice
    model = pick([NetWithMetrics, partial(NetWithMetrics, batch_norm=True, dropout=0.1), llama, mixtral])
    has_tokens = model in (llama, mixtral)
    data = token_batch if has_tokens else regression_batch
    if has_tokens:
        data = edit_batches(data, chance.sample(range(STEPS), pick([0, 3, 20])), lambda x: x["labels"].fill_(-100))
    faults = [
        fault(
            pick(IN_ANY_MODEL + ("bad_token",) * has_tokens),
            chance.randrange(STEPS),
            pick([*range(ranks), "all"]),
            repeat=pick([1, 1, 4, 14]),
            transient=pick([False, True]),
        )
        for _ in range(chance.randrange(5))
    ]
    algorithms = chance.sample([partial(EMA, half_life="3ba"), partial(GradientClipping, "norm", 1.0)], pick([0, 1]))
    callbacks = chance.sample([MoEBalancer, partial(MoEMonitor, interval=2)], pick([0, 1, 2]) * (model is mixtral))
    saving = {"save_folder": "saved", "save_interval": "5ba", "save_num_checkpoints_to_keep": pick([-1, 1, 2])}
    options = {
        "guard": draw_guard(pick),
        "faults": faults,
        "model": model,
        "data": data,
        "optimizer": partial(torch.optim.AdamW, lr=pick([0.01, 0.01, 3.0])),
        "schedulers": pick([None, CosineAnnealingWithWarmupScheduler("4ba")]),
        "layout": pick(["ddp", "fsdp2"]) if ranks > 1 and model in (NetWithMetrics, llama) else "ddp",
        "fp16_scale": None if has_tokens else pick([None, None, 4.0]),
        "device_train_microbatch_size": pick([2, 4]),
        **pick([{}, {**saving, "save_overwrite": True}]),
    }
    if options["layout"] == "fsdp2":  # Composer itself cannot evaluate an EMA model there
        algorithms = [make for make in algorithms if make.func is not EMA]
    eval_interval = pick(["7ba", "1ep"])
    return lambda: {
        **options,
        "algorithms": [make() for make in algorithms],
        "callbacks": [make() for make in callbacks],
        "eval_dataloader": None if has_tokens else evaluator([regression_batch(99)], eval_interval),
    }


CALLS = {
    "fit on": lambda trainer: trainer.fit(duration="12ba"),
    "fit anew": lambda trainer: trainer.fit(duration="12ba", reset_time=True),
    "evaluate": lambda trainer: trainer.state.evaluators and trainer.eval(),
    "save": lambda trainer: trainer.save_checkpoint("by-hand.pt"),
}


def live_through(seed, ranks=1):
    """The halts, which every rank must agree on."""
    chance, halts = random.Random(seed), []
    options = draw_run(chance, ranks)

    def drive(trainer):
        for call in [lambda trainer: trainer.fit(duration=f"{STEPS}ba"), *chance.choices([*CALLS.values()], k=2)]:
            try:
                call(trainer)
            except TrainingHalted as halt:
                halts.append(str(halt))
            else:
                is_finite = all(x.isfinite().all() for x in state_tensors(trainer.state).values())
                assert is_finite or halts or options()["guard"]["action"] == "warn"

    def drive_and_save(trainer):
        drive(trainer)
        trainer.save_checkpoint("last/state.pt")

    assert train(STEPS, drive=drive_and_save, **options()).error is None
    (saved,) = Path("last").iterdir()  # a file, or a folder of shards
    assert train(STEPS, drive=drive, keep_log=True, load_path=str(saved), **options()).error is None
    run = read_run(FOLDER)
    write_page(run, Path("report.html"))
    assert run.as_json()["verdict"] != "unfinished" and run.damaged_lines == 0
    return halts


@pytest.mark.parametrize("seed", range(8))
def test_one_rank_trains_or_halts_with_a_reason(seed):
    assert all(live_through(seed))


@pytest.mark.parametrize("seed", range(3))
def test_two_ranks_halt_alike(seed):
    first, second = on_ranks(2, partial(live_through, seed, ranks=2))
    assert first == second
