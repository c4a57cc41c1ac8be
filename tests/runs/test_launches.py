"""Whole runs as users start them: through the `composer` launcher, or through llm-foundry's own entry point."""

import json
import math
import os
import sys
from pathlib import Path
from statistics import fmean

import pytest
import torch
import yaml
from llmfoundry.models.mpt import MPTForCausalLM
from transformers import AutoTokenizer
from typer.testing import CliRunner

from composer_lossguard.checks.logs.columns import Wanted
from composer_lossguard.checks.logs.reading import read_curve
from composer_lossguard.cli.app import app
from composer_lossguard.cli.demo import moe
from composer_lossguard.cli.demo.data import write_data
from composer_lossguard.cli.demo.launch import Launch, Launcher, free_port, train_command
from composer_lossguard.cli.report.summary import read_run
from tests.support.datasets import text_loader, write_shards
from tests.support.foundry import CONSOLE_LOG, train_yaml
from tests.support.models import tokenizer
from tests.support.moe import hf_moe
from tests.support.ranks import RanksFailed
from tests.support.tools import MEGABLOCKS_PATHS, ROOT, require_megablocks, start_process, wait_for_process
from tests.support.training import fault, read_incidents


def test_the_demo():
    require_megablocks()
    path = os.pathsep.join([*MEGABLOCKS_PATHS, str(ROOT)])
    code, output = wait_for_process(start_process(["lossguard", "demo", "--out", "out"], PYTHONPATH=path))
    assert code == 0, output
    assert "died in its first step with 'float' object has no attribute 'detach'" in output
    assert "mb_moe" in Path("out/moe.yaml").read_text()
    assert_the_moe_ends_well(Path("out"))

    acted = [
        (x["cause"], x["action"])
        for x in read_incidents(Path("out/guarded/lossguard"))
        if x["action"] not in ("warn", "clip")
    ]
    assert acted[0][1] == "rollback" and acted[-2:] == [("nonfinite_grad", "skip"), ("bad_token", "drop")]
    guarded, unguarded = (read_curve(Path(f"out/{name}.log"), Wanted()).values for name in ("guarded", "unguarded"))
    assert all(guarded[step] == unguarded[step] for step in range(5))
    assert guarded[139] < unguarded[139] - 0.5 and math.isnan(unguarded[max(unguarded)])
    assert "with 0% of its saved weights" in output and "with 100% of its saved weights" in output
    assert "blocks.1.ffn" in Path("out/report.html").read_text()


def assert_the_moe_ends_well(out):
    (incident,) = read_incidents(out / "moe" / "lossguard")
    assert (incident["batch"], incident["action"], incident["ranks"]) == (10, "skip", [1])
    loads = list(read_curve(out / "moe.log", Wanted(loss="lossguard/moe/max_load")).losses)
    assert fmean(loads[-5:]) < 1.5


def test_without_megablocks_the_demo_leaves_the_crash_out(monkeypatch, capsys):
    def train_in_forks(launcher, config):
        Path("moe.yaml").write_text(yaml.safe_dump(config))
        assert train_yaml("moe.yaml") is None
        return Launch(0, Path("moe"), CONSOLE_LOG.rename("moe.log"))

    monkeypatch.setattr(Launcher, "train", train_in_forks)
    monkeypatch.setitem(sys.modules, "megablocks", None)
    write_data(Path())
    (line,) = moe.show(Launcher(Path(), gpus=0))
    assert "all ranks skipped batch 10" in line and "MegaBlocks does not import" in capsys.readouterr().out
    assert "torch_dmoe" in Path("moe.yaml").read_text() and not Path("moe_unguarded.log").exists()
    assert_the_moe_ends_well(Path())


def test_deepseek_skips_a_nan_that_one_rank_meets_inside_the_model():
    write_data(Path())
    hf_moe("deepseek_v3", vocab_size=512).model.save_pretrained("deepseek")
    config = yaml.safe_load((ROOT / "yamls" / "cpu.yaml").read_text())
    # The NaN fills a whole microbatch before the first router, so its tokens all go to the same two experts.
    nan = fault("nan_loss", 2, rank=1, module="model.model.embed_tokens")
    config["callbacks"] = {"loss_guard": {}, "fault_injector": {"faults": [nan]}}
    config["model"] = {"name": "hf_causal_lm", "pretrained_model_name_or_path": "./deepseek", "pretrained": True}
    config.update(max_duration="5ba", global_train_batch_size=2, device_train_microbatch_size=1)
    Path("train.yaml").write_text(yaml.safe_dump(config))

    code, output = wait_for_process(start_process(train_command("train.yaml", ranks=2)))
    assert code == 0, output
    assert [(x["batch"], x["action"], x["ranks"]) for x in read_incidents(Path("cpu/lossguard"))] == [(2, "skip", [1])]
    assert "[batch=5/5]" in output


DEMO = "composer_lossguard/cli/demo"


@pytest.mark.parametrize("name", [f"{DEMO}/moe.yaml", f"{DEMO}/rescue.yaml", "yamls/cpu.yaml", "yamls/cpu_moe.yaml"])
def test_the_cpu_examples_pass_the_check(name):
    write_data(Path())
    result = CliRunner().invoke(app, ["check", str(ROOT / name), "--json"])
    assert result.exit_code == 0 and json.loads(result.stdout)["config"] == []


