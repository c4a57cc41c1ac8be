"""The demo's tokenizer and data, made from the documentation that ships with Python."""

import json
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import ByteLevelBPETokenizer

_VOCAB_SIZE = 512
_SPECIAL_TOKENS = {"eos_token": "<eos>", "pad_token": "<pad>", "unk_token": "<unk>"}
_WORDS_PER_EXAMPLE = 24
# With its end token, an example of this length fits the max_seq_len of demo.yaml.
_MAX_TOKENS_PER_EXAMPLE = 63


def write_data(folder: Path) -> None:
    """Write `tokenizer/` and `data/train.jsonl` into the folder."""
    examples = _split_documentation()
    tokenizer = _train_tokenizer(examples)
    for words in examples:
        while len(tokenizer.encode(" ".join(words))) > _MAX_TOKENS_PER_EXAMPLE:
            words.pop()
    _write_tokenizer(tokenizer, folder / "tokenizer")
    _write_examples(examples, folder / "data")


def _split_documentation() -> list[list[str]]:
    """Split Python's documentation into examples with the same number of words. Each word has a letter in it."""
    words = []
    for name in sorted(topics):
        for word in topics[name].split():
            if any(map(str.isalpha, word)):
                words.append(word)
    starts = range(0, len(words) - _WORDS_PER_EXAMPLE, _WORDS_PER_EXAMPLE)
    return [words[start : start + _WORDS_PER_EXAMPLE] for start in starts]


def _train_tokenizer(examples: list[list[str]]) -> ByteLevelBPETokenizer:
    """Train a byte-level BPE tokenizer on the examples."""
    tokenizer = ByteLevelBPETokenizer()
    texts = [" ".join(words) for words in examples]
    special_tokens = list(_SPECIAL_TOKENS.values())
    tokenizer.train_from_iterator(texts, _VOCAB_SIZE, show_progress=False, special_tokens=special_tokens)
    return tokenizer


def _write_tokenizer(tokenizer: ByteLevelBPETokenizer, folder: Path) -> None:
    """Save the tokenizer so that transformers' AutoTokenizer can load it."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        **_SPECIAL_TOKENS,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _write_examples(examples: list[list[str]], folder: Path) -> None:
    """Save the examples for the finetuning loader. The first word is the prompt, and the rest is the response."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = []
    for first_word, *other_words in examples:
        example = {"prompt": first_word, "response": " " + " ".join(other_words)}
        lines.append(json.dumps(example) + "\n")
    (folder / "train.jsonl").write_text("".join(lines))
