"""How runs that are drawn at random end, with `preset: unattended` and without a guard.

python -m benchmarks.random_runs TEXT_FILE [--rules] [--plot FILE]
"""

import argparse
import gc
import logging
import math
import multiprocessing
import random
import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers
from composer import Callback, Logger, State, Trainer
from composer.algorithms import GradientClipping
from llmfoundry.optim import DecoupledLionW

from benchmarks.rules import RULES
from benchmarks.text_model import Batch, Text, Wrapped, llama, mixed_text
from composer_lossguard import LossGuard, TrainingHalted

_WIDTH = 64
_LENGTH = 32
# A run is damaged if it ends this share above the same run without its fault.
_DAMAGED_SHARE = 0.05
# The guard has harmed a run that ends this share above the unguarded one.
_HARMED_SHARE = 0.01


def _sizes(vocabulary: int) -> dict[str, Any]:
    return {
        "vocab_size": vocabulary,
        "hidden_size": _WIDTH,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": _LENGTH,
        "use_cache": False,
    }


def _mixtral(vocabulary: int) -> Wrapped:
    config = transformers.MixtralConfig(
        **_sizes(vocabulary),
        intermediate_size=_WIDTH,
        num_key_value_heads=4,
        num_local_experts=4,
        output_router_logits=True,
    )
    return Wrapped(transformers.MixtralForCausalLM(config))


def _gpt2(vocabulary: int) -> Wrapped:
    config = transformers.GPT2Config(
        vocab_size=vocabulary, n_embd=_WIDTH, n_layer=2, n_head=4, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
    )
    return Wrapped(transformers.GPT2LMHeadModel(config))


def _neox(vocabulary: int) -> Wrapped:
    config = transformers.GPTNeoXConfig(**_sizes(vocabulary), intermediate_size=2 * _WIDTH, hidden_dropout=0.1)
    return Wrapped(transformers.GPTNeoXForCausalLM(config))


def _post_norm_opt(vocabulary: int) -> Wrapped:
    config = transformers.OPTConfig(
        **_sizes(vocabulary), ffn_dim=2 * _WIDTH, word_embed_proj_dim=_WIDTH, do_layer_norm_before=False, dropout=0
    )
    return Wrapped(transformers.OPTForCausalLM(config))


MODELS: dict[str, Callable[[int], Wrapped]] = {
    "llama": lambda vocabulary: llama(vocabulary, _WIDTH, layers=2),
    "qwen3": lambda vocabulary: llama(vocabulary, _WIDTH, layers=2, has_qk_norm=True),
    "gpt2": _gpt2,
    "mixtral": _mixtral,
    "neox": _neox,
    "post-norm opt": _post_norm_opt,
}
# Each has a good learning rate for these models.
OPTIMIZERS: dict[str, tuple[type[torch.optim.Optimizer], dict[str, Any]]] = {
    "adamw": (torch.optim.AdamW, {"lr": 0.005, "betas": (0.9, 0.95), "weight_decay": 0.1, "fused": True}),
    "adam": (torch.optim.Adam, {"lr": 0.004, "fused": True}),
    "lion": (DecoupledLionW, {"lr": 0.0008}),
    "sgd": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9}),
}
# Each maps the share of the run that is done to a factor on the learning rate.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: 0.55 + 0.45 * math.cos(math.pi * done),
    "linear": lambda done: 1 - 0.95 * done,
    "constant": lambda done: 1.0,
    "stable, then decay": lambda done: min(1, 5 * (1 - done)),
    "two cycles": lambda done: 0.52 + 0.48 * math.cos(math.pi * (2 * done % 1)),
}
FAULTS = ("none", "high rate", "rate jumps", "rate creeps", "bad weights", "bad weights, thrice", "NaN weight", "noise")
# Healthy runs and too high a rate are the common cases.
_FAULT_ODDS = (4, 5, 1, 1, 1, 1, 1, 2)
_STEPS_WITH_BAD_WEIGHTS = {"bad weights": (0,), "bad weights, thrice": (0, 15, 30)}


@dataclass(frozen=True)
class Recipe:
    """One run. All of it follows from the seed."""

    seed: int
    model: str
    optimizer: str
    schedule: str
    steps: int
    rows: int
    warm_up_share: float
    clips: bool
    fault: str
    fault_step: int
    rate_factor: float
    """How far a fault raises the learning rate."""


@dataclass(frozen=True)
class Result:
    loss: float
    """The final loss on held-out text, but no more than that of a uniform guess."""
    incidents: list[dict[str, Any]]

    @property
    def has_guard_acted(self) -> bool:
        return any(incident["action"] != "warn" for incident in self.incidents)


