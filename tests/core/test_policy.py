"""What becomes of a step, decided without a Trainer."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from composer_lossguard.core.policy import Evidence, StepPolicy
from composer_lossguard.options.sections import GuardOptions
from composer_lossguard.reporting.causes import TRAITS, Action, Cause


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
LETTERS = {"take": ".", "skip": "s", "warn": "!", "clip": "c", "halt": "H"}


def take(policy, evidence):
    before = repr((policy.budgets, policy.curves.state_dict()))
    decision = policy.decide(evidence)
    assert repr((policy.budgets, policy.curves.state_dict())) == before, "deciding must not remember"
    policy.commit(evidence, decision)
    return decision


def decisions(steps, **options):
    policy = StepPolicy(GuardOptions(**options))
    return "".join(LETTERS[take(policy, STEPS[step]).action.value] for step in steps)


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
        ("etx", {"action": "raise"}, "ssH"),
        ("xxxxwt", {**TWO, "action": "warn", "tokens": "raise"}, "!!!!!!"),
        ("........^^^^x", {**TWO, **SKIPPING}, "........sssss"),
        ("........^", {"action": "warn", **SKIPPING}, "........!"),
        ("........r", {"replay": "retry", **SKIPPING}, "........s"),
        ("........^A", {"spikes": {"action": "clip", "window": 8}}, "........!c"),
        ("dD", {"rows": "drop"}, ".s"),
    ],
)
def test_budgets_and_escalation(steps, options, expected):
    assert decisions(steps, **options) == expected


def test_every_cause_has_advice():
    assert all(TRAITS[cause].tips for cause in Cause)


OPTIONS = st.fixed_dictionaries(
    {
        "replay": st.sampled_from(["never", "diagnose", "retry"]),
        "max_consecutive_skips": st.integers(0, 3),
        "tokens": st.sampled_from(["skip", "replace", "raise"]),
        "rows": st.sampled_from(["skip", "drop"]),
        "spikes": st.builds(dict, action=st.sampled_from(["warn", "skip", "clip", "ignore"]), window=st.just(8)),
    }
)
SEQUENCES = st.text("....." + "".join(STEPS), max_size=40).map(lambda sequence: 10 * "." + sequence)
quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@quick
@given(OPTIONS, st.sampled_from(["skip", "raise"]), SEQUENCES)
def test_a_nan_is_never_trained_on_and_the_budget_holds(options, action, sequence):
    policy = StepPolicy(GuardOptions(**options, action=action))
    for letter in sequence:
        decision = take(policy, STEPS[letter])
        assert decision.action.abandons_step or Cause.NONFINITE_LOSS not in STEPS[letter].faults
        if decision.action is Action.HALT:
            break
        assert policy.budgets.consecutive_skips <= options["max_consecutive_skips"]


@quick
@given(OPTIONS, SEQUENCES)
def test_a_dry_run_never_acts_and_names_the_first_action_of_a_real_one(options, sequence):
    real, dry = (StepPolicy(GuardOptions(**options, action=action)) for action in ("skip", "warn"))
    has_acted = False
    for letter in sequence:
        acted, warned = take(real, STEPS[letter]), take(dry, STEPS[letter])
        assert warned.action in (Action.TAKE, Action.WARN)
        if not has_acted and acted.action not in (Action.TAKE, Action.WARN):
            assert warned.would is acted.action
            has_acted = True