def test_check_then_train_on_real_shards():
    """Sample 9 is found beforehand and put in quarantine. Sample 41 is past --limit, and is met in training."""
    write_shards("data", range(64), bad={9, 41})
    tokenizer().save_pretrained("tokenizer")
    config = yaml.safe_load((ROOT / "yamls" / "cpu.yaml").read_text())
    config["callbacks"] = {"loss_guard": {"preset": "unattended", "rows": {"quarantine": "quarantine.txt"}}}
    config.update(max_seq_len=16, max_duration="1ep", train_loader=text_loader(2, local="data"))
    config["model"]["vocab_size"] = 64
    Path("train.yaml").write_text(yaml.safe_dump(config))
    assert (
        CliRunner().invoke(app, ["check", "train.yaml", "--limit", "20", "--quarantine", "quarantine.txt"]).exit_code
        == 1
    )
    assert train_yaml("train.yaml") is None
    records = read_incidents(Path("cpu/lossguard"))
    assert {(x["cause"], x["action"], x["details"][0]["sample"]) for x in records} == {
        ("bad_row", "drop", 9),
        ("bad_token", "drop", 9),
        ("bad_token", "drop", 41),
    }


def test_the_cpu_moe_example_exports_weights_that_are_balanced_without_the_plugin():
    write_data(Path())
    assert train_yaml(ROOT / "yamls" / "cpu_moe.yaml") is None
    assert read_run(Path("cpu_moe")).verdict == "healthy"

    (folder,) = Path("cpu_moe/huggingface").glob("ba*")
    exported = MPTForCausalLM.from_pretrained(folder).eval()
    loads = []
    for block in exported.transformer.blocks:
        block.ffn.experts.register_forward_pre_hook(lambda _, inputs: loads.append(inputs[3].flatten().bincount()))
    rows = [json.loads(line) for line in Path("data/train.jsonl").read_text().splitlines()[:200]]
    text = AutoTokenizer.from_pretrained(folder)(" <eos> ".join(f"{row['prompt']} {row['response']}" for row in rows))
    exported(torch.tensor(text["input_ids"][:2048]).view(-1, 32))
    assert max(load.max() / (load.sum() / 8) for load in loads) < 1.7


def train_megablocks(weight, callbacks):
    """The example YAML, made small enough for a CPU."""
    require_megablocks()
    write_data(Path())
    config = yaml.safe_load((ROOT / "yamls" / "megablocks_weight0.yaml").read_text())
    config.update(max_seq_len=16, max_duration="3ba", global_train_batch_size=2, precision="fp32")
    config.update(device_train_microbatch_size=1, callbacks=callbacks(config["callbacks"]), python_log_level="warning")
    config["model"].update(d_model=32, n_layers=1)
    config["model"]["ffn_config"].update(device="cpu", moe_loss_weight=weight)
    Path("train.yaml").write_text(yaml.safe_dump(config))
    rows = Path("data/train.jsonl").read_text().splitlines()[:16]
    Path("data/train.jsonl").write_text("\n".join(rows))
    return train_yaml("train.yaml")


@pytest.mark.parametrize("weight", [0.0, 0.01])
def test_megablocks(weight):
    more = {"moe_monitor": {"interval": "1ba"}, "fault_injector": {"faults": [fault("nan_loss", 1, 1)]}}
    assert train_megablocks(weight, lambda example: {**example, **more}) is None
    assert [(x["batch"], x["ranks"]) for x in read_incidents(Path("megablocks/lossguard"))] == [(1, [1])]
    output = CONSOLE_LOG.read_text()
    assert [math.isfinite(x) for x in read_curve(CONSOLE_LOG, Wanted()).values.values()] == [True, False, True]
    assert ("loss/train/lbl" in output) == (weight > 0)
    assert "loss/train/router_zloss" in output and "lossguard/moe/max_load" in output


def test_megablocks_at_weight_0_crashes_without_the_plugin():
    with pytest.raises(RanksFailed, match="'float' object has no attribute 'detach'"):
        train_megablocks(0.0, lambda example: {})


NODE = """
import json, os
from tests.support.training import fault, train
guard = {"max_consecutive_skips": 1, "max_skip_fraction": 1}
run = train(guard=guard, faults=[fault("nan_loss", 1, 1), fault("nan_loss", 4, 1, repeat=2)])
with open(f"rank{os.environ['RANK']}.json", "w") as file:
    json.dump([run.state, train(4, without=[1]).state, str(run.error), run.timeline], file)
"""


def test_two_nodes():
    Path("node.py").write_text("import composer; composer.utils.dist.initialize_dist('cpu', 120)" + NODE)
    meeting = ["--world_size", "2", "--master_addr", "127.0.0.1", "--master_port", str(free_port())]
    nodes = [
        start_process(
            [sys.executable, "-m", "composer", "-n", "1", "--node_rank", node, *meeting, "node.py"],
            PYTHONPATH=str(ROOT),
        )
        for node in "01"
    ]
    for code, output in [wait_for_process(node) for node in nodes]:
        assert code == 0, output
    first, second = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    state, oracle, error, timeline = first
    assert state == oracle and "batch 5" in error and "halted" in error
    assert [batch for batch, _, _ in timeline] == [1, 4, 5]