def draw_recipe(seed: int) -> Recipe:
    generator = random.Random(seed)
    steps = generator.choice([300, 400, 600])
    return Recipe(
        seed=seed,
        model=generator.choice(list(MODELS)),
        optimizer=generator.choice(list(OPTIMIZERS)),
        schedule=generator.choice(list(SCHEDULES)),
        steps=steps,
        rows=generator.choice([4, 8]),
        warm_up_share=generator.choice([0, 0.05, 0.2]),
        clips=generator.random() < 0.7,
        fault=generator.choices(FAULTS, _FAULT_ODDS)[0],
        fault_step=int(steps * generator.uniform(0.25, 0.85)),
        rate_factor=generator.choice([3, 5, 8, 15, 30, 60, 100]),
    )


def rate_at(recipe: Recipe, step: int) -> float:
    """Return the factor on the good learning rate in this step."""
    warm_up_steps = max(1, recipe.warm_up_share * recipe.steps)
    factor = min(1, (step + 1) / warm_up_steps) * SCHEDULES[recipe.schedule](step / recipe.steps)
    if recipe.fault == "high rate" or (recipe.fault == "rate jumps" and step >= recipe.fault_step):
        factor *= recipe.rate_factor
    elif recipe.fault == "rate creeps":
        factor *= recipe.rate_factor ** (2 * step / recipe.steps)
    return factor


