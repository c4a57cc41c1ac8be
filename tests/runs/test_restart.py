"""A run that has ended badly is got going again by what the guard says, and by nothing less."""

from functools import partial
from itertools import takewhile
from pathlib import Path

import pytest
import torch
import yaml

from composer_lossguard.reporting.advice import advise
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.facts import Facts
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.reporting.restart import to_get_past
from tests.cli.test_report import report, summary
from tests.recovery.test_divergence import text_run, wide
from tests.support.training import assert_same, fault, mentions, stopping_at, train

RESUMING = {"save_folder": "saved", "save_interval": "4ba", "autoresume": True}


def test_skips_around_a_resume_are_no_broken_resume():
    def falling(state, ssr=1):
        return 1 - int(state.timestamp.batch) / 24

    faults = [fault("nan_loss", 6, repeat=12)]
    run = partial(train, 22, guard={"max_consecutive_skips": 20}, faults=faults, schedulers=falling, **RESUMING)
    run(drive=stopping_at(9))
    assert run().incidents_with(cause="broken_resume") == []


def test_a_load_path_that_autoresume_overrides_is_named():
    train(8, guard={}, **RESUMING)
    earlier = "saved/ep0-ba4-rank0.pt"
    (line,) = train(10, guard={}, load_path=earlier, **RESUMING).console
    assert mentions(line, "saved/latest-rank0.pt", earlier, "new save_folder")

    followed = train(10, guard={}, load_path=earlier, **{**RESUMING, "save_folder": "other"})
    assert followed.console == [] and len(followed.losses) == 6


@pytest.mark.parametrize("is_new_node", [False, True])
def test_launching_the_same_run_again_does_not_excuse_a_divergence(is_new_node):
    def heating(state, ssr=1):
        return 1.15 ** min(max(int(state.timestamp.batch) - 70, 0), 35)

    options = {**RESUMING, "save_interval": "2ba", "schedulers": heating, "algorithms": []}
    launch = partial(text_run, 150, 0.01, guard={"divergence": "raise"}, **options)
    assert launch().error.cause == "divergence"
    again = launch(keep_log=not is_new_node)
    assert again.error.cause == "divergence" and "an earlier launch was halted" in str(again.error)


def advised(text):
    """Return the settings under "To restart" in a halt's message or a report."""
    lines = str(text).partition("To restart, set these in the YAML")[2].splitlines()[1:]
    return yaml.safe_load("\n".join(takewhile(lambda line: line.startswith("  "), lines)))


def following(settings, options):
    """Return the options of `train` with these settings of a YAML put in."""
    settings = dict(settings)
    guard_options = settings.pop("callbacks", {}).get("loss_guard", {})
    return {**options, **settings, "guard": {**options["guard"], **guard_options}}


def damage_the_latest_checkpoint(folder):
    path = Path(folder, "latest-rank0.pt").resolve()
    checkpoint = torch.load(path, weights_only=False)
    next(iter(checkpoint["state"]["model"].values())).fill_(torch.nan)
    torch.save(checkpoint, path)


@pytest.mark.parametrize("autoresume", [False, True])
class TestDoingWhatTheHaltSays:
    def restart(self, launch, options):
        halted = launch(**options)
        settings = advised(halted.error)
        assert settings == advised(report("run").stdout) == summary("run")["restart"]
        return launch(**following(settings, options)), settings

    @pytest.mark.parametrize("guard", [{}, {"action": "raise"}], ids=["too many skips", "raise"])
    def test_after_bad_data(self, autoresume, guard):
        bad = range(9, 25 if not guard else 10)
        options = {
            **RESUMING,
            "autoresume": autoresume,
            "guard": guard,
            "faults": [fault("nan_loss", 9, repeat=len(bad))],
        }
        restarted, _ = self.restart(partial(train, 30), options)
        assert_same(restarted, train(30, without=bad))

    def test_after_too_high_a_rate(self, autoresume):
        def heating(state, ssr=1):
            return 1 if int(state.timestamp.batch) < 70 else 16

        options = {**RESUMING, "autoresume": autoresume, "guard": {"divergence": "raise"}, "schedulers": heating}
        launch = partial(
            train, 120, data=wide, device_train_microbatch_size=64, optimizer=partial(torch.optim.SGD, lr=0.03)
        )
        restarted, settings = self.restart(launch, options)
        assert settings["callbacks"]["loss_guard"]["lr_scale"] == 0.25
        assert restarted.error is None and restarted.batches == 120

    @pytest.mark.parametrize("first_guard", [{}, None], ids=["guarded", "saved without the guard"])
    def test_after_a_damaged_checkpoint(self, autoresume, first_guard):
        train(12, guard=first_guard, drive=stopping_at(9), **RESUMING)
        damage_the_latest_checkpoint("saved")
        options = {**RESUMING, "autoresume": autoresume, "guard": {}, "load_path": "saved/latest-rank0.pt"}
        restarted, settings = self.restart(partial(train, 12), options)
        assert settings["load_path"] == "saved/ep0-ba4-rank0.pt"
        assert_same(restarted, train(12))


def test_a_fine_tune_resumes_whole_and_not_from_the_weights_alone():
    train(2, save_folder="base")
    options = {**RESUMING, "guard": {"action": "raise"}, "faults": [fault("nan_loss", 9)]}
    options.update(load_path="base/latest-rank0.pt", load_weights_only=True)
    restarted = train(12, **following(advised(train(12, **options).error), options))
    assert_same(restarted, train(12, without=[9], load_path="base/latest-rank0.pt", load_weights_only=True))


def test_a_checkpoint_that_no_step_has_followed_is_not_thrown_away():
    halted = train(30, guard={}, faults=[fault("nan_loss", 4, repeat=12)], **RESUMING)
    assert advised(halted.error)["load_path"].startswith("saved/ep0-ba")


def test_a_damaged_checkpoint_with_none_before_it_is_not_loaded_again():
    train(4, **RESUMING)
    damage_the_latest_checkpoint("saved")
    options = {**RESUMING, "guard": {}, "load_path": "saved/latest-rank0.pt"}
    restarted = train(8, **following(advised(train(8, **options).error), options))
    assert_same(restarted, train(8))


def test_the_yamls_own_checkpoint_is_loaded_as_the_yaml_says():
    train(4, save_folder="base")
    options = {"load_path": "base/latest-rank0.pt", "load_ignore_keys": ["state/schedulers"], "save_folder": "saved"}
    halted = train(9, guard={"action": "raise"}, faults=[fault("nan_loss", 6)], **options)
    settings = advised(halted.error)
    assert settings["load_path"] == "base/ep0-ba4-rank0.pt" and "load_ignore_keys" not in settings


def test_the_new_rate_is_below_the_one_that_rollbacks_had_reached():
    facts = Facts({"lr_scale": 0.5}, lr_cut=0.1)
    settings = to_get_past(Incident(Cause.DIVERGENCE, ""), [], facts, skipped_steps=0)
    assert settings["callbacks"]["loss_guard"] == {"lr_scale": 0.0125, "rollback": {"keep_cut": False}}
    tips = " ".join(advise(Cause.DIVERGENCE, facts, [{"lr_evidence": True}]))
    assert "set lr_scale: 0.0125, rollback: {keep_cut: false}." in tips
