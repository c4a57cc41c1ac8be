"""Batches that the model cannot index."""

from functools import partial

import pytest
import torch
import transformers
from composer import ComposerModel
from composer.models import HuggingFaceModel
from torch import nn

from composer_lossguard.data.token_check import TokenCheck
from composer_lossguard.data.vocabulary import read_vocabulary
from composer_lossguard.options.sections import TokenOptions
from tests.support.containment import Uncontained
from tests.support.models import SMALL, VOCABULARY, as_composer_model, edit_batches, llama, mpt, token_batch, tokenizer
from tests.support.ranks import on_ranks
from tests.support.training import assert_same, fault, mentions, train

run = partial(train, 3, model=llama, data=token_batch, device_train_microbatch_size=2)


def setting(key, value, row=2, position=3):
    return lambda batch: batch[key][row, position].fill_(value)


def with_value(key, value, rank=None):
    return edit_batches(token_batch, [1], setting(key, value), rank)


def gpt2():
    dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = transformers.GPT2Config(VOCABULARY, n_positions=8, n_embd=16, n_layer=1, n_head=2, **dropout)
    return as_composer_model(transformers.GPT2LMHeadModel(config))


def t5():
    config = transformers.T5Config(VOCABULARY, 16, 8, 32, 1, num_heads=2, dropout_rate=0, decoder_start_token_id=0)
    return as_composer_model(transformers.T5ForConditionalGeneration(config))


def encoder(kind, positions):
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = getattr(transformers, f"{kind}Config")(**SMALL, **dropout, max_position_embeddings=positions, num_labels=3)
    return as_composer_model(getattr(transformers, f"{kind}ForSequenceClassification")(config))


bert, roberta = partial(encoder, "Bert", 8), partial(encoder, "Roberta", 10)


def classified(index, length=8):
    batch = token_batch(index, length=length)
    return {**batch, "labels": batch["input_ids"][:, 0] % 3, "token_type_ids": torch.zeros_like(batch["input_ids"])}


def with_more(**makers):
    return lambda index: {**token_batch(index), **{key: make() for key, make in makers.items()}}


def lengthened(make_batch, length):
    return lambda batch: batch.update(make_batch(1, length=length))


def converted(key, dtype):
    return lambda batch: batch.update({key: batch[key].to(dtype)})


with_decoder = with_more(decoder_input_ids=lambda: torch.full((4, 8), 5))
with_positions = with_more(position_ids=lambda: torch.arange(8).repeat(4, 1))

FAMILY = {
    "id too large": (llama, token_batch, setting("input_ids", 64), "input_ids on rank 0 holds 64"),
    "negative id": (llama, token_batch, setting("input_ids", -100), "labels are not copied into the inputs"),
    "label too large": (llama, token_batch, setting("labels", 900), "labels on rank 0 holds 900"),
    "label of -1": (llama, token_batch, setting("labels", -1), "tokens.ignore_index"),
    "float ids": (llama, token_batch, converted("input_ids", torch.float32), "torch.float32"),
    "16-bit ids": (llama, token_batch, converted("input_ids", torch.int16), "torch.int16"),
    "32-bit labels": (llama, token_batch, converted("labels", torch.int32), "torch.int32"),
    "float labels": (llama, token_batch, converted("labels", torch.float32), "torch.float32"),
    "mpt id": (mpt, token_batch, setting("input_ids", 99), "holds 99"),
    "mpt too long": (mpt, token_batch, lengthened(token_batch, 17), "17 tokens long, and the model takes at most 16"),
    "too long": (gpt2, token_batch, lengthened(token_batch, 9), "9 tokens long"),
    "position id": (gpt2, with_positions, setting("position_ids", 8), "position_ids on rank 0 holds 8"),
    "decoder id": (t5, with_decoder, setting("decoder_input_ids", 70), "decoder_input_ids on rank 0 holds 70"),
    "decoder label": (t5, token_batch, setting("labels", 70), "labels on rank 0 holds 70"),
    "token type": (bert, classified, setting("token_type_ids", 2), "2 token types"),
    "class": (bert, classified, lambda batch: batch["labels"][1].fill_(3), "check num_labels"),
    "reserved positions": (roberta, classified, lengthened(classified, 9), "takes at most 8"),
}


