"""A check that raises on one of two ranks is switched off on both, and the run keeps its bits."""

import itertools
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from composer import Event
from composer.utils import dist

from composer_lossguard import MoEMonitor
from composer_lossguard.checks.attention import AttentionWatch
from composer_lossguard.checks.curves import CurveTracker
from composer_lossguard.checks.divergence import Divergence
from composer_lossguard.checks.evaluation import EvalCheck
from composer_lossguard.checks.health.feature import Health
from composer_lossguard.checks.reference import ReferenceMicrobatch
from composer_lossguard.checks.spike_rows import SpikeRows
from composer_lossguard.checks.spikes import Spikes
from composer_lossguard.checks.stability import Stability
from composer_lossguard.data.eval_tokens import EvalTokens
from composer_lossguard.data.naming import RowNames
from composer_lossguard.data.token_search import TokenSearch
from composer_lossguard.errors import RestoreError
from composer_lossguard.libraries.ranks import Ranks
from composer_lossguard.moe.monitor import RouterMonitor
from composer_lossguard.recovery.divergence import DivergenceRollback
from composer_lossguard.recovery.runaway import Runaway
from composer_lossguard.step.check import Check
from composer_lossguard.step.containment import SWITCHED_OFF
from composer_lossguard.step.eval_feature import EvalFeature
from composer_lossguard.step.lockstep import Lockstep
from composer_lossguard.step.module_state import ModuleState
from tests import conftest
from tests.recovery.test_divergence import corrupt, text_run
from tests.support.models import edit_batches, llama, mixtral, regression_batch, token_batch
from tests.support.ranks import on_ranks
from tests.support.training import assert_same, evaluator, fault, mentions, train

pytestmark = pytest.mark.check_raises

NAN_STEP = 2
# Every check is due within a few steps.
DEFAULTS = {"spikes": {"window": 8}, "stability": {"interval": 2}, "health": {"interval": 2}}
UNATTENDED = {**DEFAULTS, "preset": "unattended"}
CHECKS = {
    CurveTracker: UNATTENDED,
    Divergence: DEFAULTS,
    DivergenceRollback: UNATTENDED,
    EvalCheck: DEFAULTS,
    EvalTokens: DEFAULTS,
    Health: DEFAULTS,
    ReferenceMicrobatch: UNATTENDED,
    Runaway: UNATTENDED,
    SpikeRows: DEFAULTS,
    Spikes: DEFAULTS,
    Stability: UNATTENDED,
    TokenSearch: DEFAULTS,
}


def after_two_batches(state, event):
    return event is Event.BATCH_END and state.timestamp.batch == 2


def run(model=llama, data=token_batch, **options):
    held_out = evaluator([token_batch(50)], after_two_batches)
    saving = {"save_folder": "saved", "save_interval": "1ep", "save_overwrite": True}
    return train(4, model=model, data=data, eval_dataloader=held_out, **saving, **options)


def with_a_nan(guard, **options):
    """Run with a bad step, which must still be skipped after a check has gone off."""
    return run(guard=guard, faults=[fault("nan_loss", NAN_STEP)], **options)


@contextmanager
def raising_on_rank_1(owner, name, is_chosen=lambda *args: True):
    """Have a method raise on rank 1. Yield a list that gets an entry for each chosen call, on both ranks."""
    original = getattr(owner, name)
    calls = []

    def method(*args, **kwargs):
        if is_chosen(*args):
            calls.append(name)
            if dist.get_global_rank() == 1:
                raise ZeroDivisionError
        return original(*args, **kwargs)

    with mock.patch.object(owner, name, method):
        yield calls


def assert_contained(by_rank, oracles, where):
    for result, oracle in zip(by_rank, oracles, strict=True):
        assert_same(result, oracle)
        assert result.skipped == [NAN_STEP], where
    warnings = [line for line in by_rank[0].console if SWITCHED_OFF in line]
    assert len(warnings) == 1, (where, warnings)
    assert mentions(warnings[0], "ZeroDivisionError", "rank 1")


def subclasses(base):
    return {found for child in base.__subclasses__() for found in (child, *subclasses(child))}


