"""`lossguard check` predicts the launch, from YAMLs as people write them."""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import transformers
import yaml
from composer.algorithms import SWA
from composer.callbacks import NaNMonitor
from composer.optim import DecoupledAdamW
from llmfoundry.command_utils import train_from_yaml
from llmfoundry.utils.config_utils import TRAIN_CONFIG_KEYS, TrainConfig, make_dataclass_and_log_config
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, UnsupportedInterpolationType
from typer.testing import CliRunner

from composer_lossguard import LossSanitizer, MoEBalancer, SetupError
from composer_lossguard.cli.app import app
from tests.cli.test_check import OTHER_REQUIRED_KEYS
from tests.support.datasets import build_loader, examples, finetuning_loader, text_loader, write_examples, write_shards
from tests.support.models import mpt, token_batch, tokenizer
from tests.support.training import mentions, train

MEGABLOCKS = "model.ffn_config={ffn_type: mb_dmoe, moe_num_experts: 4, moe_top_k: 2}"
WEIGHT_0 = [MEGABLOCKS, "model.ffn_config.moe_loss_weight=0.0"]
GUARD = "callbacks.loss_guard={}"
CHECKPOINTING = "fsdp_config.activation_checkpointing=true"
OWN_CODE = "code_paths=[registers_more.py]"
UNSET = "${oc.env:ONLY_ON_THE_CLUSTER}"


@pytest.fixture(autouse=True)
def config(own_folder, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("hf").absolute())
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder not in ("", ".")])
    tokenizer().save_pretrained("tokenizer")
    write_shards("shards", range(20), edit=lambda _, tokens: np.r_[tokens[:-1], tokenizer().eos_token_id])
    config = {
        "variables": {"length": 16},
        "model": {"name": "mpt_causal_lm", "vocab_size": 64},
        "tokenizer": {"name": "tokenizer"},
        "train_loader": text_loader(local="shards", max_seq_len="${variables.length}"),
        **OTHER_REQUIRED_KEYS,
    }
    Path("train.yaml").write_text(yaml.safe_dump(config))
    return config


def check(*overrides, path="train.yaml"):
    return CliRunner().invoke(app, ["check", path, "--json", *overrides])


def findings(*overrides, path="train.yaml"):
    """Return each finding as one line, having checked the exit code."""
    result = check(*overrides, path=path)
    told = json.loads(result.stdout)
    assert not told["bad"] and result.exit_code == any(x["severity"] == "error" for x in told["config"])
    return [f"{x['severity']}: {x['key']}: {x['problem']}. {x['advice']}" for x in told["config"]]


def pretrained(config, name="hf_causal_lm"):
    config.save_pretrained("model")
    return [f"model.name={name}", "model.pretrained_model_name_or_path=model"]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["max_durration=5ba"], "The nearest is 'max_duration'"),
        (["loss_guard={}"], "Move it under `callbacks`"),
        (["algorithms.loss_guard={}"], "Move it under `callbacks`"),
        (["callbacks.loss_gaurd={}"], "The nearest is 'loss_guard'"),
        (["optimizer.name=adamw_decoupled"], "no 'adamw_decoupled' for `optimizer`"),
        (["seed=soon"], "could not be converted"),
        (["algorithms=[gradient_clipping]"], "llm-foundry will refuse it"),
        (["scheduler=null"], "llm-foundry will refuse it"),
        (["save_folder=${variables.folder}"], "variables.folder"),
        (["save_folder=${my_resolver:folder}"], "my_resolver"),
        (WEIGHT_0, "has no attribute 'detach'"),
        ([*WEIGHT_0, "model.ffn_config.ffn_type=mb_moe", "callbacks.moe_balancer={}"], "Add loss_guard"),
        ([*WEIGHT_0, "callbacks.loss_sanitizer.strict=true"], "strict"),
        ([*WEIGHT_0, GUARD, "callbacks.mbmoe_tok_per_expert={}"], "keeps no routing counts"),
        ([MEGABLOCKS, CHECKPOINTING, "callbacks.loss_guard.action=warn"], "trains nothing"),
        ([MEGABLOCKS, CHECKPOINTING], "activation_checkpointing_reentrant"),
        ([MEGABLOCKS, CHECKPOINTING, "model.activation_checkpointing_target=[MPTBlock]"], "trains nothing"),
        ([MEGABLOCKS, "model.ffn_config.moe_top_k=4", "callbacks.moe_balancer={}"], "no router"),
        ([MEGABLOCKS, "callbacks.moe_monitor={}", "compile_config={}"], "torch.compile"),
        (["optimizer={name: decoupled_adamw, lr: 0.01, weight_decay: 0.1}"], "10% off"),
        (["optimizer={name: decoupled_lionw, weight_decay: 0.1}", "max_duration=2ba"], "10% off"),
        (["optimizer={name: clip_lion, lr: 1, param_groups: [{weight_decay: 0.2}]}", "max_duration=9h"], "20% off"),
    ],
)
def test_what_would_fail_is_an_error(overrides, words):
    (finding,) = findings(*overrides)
    assert finding.startswith("error") and words in finding