@pytest.mark.parametrize("name", FAMILY)
def test_the_family_of_batches_that_cannot_be_indexed(name):
    model, data, edit, words = FAMILY[name]
    bad = edit_batches(data, [1], edit)
    guarded = run(guard={}, model=model, data=bad)
    assert_same(guarded, run(model=model, data=data, without=[1]))
    assert guarded.timeline == [(1, "bad_token", "skip")] and words in guarded.incidents[0]["message"]
    with pytest.raises((IndexError, RuntimeError, AssertionError, ValueError)):
        run(model=model, data=bad)


@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp1_flat", "fsdp2"])
def test_every_rank_skips_under_every_layout(layout):
    data = with_value("input_ids", 64, rank=1)
    for guarded, oracle in on_ranks(
        2, lambda: (run(guard={"show_text": True}, data=data, layout=layout), run(without=[1], layout=layout))
    ):
        assert_same(guarded, oracle)
        (detail,) = guarded.incidents[0]["details"]
        assert [detail[key] for key in ("rank", "row", "position", "id", "limit")] == [1, 2, 3, 64, 64]
        words = [f"w{token}" for token in token_batch(1, rank=1)["input_ids"][2].tolist()]
        assert detail["text"] == " ".join([*words[:3], "<<64>>", *words[4:]])


@pytest.mark.parametrize(
    ("key", "options", "stand_in"), [("input_ids", {}, 2), ("input_ids", {"unk_token_id": 9}, 9), ("labels", {}, -100)]
)
def test_replace(key, options, stand_in):
    guard = {"tokens": {"action": "replace", **options}}
    bad, mended = with_value(key, 500, rank=1), with_value(key, stand_in, rank=1)
    for guarded, oracle in on_ranks(2, lambda: (run(guard=guard, data=bad), run(data=mended))):
        assert_same(guarded, oracle)
        assert (guarded.timeline, guarded.skipped) == ([(1, "bad_token", "replace")], [])


def test_raise_stops_every_rank():
    runs = on_ranks(2, lambda: run(guard={"tokens": {"action": "raise"}}, faults=[fault("bad_token", 1, 1)]))
    (message,) = {str(result.error) for result in runs}
    assert "bad_token" in message and "rank 1" in message and [result.batches for result in runs] == [1, 1]


def test_ignore_leaves_the_batch_to_the_model():
    with pytest.raises(IndexError):
        run(guard={"tokens": {"action": "ignore"}}, data=with_value("input_ids", 64))


def test_a_dry_run_uses_stand_ins_and_goes_on():
    dry = run(guard={"action": "warn", "tokens": {"action": "raise"}}, data=with_value("input_ids", 64))
    assert_same(dry, run(data=with_value("input_ids", 2)))
    assert dry.timeline == [(1, "bad_token", "warn")]


def test_a_larger_tokenizer_is_called_out_at_the_start():
    def model():
        net = llama()
        net.tokenizer = tokenizer(70)
        return net

    start, incident = run(guard={}, model=model, data=with_value("input_ids", 66)).console
    assert "70 tokens" in start and "64 rows" in start
    assert mentions(incident, "tokenizer", "70 tokens", 64)


def token_check(model, **options):
    options = TokenOptions(**options)
    return TokenCheck(model, read_vocabulary(model, options), options, False, False, Uncontained())


def findings(model, batch, **options):
    repaired, found = token_check(model, **options).replace_bad_ids(batch)
    return repaired, found.details()


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("input_ids", -1, "padding token that was never set"),
        ("input_ids", 40000 - 65536, "40000 stored in a signed 16-bit integer"),
        ("input_ids", 7 * 65536 + 9, "two 16-bit ids"),
        ("input_ids", 7 * 2**32 + 9, "two 32-bit ids"),
        ("input_ids", 50000, "one past the last row"),
        ("input_ids", 51234, "another tokenizer"),
        ("labels", 65436, "-100 stored in an unsigned"),
    ],
)
def test_the_value_suggests_the_cause(key, value, words):
    batch = with_value(key, value)(1)
    _, (detail,) = findings(llama(), batch, vocab_size=50000)
    assert words in detail["hint"]
    assert batch[key][2, 3] == value, "the dataset's own tensor was written to"