def make_batches(recipe: Recipe, text: Text) -> list[Batch]:
    batches = text.batches(recipe.steps, recipe.rows, recipe.seed)
    if recipe.fault == "noise":
        generator = torch.Generator().manual_seed(recipe.seed)
        for step in range(recipe.fault_step, recipe.fault_step + recipe.steps // 10):
            ids = torch.randint(text.size, (recipe.rows, _LENGTH), generator=generator)
            batches[step] = {"input_ids": ids, "labels": ids}
    return batches


class DamageWeights(Callback):
    """Writes to the weights between two steps, as faulty hardware might."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def batch_start(self, state: State, logger: Logger) -> None:
        fault = self._recipe.fault
        steps_since = int(state.timestamp.batch) - self._recipe.fault_step
        if fault == "NaN weight" and steps_since == 0:
            next(state.model.parameters()).data.fill_(math.nan)
        if steps_since in _STEPS_WITH_BAD_WEIGHTS.get(fault, ()):
            generator = torch.Generator().manual_seed(steps_since)
            for weight in state.model.parameters():
                weight.data += 0.3 * torch.randn(weight.shape, generator=generator)


@cache
def read_text(path: Path) -> Text:
    return Text(mixed_text(path), _LENGTH)


def train(path: Path, recipe: Recipe, is_guarded: bool, without_rule: str | None = None) -> Result:
    """Train one run to its end, or to its halt."""
    torch.manual_seed(recipe.seed)
    text = read_text(path)
    model = MODELS[recipe.model](text.size)
    optimizer_class, settings = OPTIMIZERS[recipe.optimizer]
    incidents: list[dict[str, Any]] = []
    with ExitStack() as stack:
        callbacks: list[Callback] = [DamageWeights(recipe)]
        if is_guarded:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            callbacks.append(LossGuard(preset="unattended", folder=folder, on_incident=incidents.append))
        if without_rule is not None:
            stack.enter_context(RULES[without_rule].switch_off)
        trainer = Trainer(
            model=model,
            train_dataloader=make_batches(recipe, text),
            max_duration=f"{recipe.steps}ba",
            device_train_microbatch_size=recipe.rows,
            optimizers=optimizer_class(model.parameters(), **settings),
            schedulers=lambda state, ssr=1.0: rate_at(recipe, int(state.timestamp.batch)),
            algorithms=[GradientClipping("norm", 1.0)] if recipe.clips else [],
            callbacks=callbacks,
            device="cpu",
            seed=recipe.seed,
            progress_bar=False,
        )
        with suppress(TrainingHalted):
            trainer.fit()
        trainer.close()

    with torch.no_grad():
        loss = model.eval()(text.held_out(512)).loss.nan_to_num(math.inf).item()
    return Result(min(loss, math.log(text.size)), incidents)


@dataclass(frozen=True)
class Outcome:
    """The final losses of one recipe."""

    recipe: Recipe
    without_fault: float
    unguarded: float
    guarded: float
    without_rule: dict[str, float]
    """The guarded loss without each rule that may have acted."""

    @property
    def is_damaged(self) -> bool:
        return self.unguarded > (1 + _DAMAGED_SHARE) * self.without_fault

    def share_undone(self, rule: str | None = None) -> float:
        """Return the share of the fault's damage that the guard has undone, with all rules or without one."""
        loss = self.without_rule.get(rule or "", self.guarded)
        return min(1, (self.unguarded - loss) / (self.unguarded - self.without_fault))

    def harm(self, rule: str | None = None) -> float:
        """Return the share by which the guarded run ends above the unguarded one."""
        return self.without_rule.get(rule or "", self.guarded) / self.unguarded - 1


def measure(path: Path, seed: int, tries_rules: bool) -> Outcome:
    """Train all variants of one recipe. A guard that only warns changes no bit, so its run is not repeated."""
    recipe = draw_recipe(seed)
    guarded = train(path, recipe, is_guarded=True)
    unguarded = guarded.loss
    if guarded.has_guard_acted:
        unguarded = train(path, recipe, is_guarded=False).loss
    without_fault = unguarded
    if recipe.fault != "none":
        without_fault = train(path, replace(recipe, fault="none"), is_guarded=False).loss

    without_rule = {}
    for name, rule in RULES.items():
        if tries_rules and rule.may_have_acted(guarded.incidents):
            without_rule[name] = train(path, recipe, is_guarded=True, without_rule=name).loss
    outcome = Outcome(recipe, without_fault, unguarded, guarded.loss, without_rule)
    print(outcome, flush=True)
    return outcome


def describe(outcomes: Sequence[Outcome], rule: str | None = None) -> str:
    """Return a table's cells for the damage undone, the runs that were harmed, and the worst harm."""
    shares = [outcome.share_undone(rule) for outcome in outcomes if outcome.is_damaged]
    undone = ""
    if shares:
        undone = f"{fmean(shares):.0%} ({min(shares):.0%})"
    harms = [outcome.harm(rule) for outcome in outcomes]
    harmed_count = sum(harm > _HARMED_SHARE for harm in harms)
    return f"{undone} | {harmed_count} | {max(harms):+.1%}"


def print_faults(outcomes: Sequence[Outcome]) -> None:
    print("\n| Fault | Runs | Damaged | Damage undone (least) | Harmed | Worst against no guard |")
    print("| --- " * 6 + "|")
    for fault in (*FAULTS, "all"):
        chosen = [outcome for outcome in outcomes if fault in (outcome.recipe.fault, "all")]
        if chosen:
            damaged_count = sum(outcome.is_damaged for outcome in chosen)
            print(f"| {fault} | {len(chosen)} | {damaged_count} | {describe(chosen)} |")


def print_rules(outcomes: Sequence[Outcome]) -> None:
    print("\n| Without | Runs changed | Their loss (worst) | Damage undone (least) | Harmed | Worst against no guard |")
    print("| --- " * 6 + "|")
    for rule in RULES:
        changes = [outcome.without_rule.get(rule, outcome.guarded) / outcome.guarded - 1 for outcome in outcomes]
        changes = [change for change in changes if change != 0]
        change_in_loss = ""
        if changes:
            change_in_loss = f"{fmean(changes):+.1%} ({max(changes):+.1%})"
        print(f"| {rule} | {len(changes)} | {change_in_loss} | {describe(outcomes, rule)} |")


def plot(outcomes: Sequence[Outcome], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for fault in FAULTS:
        chosen = [outcome for outcome in outcomes if outcome.recipe.fault == fault]
        unguarded = [100 * (outcome.unguarded / outcome.without_fault - 1) for outcome in chosen]
        guarded = [100 * (outcome.guarded / outcome.without_fault - 1) for outcome in chosen]
        axes.scatter(unguarded, guarded, s=22, label=fault, alpha=0.85)
    axes.axline((0, 0), slope=1, color="grey", linewidth=0.8)
    axes.set(
        title="Final loss, in percent above the same run without its fault",
        xlabel="No guard",
        ylabel="preset: unattended",
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--rules", action="store_true", help="also train each run without each rule that acted in it")
    parser.add_argument("--jobs", type=int, help="how many runs to train at once. By default, one for each core")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # A ruined run is full of denormal numbers, which are slow.

    read_text(args.text)  # Once, before the fork.
    gc.freeze()  # Composer collects garbage in every fit, and would walk all that has been imported.
    jobs = [(args.text, seed, args.rules) for seed in range(args.first_seed, args.first_seed + args.runs)]
    with multiprocessing.get_context("fork").Pool(args.jobs) as pool:
        outcomes = pool.starmap(measure, jobs, chunksize=1)
    print_faults(outcomes)
    if args.rules:
        print_rules(outcomes)
    if args.plot:
        plot(outcomes, args.plot)


if __name__ == "__main__":
    main()