def test_every_check_is_listed_here():
    checks = subclasses(Check) | subclasses(EvalFeature)
    own = {check for check in checks if check.__module__.startswith("composer_lossguard")}
    assert {check.__name__ for check in own - set(CHECKS)} == {"ContainedEvalCheck"}
    assert conftest.SWITCHED_OFF == SWITCHED_OFF


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_in_its_constructor_and_in_each_hook(check):
    base = Check if issubclass(check, Check) else EvalFeature
    hooks = [name for name in dir(base) if not name.startswith("_") and name not in ("is_due", "counts_after_failure")]
    own_hooks = [name for name in hooks if getattr(check, name) is not getattr(base, name)]

    def runs():
        results = {}
        for name in ("__init__", *own_hooks):
            with raising_on_rank_1(check, name) as calls:
                results[name] = with_a_nan(CHECKS[check])
            assert calls, name
        return results, run(without=[NAN_STEP])

    results, oracles = zip(*on_ranks(2, runs), strict=True)
    for name in results[0]:
        assert_contained([by_hook[name] for by_hook in results], oracles, name)


def test_in_place_of_each_of_its_collectives():
    def is_collective_of_a_check(ranks, collective):
        return isinstance(getattr(ranks._agree, "__self__", None), Lockstep)

    def runs():
        results = []
        for chosen in itertools.count():
            numbers = itertools.count()

            def is_chosen(*args, numbers=numbers, chosen=chosen):
                return is_collective_of_a_check(*args) and next(numbers) == chosen

            with raising_on_rank_1(Ranks, "announce", is_chosen) as calls:
                result = with_a_nan(DEFAULTS, layout="fsdp2")
            if not calls:
                return results, run(without=[NAN_STEP], layout="fsdp2")
            results.append(result)

    results, oracles = zip(*on_ranks(2, runs), strict=True)
    assert len(results[0]) >= 5
    for number, by_rank in enumerate(zip(*results, strict=True)):
        assert_contained(by_rank, oracles, number)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (AttentionWatch, "_measure_call"),
        (RowNames, "_record_samples"),
        (Stability, "_wrap_first_forward"),
        (RouterMonitor, "_start_watch"),
        (RouterMonitor, "_count"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_in_a_part_that_runs_outside_the_hooks(owner, name):
    def runs():
        with raising_on_rank_1(owner, name):
            guarded = with_a_nan(DEFAULTS, model=mixtral, callbacks=[MoEMonitor(interval=1)])
        return guarded, run(model=mixtral, without=[NAN_STEP])

    assert_contained(*zip(*on_ranks(2, runs), strict=True), name)


def test_a_bad_token_is_still_skipped_if_it_cannot_be_named():
    data = edit_batches(token_batch, [NAN_STEP], lambda batch: batch["input_ids"][0, 0].fill_(10**6), 1)

    def runs():
        with raising_on_rank_1(RowNames, "_add_names"):
            guarded = run(guard=DEFAULTS, data=data)
        return guarded, run(without=[NAN_STEP])

    assert_contained(*zip(*on_ranks(2, runs), strict=True), "naming")


def test_the_control_switches_nothing_off():
    for guard in (DEFAULTS, UNATTENDED):
        result = on_ranks(2, partial(with_a_nan, guard))[0]
        assert not any(SWITCHED_OFF in line for line in result.console)


def test_a_state_that_cannot_be_put_back_after_a_probe_ends_the_run():
    data = edit_batches(regression_batch, range(10, 99), lambda batch: batch["y"].add_(9))
    with mock.patch.object(ModuleState, "restore", side_effect=ZeroDivisionError):
        result = train(40, guard=UNATTENDED, data=data, optimizer=partial(torch.optim.SGD, lr=1e-3))
    assert isinstance(result.error, RestoreError)


@pytest.mark.parametrize("check", [CurveTracker, Runaway, DivergenceRollback], ids=lambda check: check.__name__)
def test_in_the_step_that_would_lead_to_a_rollback(check):
    """The first step in which a check is due is the one where the other rank would go its own way."""

    def is_due(instance, step):
        return instance.is_due(step, step.verdict)

    def run_too_hot():
        damage = [] if check is Runaway else corrupt(30)
        with raising_on_rank_1(check, "after_step", is_due) as calls:
            result = text_run(60, 1.0 if check is Runaway else 0.01, guard={"preset": "unattended"}, callbacks=damage)
        assert calls
        return result

    first, second = on_ranks(2, run_too_hot)
    assert first.state == second.state
    assert sum(SWITCHED_OFF in line for line in first.console) == 1


def test_a_check_cannot_have_a_hook_that_acts():
    with pytest.raises(TypeError, match="retry"):
        type("Retrying", (Check,), {"retry": lambda *_: None})