def test_a_good_batch_is_passed_on_as_the_same_object():
    batch = edit_batches(token_batch, [1], setting("labels", -100))(1)
    batch["input_ids"] = batch["input_ids"].int()
    assert findings(llama(), batch)[0] is batch


def test_values_that_a_model_handles_itself_are_no_fault():
    multimodal = llama()
    multimodal.model.config.image_token_index = 64
    assert findings(multimodal, with_value("input_ids", 64)(1))[1] == []
    own_ignore = llama()
    own_ignore.criterion = nn.CrossEntropyLoss(ignore_index=-1)
    assert findings(own_ignore, with_value("labels", -1)(1))[1] == []
    assert findings(llama(), with_value("labels", -1)(1), ignore_index=-1)[1] == []
    assert findings(llama(), token_batch(0, length=3000))[1] == [], "rotary positions have no table"
    padded = classified(0, length=10)
    padded["input_ids"][:, 8:] = 1
    assert findings(roberta(), padded)[1] == []


def test_position_tables_that_do_not_limit_the_text():
    with_tower = llama()
    with_tower.model.audio_tower = nn.ModuleDict({"embed_positions": nn.Embedding(4, 2)})
    rotary = transformers.EsmConfig(
        **SMALL, max_position_embeddings=4, position_embedding_type="rotary", pad_token_id=1
    )
    for model in (with_tower, as_composer_model(transformers.EsmForMaskedLM(rotary))):
        model(token_batch(0))
        assert findings(model, token_batch(0))[1] == []


def test_labels_that_index_nothing_may_have_any_type():
    model = as_composer_model(transformers.ElectraForPreTraining(transformers.ElectraConfig(**SMALL, embedding_size=8)))
    batch = {**token_batch(0), "labels": torch.ones(4, 8, dtype=torch.bool)}
    model(batch)
    assert findings(model, batch)[1] == []


def test_the_layers_of_transformer_engine_leave_a_model_known():
    class Linear(nn.Linear):
        def forward(self, x):
            return super().forward(x)

    model = mpt()
    model.model.transformer.blocks[0].ffn.up_proj.__class__ = Linear
    too_long = token_batch(0, length=17)
    assert findings(model, too_long)[1] == [], "the user's own layer may do anything"
    Linear.forward.__module__ = "transformer_engine.pytorch.module.linear"
    assert findings(model, too_long)[1][0]["length"] == 17


def test_a_resized_embedding_counts_and_not_the_config():
    core = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL))
    model = HuggingFaceModel(core, tokenizer(70), allow_embedding_resizing=True)
    core.config.vocab_size = VOCABULARY
    assert findings(model, with_value("input_ids", 69)(1))[1] == []


class Bare(ComposerModel):
    def __init__(self):
        super().__init__()
        self.table, self.out = nn.Embedding(VOCABULARY, 4), nn.Linear(4, VOCABULARY)

    def forward(self, batch):
        return self.out(self.table(batch["input_ids"] if isinstance(batch, dict) else batch[0]))

    def loss(self, outputs, batch):
        return nn.functional.cross_entropy(outputs.mT, batch["labels"] if isinstance(batch, dict) else batch[1])


def test_a_bare_composer_model():
    assert_same(run(guard={}, model=Bare, data=with_value("labels", 64)), run(model=Bare, without=[1]))


def test_a_tuple_batch_is_checked_once_the_vocabulary_is_named():
    def pairs(index):
        batch = with_value("input_ids", 64)(index)
        return batch["input_ids"], batch["labels"]

    guard = {"tokens": {"vocab_size": VOCABULARY}}
    assert_same(run(guard=guard, model=Bare, data=pairs), run(model=Bare, without=[1]))


def test_a_model_with_no_token_inputs_is_left_alone():
    batch = {"pixels": torch.full((2, 2), 255), "labels": torch.tensor([-5, 999])}
    assert findings(Bare(), batch) == (batch, [])


def test_a_batch_on_a_device_is_checked_without_reading_it():
    """Reading a meta tensor raises, as reading a GPU tensor would sync."""
    batch = {key: value.to("meta") for key, value in token_batch(0).items()}
    repaired, found = token_check(llama()).replace_bad_ids(batch)
    assert found.count.is_meta and repaired["input_ids"].shape == (4, 8)
