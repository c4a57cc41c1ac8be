"""What is wrong with a training YAML, given what was counted in its data."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from composer_lossguard.cli.check.settings import Settings, Training
from composer_lossguard.cli.check.training_yaml import Section
from composer_lossguard.errors import InputError
from composer_lossguard.health.setup_rules import Mistake, erasing_decay, unlabelled_end_token
from composer_lossguard.libraries import foundry_data

# Shares of the tokens, or of the responses, that truncation cuts.
_WORTH_SAYING, _TOO_MUCH = 0.05, 0.25
# In fewer tokens than this, a text may simply not have ended.
_ENOUGH_TOKENS = 4096


@dataclass(frozen=True)
class ConfigFinding:
    """A `warning` may be intended, and does not fail the check."""

    kind: str
    key: str
    problem: str
    advice: str = ""
    severity: str = "error"


def _shared(kind: str, key: str, mistake: Mistake | None) -> list[ConfigFinding]:
    return [ConfigFinding(kind, key, mistake.problem, mistake.advice)] if mistake else []


def in_model(training: Training) -> Iterator[ConfigFinding]:
    size = training.model_setting("vocab_size")
    tokens = len(training.tokenizer) if training.tokenizer else 0
    resizes = training.model.get("name") != "hf_causal_lm" or training.model.get("allow_embedding_resizing")
    if isinstance(size, int) and size < tokens and not resizes:
        problem = f"the tokenizer has {tokens} tokens and the model {size}, which Composer refuses"
        yield ConfigFinding("vocabulary", "model", problem, "Set model.allow_embedding_resizing: true.")


def in_data(training: Training, settings: Settings, key: str, counts: Counter[str]) -> Iterator[ConfigFinding]:
    length, length_key = settings.dataset["max_seq_len"], f"{key}.dataset.max_seq_len"
    is_padded = settings.is_finetuning and not settings.dataset.get("pad_to_longest")
    longest = length if is_padded else counts["longest"]
    name = training.length_key
    if name and (limit := training.model_setting(name)) < longest:
        problem = f"rows have {longest} tokens, and the model's {name} is {limit}"
        yield ConfigFinding("too_long", length_key, problem, f"Lower it, or raise the model's {name}.")
    if refusal := foundry_data.special_token_refusal(settings.dataset, settings.tokenizer, settings.is_finetuning):
        yield ConfigFinding("end_token", f"{key}.dataset", f"llm-foundry will refuse it: {refusal}")
    if key != "train_loader":
        return
    tokens, responses = truncation(counts).values()
    if (worst := max(tokens, responses)) >= _WORTH_SAYING:
        problem = f"truncating to {length} tokens cuts {tokens:.0%} of the tokens"
        if settings.is_finetuning:
            problem += f" and {responses:.0%} of the responses"
        severity = "error" if worst >= _TOO_MUCH else "warning"
        yield ConfigFinding("truncation", length_key, problem, "Raise it, or split the samples.", severity)
    if settings.end_token is None or not counts["tokens"]:
        return
    if not counts["end_tokens"]:
        is_sure = "eos_token_id" in settings.dataset or settings.is_finetuning or counts["tokens"] >= _ENOUGH_TOKENS
        problem = f"the end token, id {settings.end_token}, never occurs, so the model will not learn to stop"
        advice = "Append it to each text when you prepare the data, and check eos_token_id."
        yield ConfigFinding("end_token", f"{key}.dataset", problem, advice, "error" if is_sure else "warning")
    yield from _shared("end_token", "tokenizer", unlabelled_end_token(counts["end_tokens"], counts["end_labels"]))


def truncation(counts: Counter[str]) -> dict[str, float]:
    """The shares that it cuts."""
    return {
        "tokens": counts["cut_tokens"] / max(1, counts["tokens"] + counts["cut_tokens"]),
        "responses": counts["cut_responses"] / max(1, counts["responses"]),
    }


def steps_of(config: Section, key: str, samples: int) -> float | None:
    """A duration in steps, or None if the YAML does not tell."""
    value = config.value(key)
    found = re.fullmatch(r"([\d._e+]+)(ba|ep|sp|tok|dur)?", str(value).strip())
    batch, length = config.value("global_train_batch_size"), config.value("train_loader.dataset.max_seq_len")
    if not found:
        return None
    per_unit = {"ba": 1.0, "dur": steps_of(config, "max_duration", samples) if key != "max_duration" else None}
    if isinstance(batch, int) and batch > 0:
        per_unit |= {"ep": samples / batch, "sp": 1 / batch, "tok": 1 / (batch * length)}
    steps = per_unit.get(found[2] or "ep")
    return None if steps is None else float(found[1]) * steps


def in_optimizer(config: Section, samples: int) -> Iterator[ConfigFinding]:
    optimizer = config.section("optimizer")
    if not str(optimizer.get("name")).startswith(("decoupled", "adalr_lion", "clip_lion")):
        return
    steps = steps_of(config, "max_duration", samples) or 0
    for group in [optimizer, *(optimizer.get("param_groups") or [])]:
        lr = float(group.get("lr", optimizer.get("lr")) or 0)
        decay = erasing_decay(lr, float(group.get("weight_decay") or 0), steps)
        yield from _shared("weight_decay", "optimizer.weight_decay", decay)


def in_schedule(config: Section, samples: int) -> Iterator[ConfigFinding]:
    if (steps := steps_of(config, "max_duration", samples)) is None:
        raise InputError("max_duration and global_train_batch_size do not give the run's length")
    scheduler = config.section("scheduler")
    if (warm_up := steps_of(config, "scheduler.t_warmup", samples) or 0) > steps:
        problem = (
            f"the warm-up takes {warm_up:.0f} steps and the run only {steps:.0f}, so the learning rate never peaks"
        )
        yield ConfigFinding("warm_up", "scheduler.t_warmup", problem, "Shorten it, or raise max_duration.")
    ends_at_zero = not scheduler.get("alpha_f") and str(scheduler.get("name")).startswith(("cosine", "linear"))
    if ends_at_zero and (end := steps_of(config, "scheduler.t_max", samples) or steps) < 0.95 * steps:
        problem = f"the learning rate reaches 0 at step {end:.0f} of {steps:.0f}"
        yield ConfigFinding("schedule", "scheduler.t_max", problem, "Set it to 1dur.")
