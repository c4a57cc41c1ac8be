"""A run of `llmfoundry train` that has halted reaches its end once the advised lines are merged into its YAML.

The launcher spends most of its time on imports. So most runs here call llm-foundry's own entry point in forked ranks.
"""

import pytest
from omegaconf import OmegaConf

from composer_lossguard.cli.demo.launch import train_command
from tests.cli.test_report import report, summary
from tests.runs.test_restart import advised
from tests.support.datasets import as_text, tokens_of, write_examples
from tests.support.foundry import train_yaml
from tests.support.models import VOCABULARY, tokenizer
from tests.support.tools import ROOT, start_process, wait_for_process
from tests.support.training import fault

BAD_DATA = {"callbacks": {"fault_injector": {"faults": [fault("nan_loss", 9, repeat=12)]}}}
TOO_HIGH_A_RATE = {
    "callbacks": {"loss_guard": {"divergence": "raise"}},
    "optimizer": {"lr": 0.6},
    "scheduler": {"t_warmup": "80ba"},
    "max_duration": "80ba",
}
SHARDED = {"fsdp_config": {"state_dict_type": "sharded", "mixed_precision": "FULL", "use_orig_params": True}}


def counting_examples(count):
    """Yield examples that a model learns quickly: the response counts on from the prompt's last token."""
    for sample in range(count):
        prompt = tokens_of(sample, 3) // 2 + 3
        yield {"prompt": as_text(prompt), "response": as_text(range(prompt[-1] + 1, prompt[-1] + 9))}


@pytest.fixture
def config():
    tokenizer().save_pretrained("tokenizer")
    write_examples("data", counting_examples(640), is_streaming=False)
    config = OmegaConf.load(ROOT / "yamls" / "cpu.yaml")
    config.callbacks = {"loss_guard": {}}
    config.model.update(vocab_size=VOCABULARY, n_layers=1)
    config.update(max_seq_len=16, max_duration="24ba", device_train_microbatch_size=4, log_config=False)
    config.update(save_folder="{run_name}/saved", save_interval="4ba")
    return config


def train_in_forks(config):
    """Train on two ranks. Return the halt, or None if the run has reached its end."""
    OmegaConf.save(config, "train.yaml")
    return train_yaml("train.yaml")


def save_a_damaged_checkpoint(config):
    """Train without the guard, so that the checkpoint of batch 4 is sound and the latest, of batch 8, holds NaN."""
    unguarded = OmegaConf.merge(config, {"max_duration": "8ba"})
    unguarded.callbacks = {"fault_injector": {"faults": [fault("nan_weight", 6)]}}
    assert train_in_forks(unguarded) is None


def restart_as_advised(config, cause):
    """Train until the run halts for this cause, and then as advised to its end. Return the advised settings."""
    halt = train_in_forks(config)
    assert f"stopped the run with {cause}" in halt
    settings = advised(halt)
    assert settings == advised(report("cpu").stdout)
    assert train_in_forks(OmegaConf.merge(config, settings)) is None
    return settings


@pytest.mark.parametrize("autoresume", [False, True])
class TestInForkedRanks:
    def test_after_bad_data(self, config, autoresume):
        restart_as_advised(OmegaConf.merge(config, BAD_DATA, {"autoresume": autoresume}), "nonfinite_loss")
        assert summary("cpu")["verdict"] == "recovered"

    def test_after_too_high_a_rate(self, config, autoresume):
        config = OmegaConf.merge(config, TOO_HIGH_A_RATE, {"autoresume": autoresume})
        assert restart_as_advised(config, "divergence")["callbacks"]["loss_guard"] == {"lr_scale": 0.25}
        assert summary("cpu")["verdict"] != "diverged"

    def test_after_a_damaged_checkpoint(self, config, autoresume):
        save_a_damaged_checkpoint(config)
        config.update(autoresume=autoresume, load_path="cpu/saved/latest-rank0.pt")
        assert restart_as_advised(config, "nonfinite_state")["load_path"] == "cpu/saved/ep0-ba4-rank0.pt"


def test_after_a_damaged_sharded_checkpoint(config):
    config = OmegaConf.merge(config, SHARDED, {"autoresume": True})
    save_a_damaged_checkpoint(config)
    assert restart_as_advised(config, "nonfinite_state")["load_path"] == "cpu/saved/ep0-ba4"


def test_one_run_through_the_launcher_after_each_kind_of_halt(config):
    def launch_as_advised(ranks):
        config.merge_with(advised(report("cpu").stdout))
        OmegaConf.save(config, "train.yaml")
        return wait_for_process(start_process(train_command("train.yaml", ranks)))

    config.merge_with(TOO_HIGH_A_RATE, {"autoresume": True})
    save_a_damaged_checkpoint(config)
    config.merge_with(BAD_DATA)
    assert "stopped the run with nonfinite_state" in train_in_forks(config)

    code, output = launch_as_advised(ranks=2)
    assert code != 0 and "To restart, set these in the YAML" in output
    assert summary("cpu")["likeliest_cause"] == "nonfinite_loss", output

    # From here on one rank does, and saves the other's imports.
    code, output = launch_as_advised(ranks=1)
    assert code != 0 and "stopped the run with divergence" in output, output

    code, output = launch_as_advised(ranks=1)
    assert code == 0 and "[batch=80/80]" in output, output
