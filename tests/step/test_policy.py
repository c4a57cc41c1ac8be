"""Deciding, without a Trainer."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from composer_lossguard.options.sections import GuardOptions
from composer_lossguard.reporting.causes import TRAITS, Action, Cause
from composer_lossguard.reporting.stored_state import StoredState
from composer_lossguard.step.evidence import Comparison, Evidence, Inquiry
from composer_lossguard.step.policy import Policy


def faulty(*causes, **more):
    return Evidence(frozenset(causes), **more)


STEPS = {
    ".": Evidence(loss=2.0, grad_norm=1.0, rows=8),
    "x": faulty(Cause.NONFINITE_LOSS),
    "e": faulty(Cause.EMPTY_BATCH),
    "t": faulty(Cause.BAD_TOKEN),
    "o": faulty(Cause.NONFINITE_GRAD, loss=2.0, loss_scale=64.0, backoff=0.5),
    "^": Evidence(loss=50.0, grad_norm=1.0),
    "A": Evidence(loss=2.0, grad_norm=500.0),
    "w": faulty(Cause.NONFINITE_STATE, Cause.NONFINITE_LOSS),
    "d": Evidence(loss=2.0, grad_norm=1.0, rows=8, dropped_rows=2, dropped_for=frozenset({Cause.BAD_TOKEN})),
    "D": Evidence(loss=2.0, grad_norm=1.0, rows=8, dropped_rows=3, dropped_for=frozenset({Cause.BAD_TOKEN})),
    "r": faulty(Cause.TRANSIENT, loss=50.0, grad_norm=1.0),
}
LETTERS = {"take": ".", "skip": "s", "warn": "!", "clip": "c", "rollback": "R", "halt": "H"}
NO_EXPERIMENT = Comparison()
WORSE = Comparison(current_on_new=50.0, earlier_on_new=2.0, current_on_old=50.0, earlier_on_old=2.0)
NEW_DATA = Comparison(current_on_new=50.0, earlier_on_new=50.0, current_on_old=2.0, earlier_on_old=2.0)


def stored(policy):
    return StoredState("loss_guard", policy.sections)


def fresh(**options):
    policy = Policy(GuardOptions(**options))
    policy.course.fallbacks.snapshots.append(policy.course.fallback(0))
    return policy


def take(policy, evidence, seen=NO_EXPERIMENT):
    """One step, as the loop runs it. Returns what became of it."""
    before = repr(stored(policy).state_dict())
    decision = policy.decide(evidence)
    assert repr(stored(policy).state_dict()) == before, "deciding must not remember"
    suspicion = policy.commit(evidence, decision, scheduled_rate=0.1)
    if suspicion is None:
        return decision.action
    ruling = policy.course.rule(suspicion, seen)
    if ruling.target:
        policy.curves.begin_again()
        policy.course.follow_rollback(suspicion, ruling, policy.budgets.steps)
    else:
        policy.course.follow(suspicion, ruling)
    is_overruled = ruling.action in (Action.ROLLBACK, Action.HALT) or decision.action is Action.ROLLBACK
    return ruling.action if is_overruled else decision.action


def decisions(steps, seen=NO_EXPERIMENT, **options):
    policy = fresh(**options)
    return "".join(LETTERS[take(policy, STEPS[step], seen).value] for step in steps)


TWO = {"max_consecutive_skips": 2}
SHARE = {"max_consecutive_skips": 1, "skip_window": 10, "max_skip_fraction": 0.3}
SKIPPING = {"spikes": {"action": "skip", "window": 8}}


@pytest.mark.parametrize(
    ("steps", "options", "expected"),
    [
        ("xx.xx.xxx", TWO, "ss.ss.ssH"),
        ("xet", TWO, "ssH"),
        ("x", {"max_consecutive_skips": 0}, "H"),
        ("xoxooox", TWO, "s.s...H"),
        ("x.x.x.x", SHARE, "s.s.s.H"),
        ("x.x.x.....x.x", SHARE, "s.s.s.....s.s"),
        ("xx.x", {**TWO, "skip_window": 10, "max_skip_fraction": 0}, "ss.H"),
        ("xxxxxxxxx", {**TWO, "rollback": {"max_rollbacks": 2}}, "ssRssRssH"),
        ("x.x.x.x.x.x", {**SHARE, "rollback": {"max_rollbacks": 1}}, "s.s.s.R.s.s"),
        ("ttt", {**TWO, "rollback": {"max_rollbacks": 2}}, "ssH"),
        ("ww", {"rollback": {"max_rollbacks": 1}}, "RH"),
        ("w" + 100 * "." + "ww", {"rollback": {"max_rollbacks": 1, "interval": 10}}, "R" + 100 * "." + "RH"),
        ("etx", {"action": "raise"}, "ssH"),
        ("xxxxwt", {**TWO, "action": "warn", "tokens": "raise"}, "!!!!!."),
        ("........^^^^x", {**TWO, **SKIPPING}, "........sssss"),
        ("........^", {"action": "warn", **SKIPPING}, "........!"),
        ("........r", {"replay": "retry", **SKIPPING}, "........s"),
        ("........^A", {"spikes": {"action": "clip", "window": 8}}, "........!c"),
        ("dD", {"rows": "drop"}, ".s"),
    ],
)
def test_budgets_and_escalation(steps, options, expected):
    assert decisions(steps, **options) == expected


def test_the_experiment_decides_what_a_jump_means():
    options = {"rollback": {"max_rollbacks": 1}, "spikes": {"window": 8}}
    assert decisions(8 * "." + 6 * "^", WORSE, **options)[8] == "R"
    assert decisions(8 * "." + 6 * "^", NEW_DATA, **options)[8:] == "!!!..."


def test_a_stretch_of_nan_data_spends_no_rollback_and_is_not_skipped_for_ever():
    both_fail = Comparison(current_on_new=math.nan, earlier_on_new=math.nan)
    assert decisions("." + 9 * "x", both_fail, rollback={"max_rollbacks": 2}, **TWO) == "." + 8 * "s" + "H"


def test_every_cause_has_advice():
    assert all(TRAITS[cause].tips for cause in Cause)


OPTIONS = st.fixed_dictionaries(
    {
        "action": st.sampled_from(["skip", "raise", "warn"]),
        "replay": st.sampled_from(["never", "diagnose", "retry"]),
        "max_consecutive_skips": st.integers(0, 3),
        "tokens": st.sampled_from(["skip", "replace", "raise"]),
        "rows": st.sampled_from(["skip", "drop"]),
        "divergence": st.sampled_from(["warn", "raise", "ignore"]),
        "spikes": st.builds(dict, action=st.sampled_from(["warn", "skip", "clip", "ignore"]), window=st.just(8)),
        "rollback": st.builds(dict, max_rollbacks=st.integers(0, 3), lr_factor=st.sampled_from([1.0, 0.25])),
    }
)
STORIES = st.text("....." + "".join(STEPS), max_size=40).map(lambda story: 10 * "." + story)
SEEN = st.sampled_from([NO_EXPERIMENT, WORSE, NEW_DATA])
quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@quick
@given(OPTIONS, STORIES, SEEN)
def test_invariants(options, story, seen):
    policy, scale = fresh(**options), 1.0
    for letter in story:
        evidence = STEPS[letter]
        action = take(policy, evidence, seen)
        if options["action"] == "warn":
            assert action in (Action.TAKE, Action.WARN), "a dry run never acts"
        elif Cause.NONFINITE_LOSS in evidence.faults:
            assert action.abandons_step, "a NaN is never trained on"
        if action is Action.HALT:
            break
        assert policy.course.logbook.rollbacks <= options["rollback"]["max_rollbacks"]
        assert policy.budgets.consecutive_skips <= options["max_consecutive_skips"]
        assert 0 < policy.course.rate.scale <= scale, "the rate is never raised"
        scale = policy.course.rate.scale


@quick
@given(OPTIONS, st.text("..^A", max_size=60))
def test_data_that_changes_never_costs_a_rollback_or_the_run(options, story):
    policy = fresh(**options)
    assert {take(policy, STEPS[x], NEW_DATA) for x in 10 * "." + story}.isdisjoint({Action.ROLLBACK, Action.HALT})


@quick
@given(OPTIONS, STORIES, SEEN)
def test_a_policy_that_is_stored_and_loaded_at_every_step_decides_the_same(options, story, seen):
    straight, resumed = fresh(**options), fresh(**options)
    for letter in story:
        state, snapshots = json.dumps(stored(resumed).state_dict()), resumed.course.fallbacks.snapshots
        resumed = fresh(**options)
        stored(resumed).load_state_dict(json.loads(state))
        resumed.course.fallbacks.snapshots = snapshots
        assert take(resumed, STEPS[letter], seen) is take(straight, STEPS[letter], seen)


@quick
@given(OPTIONS, st.sampled_from(list(Cause)))
def test_any_cause_gets_a_decision_after_finitely_many_inquiries(options, cause):
    policy, evidence, asked = fresh(**options), faulty(cause, loss=2.0, grad_norm=1.0), set()
    while inquiry := policy.inquire(evidence, asked):
        assert inquiry not in asked and inquiry is not Inquiry.LEAVE_OUT_ROWS
        asked.add(inquiry)
    assert isinstance(policy.decide(evidence).action, Action)
