"""`preset: minimal` runs the core alone, and each feature is imported only if its option is on."""

import json
import math
import subprocess
import sys
from functools import partial
from itertools import permutations
from pathlib import Path

import pytest
import torch

from composer_lossguard import LossGuard
from tests.support.costs import count_costs
from tests.support.models import Net, llama, token_batch
from tests.support.ranks import on_ranks
from tests.support.training import FOLDER, At, assert_same, fault, stopping_at, train

MINIMAL = {"preset": "minimal"}
FEATURE_FOLDERS = {"checks", "data", "recovery"}
# It runs in a new process, since this one has imported everything.
LIST_IMPORTS = """
import json, sys
from tests.support.training import train

def imported():
    return {name.removeprefix("composer_lossguard.") for name in sys.modules if name.startswith("composer_lossguard.")}

modules = []
for guard in json.loads(sys.argv[1]):
    train(2, guard=guard)
    modules.append(sorted(imported()))
print(json.dumps(modules))
"""


def test_a_feature_is_imported_only_if_it_is_on(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    guards = [MINIMAL, {**MINIMAL, "tokens": "on"}, {}]
    command = [sys.executable, "-c", LIST_IMPORTS, json.dumps(guards)]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    minimal, with_tokens, defaults = [set(names) for names in json.loads(output.splitlines()[-1])]
    assert minimal & FEATURE_FOLDERS == set()
    assert minimal.isdisjoint({"step.check", "step.probe", "step.replayer", "step.trace"})
    assert defaults.isdisjoint({"callbacks.restart_plan", "reporting.restart", "reporting.advice"})
    assert with_tokens & FEATURE_FOLDERS == {"data"}
    assert defaults.isdisjoint({"recovery.recovery", "recovery.learning_rate", "data.row_check", "step.skip_backward"})


@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp2"])
def test_it_skips_a_bad_step_without_a_trace(layout):
    def runs():
        faults = [fault("nan_loss", 2, 1), fault("nan_grad", 5, 0)]
        return train(guard=MINIMAL, faults=faults, layout=layout), train(without=[2, 5], layout=layout)

    for guarded, oracle in on_ranks(2, runs):
        assert_same(guarded, oracle)
        assert guarded.timeline == [(2, "nonfinite_loss", "skip"), (5, "nonfinite_grad", "skip")]


def test_it_repairs_the_loss_and_writes_the_log():
    model = partial(Net, shape_loss=lambda loss, *_: {"total": loss, "balance": 0.0})
    stock = train()
    assert_same(train(guard=MINIMAL, model=model), stock)
    assert len((FOLDER / "history.csv").read_text().splitlines()) == 1 + 8


def test_it_keeps_a_bad_state_out_of_checkpoints():
    ruin = At("batch_end", lambda state: next(state.model.parameters()).data.fill_(math.nan), [4])
    run = train(guard=MINIMAL, callbacks=[ruin], save_folder="saved", save_interval="1ba")
    assert run.error.cause == "nonfinite_state"
    for path in Path("saved").glob("ep*"):
        weights = torch.load(path, weights_only=False)["state"]["model"].values()
        assert all(weight.isfinite().all() for weight in weights)


def test_even_its_first_step_costs_one_all_reduce_and_one_sync():
    def extra_costs():
        run = partial(train, 3, model=llama, data=token_batch, drive=count_costs)
        return [guarded - stock for guarded, stock in zip(run(guard=MINIMAL).extra, run().extra, strict=True)]

    for steps in on_ranks(2, extra_costs):
        assert steps == [{"collectives": 1, "syncs": 1}] * 3


def test_it_runs_no_extra_pass_even_when_it_halts():
    passes = []
    count = At("fit_start", lambda state: state.model.register_forward_hook(lambda *_: passes.append(1)))
    faults = [fault("nan_loss", 2)]
    guard = {**MINIMAL, "action": "raise"}
    run = train(guard=guard, faults=faults, callbacks=[count], device_train_microbatch_size=8)
    assert run.error.cause == "nonfinite_loss"
    assert len(passes) == 3


def test_naming_a_section_switches_it_on():
    options = LossGuard(preset="minimal", spikes={"window": 64}, tokens="replace").options
    assert (options.spikes.action, options.tokens.action, options.health.action) == ("warn", "replace", "ignore")


@pytest.mark.parametrize("presets", list(permutations(["minimal", "default", "unattended"])), ids="-".join)
def test_a_checkpoint_moves_between_the_presets(presets):
    saving = {"save_folder": "saved", "save_interval": "4ba", "autoresume": True, "keep_log": True}
    faults = [fault("nan_loss", 1), fault("nan_loss", 9)]
    for preset, stop in zip(presets, (4, 8, 12), strict=True):
        guard = {"preset": preset, "rows": "skip"}
        run = train(12, guard=guard, faults=faults, drive=stopping_at(stop), **saving)
    assert_same(run, train(12, without=[1, 9]))
    assert run.metrics["lossguard/skipped_total"][-1] == 2