@pytest.mark.parametrize(
    "overrides",
    [
        [*WEIGHT_0, GUARD, "callbacks.moe_balancer={}", "callbacks.moe_monitor={}", CHECKPOINTING],
        [*WEIGHT_0, "callbacks.loss_sanitizer=null"],
        [*WEIGHT_0, "model.ffn_config.ffn_type=torch_dmoe", "callbacks.moe_balancer={}"],
        [MEGABLOCKS, "callbacks.mbmoe_tok_per_expert={}", "callbacks.nan_monitor={}"],
        [MEGABLOCKS, CHECKPOINTING, GUARD],
        [MEGABLOCKS, CHECKPOINTING, "fsdp_config.activation_checkpointing_reentrant=false"],
        [MEGABLOCKS, CHECKPOINTING, "model.activation_checkpointing_target=grouped_query_attention"],
        [MEGABLOCKS, "fsdp_config.activation_checkpointing_reentrant=true"],
        [CHECKPOINTING, GUARD, "algorithms.swa={}", OWN_CODE, "callbacks.moe_monitor={}", "compile_config={}"],
        ["model.ffn_config.ffn_type=my_own", "callbacks.moe_balancer={}"],
        ["model.name=my_own", OWN_CODE, "callbacks.moe_balancer={}"],
        [OWN_CODE, "optimizer={name: adamw, lr: 1e-4, weight_decay: 0.1}"],
        ["optimizer={name: decoupled_adamw, lr: 0.01, weight_decay: 0.001}"],
    ],
    ids=" ".join,
)
def test_what_would_train_is_left_alone(overrides):
    assert findings(*overrides) == []


