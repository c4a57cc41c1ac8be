"""Counts what the preset says and does in healthy runs: python -m benchmarks.false_alarms TEXT_FILE

The fine-tuning runs download their models from the Hugging Face hub.
"""

import argparse
import multiprocessing
import random
from functools import partial
from pathlib import Path

import torch
import transformers
from composer import ComposerModel, Trainer
from composer.algorithms import GradientClipping
from composer.models import HuggingFaceModel
from composer.optim import CosineAnnealingWithWarmupScheduler

from benchmarks.text_model import Batch, Text, llama
from composer_lossguard import LossGuard
from composer_lossguard.cli.report.summary import read_run

Setup = tuple[ComposerModel, list[Batch], float]


def passages(path: Path) -> list[str]:
    found = [passage for passage in path.read_text(encoding="utf-8").split("\n\n") if len(passage.split()) > 3]
    random.Random(0).shuffle(found)
    return found


def from_scratch(path: Path, rows: int) -> Setup:
    text = Text(path)
    return llama(text.size, 64, 2), text.batches(3000, rows, seed=0), 3e-3


def distilgpt2(path: Path, rows: int) -> Setup:
    return language_model("distilbert/distilgpt2", path, rows)


def smollm2(path: Path, rows: int) -> Setup:
    return language_model("HuggingFaceTB/SmolLM2-135M-Instruct", path, rows)


def language_model(name: str, path: Path, rows: int) -> Setup:
    """Passages of very different lengths, as in instruction tuning."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    texts, batches = [text + tokenizer.eos_token for text in passages(path)], []
    encode = partial(tokenizer, padding=True, truncation=True, max_length=32, return_tensors="pt")
    for start in range(0, 300 * rows, rows):
        batch = encode(texts[start : start + rows])
        batches.append({**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)})
    return HuggingFaceModel(transformers.AutoModelForCausalLM.from_pretrained(name).train(), tokenizer), batches, 5e-5


def classifier(path: Path, rows: int) -> Setup:
    """Tells passages from shuffled ones. Its loss nears 0, and each mistake stands out."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, chance = transformers.AutoTokenizer.from_pretrained(name), random.Random(0)
    texts, batches = passages(path), []
    for _ in range(1000):
        labels = [chance.randrange(2) for _ in range(rows)]
        examples = [chance.choice(texts).split()[:16] for _ in labels]
        shown = [" ".join(chance.sample(x, len(x)) if label else x) for x, label in zip(examples, labels, strict=True)]
        batches.append({**tokenizer(shown, padding=True, return_tensors="pt"), "labels": torch.tensor(labels)})
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).train()
    return HuggingFaceModel(model, tokenizer), batches, 5e-5


RUNS = [(smollm2, 1), (distilgpt2, 2), (classifier, 4), (from_scratch, 16), (from_scratch, 1)]


def count_alarms(job: tuple[int, Path, Path]) -> str:
    index, path, out = job
    setup, rows = RUNS[index]
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, batches, rate = setup(path, rows)
    folder = out / f"{setup.__name__}-{rows}"
    Trainer(
        model=model,
        train_dataloader=batches,
        max_duration=f"{len(batches)}ba",
        device_train_microbatch_size=rows,
        optimizers=torch.optim.AdamW(model.parameters(), lr=rate, fused=True),
        schedulers=CosineAnnealingWithWarmupScheduler("50ba", alpha_f=0.1),
        algorithms=[GradientClipping("norm", 1.0)],
        callbacks=[LossGuard(preset="unattended", folder=folder)],
        device="cpu",
        seed=0,
        progress_bar=False,
    ).fit()
    run = read_run(folder)
    causes, actions = run.counts["cause"], run.counts["action"]
    others = ", ".join(cause for cause in causes if cause != "spike") or "none"
    counts = causes["spike"], actions["clip"], actions["skip"], actions["rollback"]
    cells = setup.__name__, rows, len(batches), *counts, others
    return "| " + " | ".join(map(str, cells)) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--out", type=Path, default=Path(".cache/false_alarms"))
    args = parser.parse_args()
    with multiprocessing.get_context("fork").Pool(2) as pool:
        rows = pool.map(count_alarms, [(index, args.text, args.out) for index in range(len(RUNS))], chunksize=1)
    print("| Run | Batch size | Steps | Spikes | Clipped | Skipped | Rollbacks | Other causes |\n" + "| --- " * 8 + "|")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
