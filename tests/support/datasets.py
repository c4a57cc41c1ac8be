"""Real datasets on disk, and llm-foundry's loaders for them."""

import json
from pathlib import Path

import numpy as np
from streaming import MDSWriter

from tests.support.models import VOCABULARY, tokenizer

LENGTH, BAD_ID = 16, 900


def tokens_of(sample, length=LENGTH):
    return np.random.default_rng(sample).integers(3, VOCABULARY, length)


def write_shards(folder, samples, bad=(), column="ndarray:int32", edit=lambda sample, tokens: tokens, **options):
    """`samples` are numbered as the whole dataset will number them. A bad one holds BAD_ID plus its number."""
    with MDSWriter(out=str(folder), columns={"tokens": column}, size_limit=1500, **options) as writer:
        for sample in samples:
            tokens = tokens_of(sample)
            tokens[5] = BAD_ID + sample if sample in bad else tokens[5]
            tokens = edit(sample, tokens)
            writer.write({"tokens": tokens.tobytes() if column == "bytes" else tokens.astype(column.partition(":")[2])})


def as_text(tokens):
    return " ".join(f"w{token}" for token in tokens)


def examples(count, too_long=(), bad=()):
    """With a tokenizer that is larger than the model, the word w70 is a bad id."""
    for sample in range(count):
        prompt, response = tokens_of(sample, 40 if sample in too_long else 2), tokens_of(sample + 1000, 2 + sample % 3)
        yield {"prompt": as_text(prompt), "response": as_text([70, *response] if sample in bad else response)}


def write_examples(folder, rows, is_streaming):
    if is_streaming:
        with MDSWriter(
            out=str(Path(folder, "train")), columns={"prompt": "str", "response": "str"}, size_limit=1000
        ) as writer:
            for row in rows:
                writer.write(row)
    else:
        Path(folder).mkdir()
        Path(folder, "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def text_loader(workers=0, **dataset):
    options = {"drop_last": True, "num_workers": workers, "persistent_workers": False, "pin_memory": False}
    dataset = {"max_seq_len": LENGTH, "shuffle": True, "num_canonical_nodes": 2, "shuffle_block_size": 32, **dataset}
    return {"name": "text", "dataset": dataset, "prefetch_factor": 2 if workers else None, **options}


def finetuning_loader(is_streaming, **dataset):
    source = {"remote": str(Path("data").absolute()), "local": "cache"} if is_streaming else {"hf_name": "./data"}
    dataset = {
        "max_seq_len": LENGTH,
        "shuffle": True,
        "split": "train",
        "decoder_only_format": True,
        **source,
        **dataset,
    }
    return {**text_loader(), "name": "finetuning", "dataset": dataset}


def build_loader(loader, rows=4):
    from llmfoundry.data import build_dataloader

    return build_dataloader(json.loads(json.dumps(loader)), tokenizer(72), rows)
