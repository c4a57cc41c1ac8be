"""Deciding, without a Trainer."""

import pytest

from composer_lossguard.options.sections import GuardOptions
from composer_lossguard.policy.policy import Evidence, Policy

STEPS = {
    ".": Evidence(None, 2.0, 1.0),
    "x": Evidence("nonfinite_loss"),
    "e": Evidence("empty_batch"),
    "t": Evidence("bad_token"),
    "o": Evidence(None, 2.0, overflow=True),
    "^": Evidence(None, 50.0, 1.0),
    "w": Evidence("nonfinite_state"),
}
LETTERS = {"take": ".", "skip": "s", "warn": "!", "rollback": "R", "halt": "H"}


def decisions(steps, **options):
    policy, letters = Policy(GuardOptions(**options)), ""
    for step in steps:
        before = policy.state_dict()
        decision = policy.decide(STEPS[step])
        assert policy.state_dict() == before, "deciding must not remember"
        policy.commit(STEPS[step], decision)
        if decision.action == "rollback":
            policy.commit_rollback(decision.cause, policy.curves())
        letters += LETTERS[decision.action]
    return letters


TWO = {"max_consecutive_skips": 2}
SHARE = {"max_consecutive_skips": 1, "skip_window": 10, "max_skip_fraction": 0.3}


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
        ("ww", {"rollback": {"max_rollbacks": 1}}, "RH"),
        ("etx", {"action": "raise"}, "ssH"),
        ("xxxxwt", {**TWO, "action": "warn", "tokens": "raise"}, "!!!!!!"),
        ("........^^^^x", {**TWO, "spikes": {"action": "skip", "window": 8}}, "........sssss"),
        ("........^", {"action": "warn", "spikes": {"action": "skip", "window": 8}}, "........!"),
    ],
)
def test_budgets_and_escalation(steps, options, expected):
    assert decisions(steps, **options) == expected
