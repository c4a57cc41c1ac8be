"""`lossguard check`, on real shards."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from typer.testing import CliRunner

from composer_lossguard.cli.app import app
from tests.support.datasets import examples, finetuning_loader, text_loader, tokens_of, write_examples, write_shards
from tests.support.models import llama, tokenizer

OTHER_REQUIRED_KEYS = {
    "optimizer": {},
    "scheduler": {},
    "max_seq_len": 16,
    "max_duration": "1000ba",
    "global_train_batch_size": 4,
    "device_train_microbatch_size": 4,
}


def check(loader, *flags, model=None):
    tokenizer(72).save_pretrained("tokenizer")
    config = {"model": model or {"name": "mpt_causal_lm", "vocab_size": "${variables.size}"}, "variables": {"size": 64}}
    config |= {"tokenizer": {"name": "tokenizer"}, "train_loader": loader, **OTHER_REQUIRED_KEYS}
    Path("train.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return CliRunner().invoke(app, ["check", "train.yaml", *flags])


def found(loader, *flags, **options):
    result = check(loader, "--json", *flags, **options)
    bad = [(x["sample"], x["kind"]) for x in json.loads(result.stdout)["bad"]]
    assert result.exit_code == bool(bad)
    return bad


@pytest.mark.parametrize("options", [{}, {"column": "bytes"}, {"compression": "zstd"}], ids=str)
def test_ids_outside_the_vocabulary_over_several_streams(options):
    write_shards("first", range(40), bad={37}, **options)
    write_shards("second", range(40, 90), bad={40, 89}, **options)
    loader, before = text_loader(streams={x: {"local": x} for x in ("first", "second")}), sorted(Path().rglob("*/*"))
    assert found(loader) == [(37, "bad_id"), (40, "bad_id"), (89, "bad_id")]
    assert found(loader, "--limit", "41") == [(37, "bad_id"), (40, "bad_id")]
    assert found(loader, "variables.size=2000") == []
    assert [path for path in sorted(Path().rglob("*/*")) if path.parts[0] != "tokenizer"] == before


@pytest.mark.parametrize(("written", "read"), [(np.int32, "int64"), (np.uint16, "int32"), (np.int64, "int32")])
def test_the_wrong_integer_type(written, read):
    write_shards("data", range(4), column="bytes", edit=lambda _, tokens: tokens.astype(written))
    assert found(text_loader(local="data", token_encoding_type=read)) == [(at, "integer_type") for at in range(4)]


def test_long_repeats_but_not_padding_or_a_repeat_across_samples():
    rows = {
        2: np.tile([7, 8], 40),
        3: np.r_[5, np.full(79, 1)],
        5: np.r_[tokens_of(5, 60), [9] * 20],
        6: np.r_[[9] * 20, tokens_of(6, 60)],
    }
    write_shards("data", range(8), edit=lambda sample, _: rows.get(sample, tokens_of(sample, 80)))
    assert found(text_loader(local="data", max_seq_len=80)) == [(2, "repetition")]


def test_shards_that_cannot_be_read():
    write_shards("data", range(60), bad={59})
    first, second, *_ = sorted(Path("data").glob("*.mds"))
    first.unlink()
    second.write_bytes(second.read_bytes()[:-9])
    assert [kind for _, kind in found(text_loader(local="data"))] == ["unreadable_shard", "unreadable_shard", "bad_id"]
    assert "shard.00001.mds" in check(text_loader(local="data")).stdout


@pytest.mark.parametrize("is_streaming", [False, True])
def test_finetuning_examples(is_streaming, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("hf").absolute())
    write_examples("data", examples(20, too_long=[4], bad=[11]), is_streaming)
    assert found(finetuning_loader(is_streaming)) == [(4, "no_label")]  # llm-foundry grows the embedding to hold w70
    limited = found(finetuning_loader(is_streaming), "callbacks.loss_guard.tokens.vocab_size=64")
    assert limited == [(4, "no_label"), (11, "bad_id")]


def test_a_hugging_face_model_is_known_by_its_config_and_grows_with_the_tokenizer():
    llama().config.save_pretrained("model")
    write_shards("data", range(4), edit=lambda sample, tokens: np.r_[tokens, 70 + sample])
    model = {"name": "hf_causal_lm", "pretrained_model_name_or_path": "model"}
    assert found(text_loader(local="data", max_seq_len=32), model=model) == [(2, "bad_id"), (3, "bad_id")]


def test_the_quarantine_file_keeps_what_a_person_added():
    write_shards("data", range(20), bad={3})
    Path("quarantine.txt").write_text("12 # mine")
    for _ in range(2):
        check(text_loader(local="data"), "--quarantine", "quarantine.txt")
    assert [line.split()[0] for line in Path("quarantine.txt").read_text().splitlines()] == ["12", "3"]


@pytest.mark.parametrize(
    ("loader", "words"),
    [
        ({}, "no train_loader"),
        (text_loader(local="nowhere"), "index of the dataset"),
    ],
)
def test_what_cannot_be_checked_says_why(loader, words):
    result = check(loader)
    assert result.exit_code == 2 and words in result.stderr


class TestTheRestOfTheYaml:
    @staticmethod
    def findings(*overrides, ends=True, loader=None, **shards):
        end = tokenizer().eos_token_id
        if not Path("data").exists():
            write_shards("data", range(20), edit=lambda _, x: np.r_[x[:-1], end] if ends else x, **shards)
        result = check(loader or text_loader(local="data"), "--json", *overrides)
        told = json.loads(result.stdout)
        assert result.exit_code == any(x["severity"] == "error" for x in told["config"]) or told["bad"]
        return {x["kind"]: x["problem"] for x in told["config"]}, told

    def test_a_sound_one_says_what_was_checked_and_what_was_not(self):
        sound = ["optimizer={name: decoupled_adamw, lr: 6e-4, weight_decay: 1e-4}", "scheduler.t_warmup=0.1dur"]
        kinds, told = self.findings(*sound, "callbacks.loss_guard.preset=unattended", "icl_tasks=tasks.yaml")
        assert not kinds and "icl_tasks" in told["not_checked"] and "the guard's options" in told["checked"]
        assert "Not checked:" in check(text_loader(local="data")).stdout

    @pytest.mark.parametrize(
        ("override", "kind", "fact"),
        [
            ("callbacks.loss_guard.rolback={}", "option", "rollback"),
            ("callbacks.moe_balancer.rate=7", "option", "rate"),
            ("callbacks.lossguard={}", "option", "lossguard"),
            ("model.max_seq_len=4", "too_long", "is 4"),
            ("train_loader.dataset.max_seq_len=4", "truncation", "%"),
            ("train_loader.dataset.eos_token_id=71", "end_token", "never occurs"),
            ("tokenizer.kwargs.pad_token=${variables.end}", "end_token", "never a label"),
            ("optimizer={name: decoupled_adamw, lr: 1e-4, weight_decay: 0.01}", "weight_decay", "0.01"),
            ("scheduler.t_warmup=300ep", "warm_up", "1500 steps"),
            ("scheduler={name: cosine_with_warmup, t_max: 400ba}", "schedule", "400 of 1000"),
            ("eval_loader={name: text, dataset: {local: nowhere, max_seq_len: 8}}", "eval_dataset", "nowhere"),
            ("eval_loader=[{name: text, dataset: {local: bad, max_seq_len: 99}}]", "eval_dataset", "sample 3"),
        ],
    )
    def test_each_mistake_is_named(self, override, kind, fact):
        write_shards("bad", range(6), bad={3})
        kinds, told = self.findings(override, f"variables.end='{tokenizer().eos_token}'")
        assert fact in kinds[kind] and not told["bad"]

    def test_ids_are_judged_by_the_embedding_that_the_host_resizes(self):
        assert not self.findings("variables.size=10")[1]["bad"]

    def test_the_share_of_responses_that_truncation_cuts(self):
        write_examples("data", examples(20, too_long=[4, 5]), True)
        assert self.findings(loader=finetuning_loader(True))[1]["truncation"]["responses"] == 0.1

    @pytest.mark.parametrize("override", ["target_responses=none", "target_prompts=7", "streams=3", "local=[1]"])
    def test_a_bad_setting_gets_one_line(self, override):
        write_examples("data", examples(4), True)
        result = check(finetuning_loader(True), f"train_loader.dataset.{override}")
        assert result.exit_code == 2 and "Traceback" not in result.output and "dataset" in result.output
