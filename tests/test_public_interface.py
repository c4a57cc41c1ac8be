"""The names that users' programs and YAML are written against. A change to one is listed in CHANGELOG.md."""

import re
import subprocess
import sys
from functools import partial

import pytest
import typer
from typer.testing import CliRunner

import composer_lossguard
from composer_lossguard import MoEMonitor
from composer_lossguard.cli.app import app
from composer_lossguard.options.sections import Fault, GuardOptions, MonitorOptions
from composer_lossguard.reporting.causes import Cause
from tests.support.models import mixtral, token_batch
from tests.support.tools import ROOT
from tests.support.training import fault, train

CAUSES = [
    *("nonfinite_loss", "nonfinite_grad", "empty_batch", "bad_token", "transient", "spike", "scale_collapse"),
    *("nonfinite_state", "nonfinite_eval", "router_collapse", "invalid_loss"),
    *("divergence", "instability", "bad_row", "not_training", "flat_loss", "label_leak", "replica_drift"),
    *("duplicate_data", "broken_resume", "bad_labels", "bad_model"),
]
METRICS = [
    *("skipped", "skipped_total", "grad_norm", "rollbacks", "overflow", "incidents"),
    *("moe/max_load", "moe/dead_experts", "moe/entropy"),
    *("lr_scale", "dropped_rows_total", "stability/attention_logit", "stability/output_logit"),
    *("stability/update_ratio", "stability/grad_over_eps", "stability/weight_size"),
]


def test_classes():
    callbacks = ["FaultInjector", "LossGuard", "LossSanitizer", "MoEBalancer", "MoEMonitor"]
    errors = ["LossError", "LossGuardError", "OptionError", "SetupError", "TrainingHalted"]
    assert composer_lossguard.__all__ == sorted(callbacks + errors)
    assert all(callable(getattr(composer_lossguard, name)) for name in callbacks)
    for error in map(partial(getattr, composer_lossguard), errors):
        assert issubclass(error, composer_lossguard.LossGuardError) and not issubclass(error, RuntimeError)


def test_options_and_their_defaults():
    assert GuardOptions().model_dump(warnings=False) == {
        "preset": "default",
        "lr_scale": 1.0,
        "divergence": {"action": "warn"},
        "stability": {"action": "warn", "interval": 50},
        "rows": {"action": "skip", "max_share": 0.25, "repetition": False, "quarantine": None},
        "health": {"action": "warn", "interval": 100, "ignore": []},
        "alerts": {"url_env": None},
        "action": "skip",
        "max_consecutive_skips": 10,
        "max_skip_fraction": 0.2,
        "skip_window": 500,
        "min_loss_scale": 1.0,
        "skip_backward": False,
        "replay": "never",
        "folder": "{run_name}/lossguard",
        "show_text": False,
        "loss": {"weights": {}, "zero_terms": "drop", "strict": False, "router_zloss": 0},
        "tokens": {"action": "skip", "vocab_size": None, "unk_token_id": None, "ignore_index": -100},
        "eval": {"action": "warn"},
        "spikes": {"action": "warn", "window": 128, "threshold": 6.0},
        "rollback": {"max_rollbacks": 0, "interval": 100, "divergence_ratio": 1.5, "lr_factor": 1.0, "snapshots": 2}
        | {"max_steps_undone": None, "keep_cut": True},
        "saved_batches": {"max_count": 8, "max_megabytes": 16, "upload": False},
    }
    assert MonitorOptions().model_dump() == {
        "interval": 10,
        "per_layer": False,
        "collapse_threshold": 0.25,
        "patience": 3,
        "folder": "{run_name}/lossguard",
    }
    more = {"rank": 0, "microbatch": 0, "repeat": 1, "module": None, "magnitude": 100, "transient": False}
    assert Fault(kind="spike", batch=1).model_dump() == {"kind": "spike", "batch": 1, **more}


def test_a_key_that_the_user_writes_overrides_the_preset():
    options = GuardOptions(preset="unattended", spikes="off", rollback={"interval": 7, "lr_factor": None})
    assert (options.spikes.action, options.rows.action, options.replay) == ("ignore", "drop", "retry")
    assert (options.rollback.interval, options.rollback.lr_factor, options.rollback.max_rollbacks) == (7, 0.25, 8)
    assert GuardOptions(preset="unattended", rollback="off").rollback.max_rollbacks == 0


def test_the_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"lossguard {composer_lossguard.__version__}\n"
    assert f"\n## {composer_lossguard.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()


def test_metrics_and_causes():
    options = {"model": mixtral, "data": token_batch, "callbacks": [MoEMonitor(interval=1)], "fp16_scale": 1.0}
    run = train(2, guard={}, faults=[fault("nan_loss", 0)], **options)
    assert {name for name in run.metrics if name.startswith("lossguard/") and "." not in name} == {
        f"lossguard/{x}" for x in METRICS
    }
    assert {cause.value for cause in Cause} == set(CAUSES)


def test_commands_and_flags():
    commands = typer.main.get_command(app).commands
    assert {name: [flag for p in command.params for flag in p.opts] for name, command in commands.items()} == {
        "demo": ["--out"],
        "report": ["folder", "--html", "--json", "--quarantine"],
        "check": ["train_yaml", "overrides", "--limit", "--find", "--quarantine", "--json"],
        "scan": ["log", "--window", "--threshold", "--column", "--step-column", "--json", "--html"],
    }


@pytest.mark.parametrize("arguments", [["--help"], ["report", ".", "--html", "page.html"], ["scan", "loss.csv"]])
def test_the_command_line_imports_neither_torch_nor_composer(arguments, tmp_path):
    (tmp_path / "loss.csv").write_text("step,loss\n0,1\n")
    command = [sys.executable, "-X", "importtime", "-m", "composer_lossguard", *arguments]
    imported = re.findall(
        r"\| +(\w+)$", subprocess.run(command, capture_output=True, text=True, check=True).stderr, re.M
    )
    assert "typer" in imported and not {"torch", "composer"} & set(imported)
