"""The demo's tokenizer and data, made from the documentation that ships with Python."""

import json
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import ByteLevelBPETokenizer

VOCABULARY = 512
_WORDS_PER_EXAMPLE, _MOST_TOKENS = 24, 63


def write_data(folder: Path) -> None:
    """Write `tokenizer/` and `data/train.jsonl`."""
    words = [word for name in sorted(topics) for word in topics[name].split() if any(map(str.isalpha, word))]
    starts = range(0, len(words) - _WORDS_PER_EXAMPLE, _WORDS_PER_EXAMPLE)
    examples = [words[start : start + _WORDS_PER_EXAMPLE] for start in starts]

    special = {"eos_token": "<eos>", "pad_token": "<pad>", "unk_token": "<unk>"}
    tokenizer = ByteLevelBPETokenizer()
    texts = map(" ".join, examples)
    tokenizer.train_from_iterator(texts, VOCABULARY, show_progress=False, special_tokens=list(special.values()))
    for example in examples:  # each fits max_seq_len, with its end token
        while len(tokenizer.encode(" ".join(example))) > _MOST_TOKENS:
            example.pop()
    for name in ("tokenizer", "data"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer" / "tokenizer.json"))
    inputs = ["input_ids", "attention_mask"]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": inputs, **special}
    (folder / "tokenizer" / "tokenizer_config.json").write_text(json.dumps(settings))
    rows = ({"prompt": example[0], "response": " " + " ".join(example[1:])} for example in examples)
    (folder / "data" / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