@pytest.mark.parametrize(
    ("override", "run"),
    [
        ("callbacks.nan_monitor={}", lambda: {"callbacks": [NaNMonitor()]}),
        ("callbacks.loss_sanitizer={}", lambda: {"callbacks": [LossSanitizer()]}),
        ("callbacks.moe_balancer={}", lambda: {"callbacks": [MoEBalancer()]}),
        ("algorithms.swa={}", lambda: {"algorithms": [SWA()]}),
        ("callbacks.loss_guard.loss.router_zloss=0.1", lambda: {"guard": {"loss": {"router_zloss": 0.1}}}),
        ("callbacks.loss_guard.tokens.unk_token_id=64", lambda: {"guard": {"tokens": {"unk_token_id": 64}}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_check_and_the_run_refuse_in_the_same_words(override, run):
    with pytest.raises(SetupError) as refused:
        raise train(1, model=mpt, data=token_batch, **{"guard": {"preset": "unattended"}, **run()}).error
    assert findings(OWN_CODE, "callbacks.loss_guard.preset=unattended", override) == [
        f"error: callbacks: {refused.value}. "
    ]


def test_the_balancer_needs_a_hugging_face_family_that_it_knows():
    balancer = "callbacks.moe_balancer={}"
    assert "no router" in findings(balancer, *pretrained(transformers.LlamaConfig()))[0]
    for config in (transformers.MixtralConfig(), transformers.DbrxConfig(), transformers.OlmoeConfig()):
        assert findings(balancer, *pretrained(config)) == []
    own_code = transformers.LlamaConfig(auto_map={"AutoModelForCausalLM": "modeling.MyMoE"})
    assert findings(balancer, *pretrained(own_code)) == []


def test_what_may_exist_only_on_the_cluster_is_a_warning(monkeypatch):
    named = ["callbacks.loss_guard.alerts.url_env=MY_HOOK", "callbacks.loss_guard.rows.quarantine=bad.txt"]
    variable, file = findings(*named)
    assert variable.startswith("warning") and "MY_HOOK, which is not set" in variable
    assert file.startswith("warning") and "bad.txt" in file
    monkeypatch.setenv("MY_HOOK", "http://127.0.0.1/never-called")
    Path("bad.txt").write_text("dataset: 20 samples\n3")
    assert findings(*named) == []


@pytest.mark.parametrize(
    ("text", "words"), [("dataset: 7 samples", "another dataset"), ("20", "only 20"), ("x", "line 1")]
)
def test_a_quarantine_file_that_does_not_fit(text, words):
    Path("bad.txt").write_text(text)
    (finding,) = findings("callbacks.loss_guard.rows.quarantine=bad.txt")
    assert finding.startswith("error") and words in finding


@pytest.mark.parametrize(
    "dataset",
    [
        {"eos_token_id": 5},
        {"bos_token_id": 5},
        {"eos_token_id": 0, "bos_token_id": 5, "override_bos_token_id_mismatch_error": True},
    ],
    ids=str,
)
def test_a_special_token_that_llm_foundry_refuses(dataset):
    with pytest.raises(ValueError) as refused:
        build_loader(text_loader(local="shards", **dataset))
    overrides = [f"train_loader.dataset.{key}={value}" for key, value in dataset.items()]
    (finding,) = findings(*overrides)
    assert finding.startswith("error") and str(refused.value) in finding


def test_a_special_token_that_llm_foundry_accepts():
    assert findings("train_loader.dataset.eos_token_id=0") == []
    overridden = [
        "train_loader.dataset.eos_token_id=5",
        "train_loader.dataset.override_eos_token_id_mismatch_error=true",
    ]
    assert findings(*overridden) == []


def test_the_run_too_warns_of_a_tenth_off_every_weight_at_any_rate():
    run = train(3, guard={}, optimizer=partial(DecoupledAdamW, lr=0.05, weight_decay=0.1))
    assert "10% off every weight" in run.incidents_with(cause="not_training")[0]["message"]


def test_the_parameters_of_an_mcli_file(config):
    del config["optimizer"]
    parameters = (
        yaml.safe_dump({"parameters": config}) + "  optimizer: {name: decoupled_adamw, lr: 1e-4, weight_decay: 1e-2}\n"
    )
    Path("mcli.yaml").write_text("name: run\ncommand: |\n  echo ${#NODES[@]} ${X:-${Y}\n" + parameters)
    assert "1% off" in findings(path="mcli.yaml")[0]
    assert findings("optimizer.weight_decay=0", path="mcli.yaml") == []


def finetuning(config, rows, **dataset):
    write_examples("data", rows, is_streaming=False)
    Path("train.yaml").write_text(yaml.safe_dump({**config, "train_loader": finetuning_loader(False, **dataset)}))


def test_a_preprocessing_function_in_the_current_folder(config):
    finetuning(config, ({"q": row["prompt"], "a": row["response"]} for row in examples(8)))
    Path("my_own_format.py").write_text("def convert(row):\n    return {'prompt': row['q'], 'response': row['a']}\n")
    assert findings("train_loader.dataset.preprocessing_fn=my_own_format:convert") == []
    missing = check("train_loader.dataset.preprocessing_fn=nowhere:convert")
    assert missing.exit_code == 2 and "nowhere:convert" in missing.stderr


@pytest.mark.parametrize(
    "key",
    [
        "model.use_auth_token",
        "tokenizer.kwargs.token",
        "train_loader.dataset.shuffle_seed",
        "train_loader.dataset.local",
        "callbacks.loss_guard.folder",
        "optimizer.eps",
        "eval_loader.dataset.remote",
    ],
)
def test_a_variable_that_is_not_needed_hides_nothing(key):
    others = [
        "train_loader.dataset.remote=shards",
        "eval_loader={name: text, dataset: {local: shards, max_seq_len: 16}}",
    ]
    overrides = [*others, GUARD, "callbacks.nan_monitor={}", f"{key}={UNSET}"]
    variable, other = findings(*overrides)
    assert variable.startswith(f"error: {key}") and "ONLY_ON_THE_CLUSTER" in variable
    assert "Remove nan_monitor" in other


def test_llm_foundry_reads_no_environment_variable_even_if_it_is_set(monkeypatch):
    monkeypatch.setenv("FOLDER", "saved")
    override = "save_folder=${oc.env:FOLDER,elsewhere}"
    (finding,) = findings(override)
    assert finding.startswith("error: save_folder") and "oc.env" in finding
    assert findings(override, OWN_CODE)[0].startswith("warning: save_folder")
    with pytest.raises(UnsupportedInterpolationType):
        train_from_yaml("train.yaml", [override])


def test_a_value_that_is_left_open_and_never_read_is_only_listed():
    assert (
        "variables.later, which cannot be resolved here"
        in json.loads(check("variables.later=???").stdout)["not_checked"]
    )
    assert findings("variables.later=???") == []
    assert findings("variables.later=???", "run_name=${variables.later}")[0].startswith("error: run_name")


@pytest.mark.parametrize("key", [*OTHER_REQUIRED_KEYS, "tokenizer"])
def test_a_key_that_llm_foundry_requires(config, key):
    def build_config_class():
        make_dataclass_and_log_config(OmegaConf.create(config), TrainConfig, TRAIN_CONFIG_KEYS, transforms="all")

    build_config_class()
    del config[key]
    with pytest.raises((KeyError, MissingMandatoryValue), match=key):
        build_config_class()
    Path("train.yaml").write_text(yaml.safe_dump(config))
    (finding,) = findings()
    assert finding.startswith(f"error: {key}: llm-foundry refuses a YAML without it")


@pytest.mark.parametrize(
    "key",
    [
        "model.vocab_size",
        "train_loader.dataset.local",
        "train_loader.dataset.token_encoding_type",
        "train_loader.dataset.hf_kwargs.data_files",
    ],
)
def test_an_unset_variable_that_is_needed_is_named(key):
    result = check(f"{key}={UNSET}")
    assert result.exit_code == 2 and "ONLY_ON_THE_CLUSTER" in result.stderr


def test_a_needed_value_that_refers_to_a_variable_is_named():
    result = check(f"variables.length={UNSET}")
    assert result.exit_code == 2 and mentions(result.stderr, "max_seq_len", "${variables.length}", "oc.env")


def test_an_unset_weight_is_not_guessed():
    (finding,) = findings(MEGABLOCKS, CHECKPOINTING, f"model.ffn_config.moe_loss_weight={UNSET}")
    assert "ONLY_ON_THE_CLUSTER" in finding


def test_t5_has_no_limit_of_positions_and_gpt2_has(config):
    finetuning(config, examples(8), max_seq_len=1024, decoder_only_format=False)
    assert findings(*pretrained(transformers.T5Config(n_positions=512), "hf_t5")) == []
    gpt2 = pretrained(transformers.GPT2Config(n_positions=512))
    assert "n_positions is 512" in findings(*gpt2, "train_loader.dataset.decoder_only_format=true")[0]


def test_an_encoder_and_its_decoder_each_take_the_whole_length(config):
    finetuning(config, examples(8), max_seq_len=5, decoder_only_format=False)
    assert findings(*pretrained(transformers.T5Config(), "hf_t5")) == []


def test_a_loader_that_cannot_be_read_costs_only_the_check_of_its_data():
    (finding,) = findings("train_loader.name=contrastive_pairs", *WEIGHT_0)
    assert "has no attribute 'detach'" in finding
    result = check("train_loader.name=contrastive_pairs")
    assert result.exit_code == 0 and "train_loader" in json.loads(result.stdout)["not_checked"][0]


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("deep: " + "[" * 300 + "]" * 300, "nested more than 30 deep"),
        ("loop: &loop [*loop]", "nested more than 30 deep"),
        (BOMB, "more than 100,000"),
        ("# " + "x" * 1_000_000, "limit of 1 MB"),
    ],
    ids=["deep", "endless", "aliases", "large"],
)
def test_a_yaml_past_a_limit_is_refused_by_name(text, words):
    Path("train.yaml").write_text(Path("train.yaml").read_text() + text)
    result = check()
    assert result.exit_code == 2 and "train.yaml" in result.stderr and words in result.stderr


def test_a_yaml_at_the_limit_of_nesting_is_read():
    Path("train.yaml").write_text(Path("train.yaml").read_text() + "metadata: " + "{a: " * 29 + "1" + "}" * 29)
    assert findings() == []


def test_a_key_that_code_of_ones_own_may_take_is_only_a_warning():
    (finding,) = findings(OWN_CODE, "my_setting=1")
    assert finding.startswith("warning: my_setting")
