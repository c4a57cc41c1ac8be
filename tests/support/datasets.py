"""Real datasets on disk, and llm-foundry's loaders for them."""

import json
from pathlib import Path

import numpy as np
from streaming import MDSWriter

from tests.support.models import VOCABULARY, tokenizer

LENGTH = 16
BAD_ID = 900
# The loaders' tokenizer is larger than the models' vocabulary, so it can produce an id that they cannot index.
_TOKENIZER_SIZE = 72
_TOKEN_BEYOND_MODEL = 70


def tokens_of(sample, length=LENGTH):
    """Return the random tokens of the sample with this number, the same each time."""
    return np.random.default_rng(sample).integers(3, VOCABULARY, length)


def write_shards(folder, samples, bad=(), column="ndarray:int32", edit=lambda sample, tokens: tokens, **options):
    """Write a streaming dataset of tokens, in small shards.

    `samples` are numbered as the whole dataset will number them. Each one in `bad` holds BAD_ID plus its number.
    """
    with MDSWriter(out=str(folder), columns={"tokens": column}, size_limit=1500, **options) as writer:
        for sample in samples:
            tokens = tokens_of(sample)
            if sample in bad:
                tokens[5] = BAD_ID + sample
            tokens = edit(sample, tokens)
            if column == "bytes":
                writer.write({"tokens": tokens.tobytes()})
            else:
                _, _, dtype = column.partition(":")
                writer.write({"tokens": tokens.astype(dtype)})


def as_text(tokens):
    """Return the text that the tests' tokenizer turns into these tokens."""
    return " ".join(f"w{token}" for token in tokens)


def examples(count, too_long=(), bad=()):
    """Yield prompts with responses. Those in `too_long` have a long prompt, and those in `bad` a bad id."""
    for sample in range(count):
        prompt_length = 40 if sample in too_long else 2
        prompt = tokens_of(sample, prompt_length)
        response = tokens_of(sample + 1000, length=2 + sample % 3)
        if sample in bad:
            response = [_TOKEN_BEYOND_MODEL, *response]
        yield {"prompt": as_text(prompt), "response": as_text(response)}


def write_examples(folder, rows, is_streaming):
    """Write fine-tuning examples as the split `train`, in streaming shards or in a JSON Lines file."""
    if is_streaming:
        columns = {"prompt": "str", "response": "str"}
        with MDSWriter(out=str(Path(folder, "train")), columns=columns, size_limit=1000) as writer:
            for row in rows:
                writer.write(row)
    else:
        Path(folder).mkdir()
        Path(folder, "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def text_loader(workers=0, **dataset):
    """Return the config of llm-foundry's pretraining loader."""
    defaults = {"max_seq_len": LENGTH, "shuffle": True, "num_canonical_nodes": 2, "shuffle_block_size": 32}
    return {
        "name": "text",
        "dataset": {**defaults, **dataset},
        "prefetch_factor": 2 if workers else None,
        "drop_last": True,
        "num_workers": workers,
        "persistent_workers": False,
        "pin_memory": False,
    }


def finetuning_loader(is_streaming, **dataset):
    """Return the config of llm-foundry's fine-tuning loader, for the examples in the folder `data`."""
    defaults = {"max_seq_len": LENGTH, "shuffle": True, "split": "train", "decoder_only_format": True}
    if is_streaming:
        source = {"remote": str(Path("data").absolute()), "local": "cache"}
    else:
        source = {"hf_name": "./data"}
    return {**text_loader(), "name": "finetuning", "dataset": {**defaults, **source, **dataset}}


def build_loader(loader, rows=4):
    """Build a loader from its config, with batches of `rows` samples."""
    from llmfoundry.data import build_dataloader

    # llm-foundry changes the config that it is given, so it gets a copy.
    config = json.loads(json.dumps(loader))
    return build_dataloader(config, tokenizer(_TOKENIZER_SIZE), rows)
