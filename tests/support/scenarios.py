"""Random runs with planted faults, each compared with its oracle. The property test and the soak share them."""

import random
from functools import partial

import torch
from composer.algorithms import GradientClipping
from llmfoundry.registry import optimizers

from tests.support.models import Net
from tests.support.training import adamw, fault, train


def foundry_optimizer(name):
    """Return a function that builds the optimizer with this name in llm-foundry's registry."""
    options = {} if name == "no_op" else {"lr": 0.01, "weight_decay": 1e-3}
    return lambda parameters: optimizers.get(name)(parameters, **options)


OPTIMIZERS = {
    "adamw": adamw,
    "sgd": partial(torch.optim.SGD, lr=0.01, momentum=0.9),
    "decoupled_adamw": foundry_optimizer("decoupled_adamw"),
    "decoupled_lionw": foundry_optimizer("decoupled_lionw"),
}


def random_scenario(seed, ranks, steps, faults):
    """Return the settings of a random run, with this many faults at random batches."""
    rng = random.Random(seed)
    microbatches = rng.choice([1, 2, 4])
    is_fp16 = rng.random() < 0.25
    scenario = {
        "steps": steps,
        "layout": rng.choice(["ddp", "fsdp1", "fsdp1_flat", "fsdp2"]),
        "optimizer": rng.choice(sorted(OPTIMIZERS)),
        "microbatches": microbatches,
        "fp16": is_fp16,
        "clipping": rng.random() < 0.5,
        "guard": {"replay": rng.choice(["never", "diagnose", "retry"]), "skip_backward": rng.random() < 0.3},
        "faults": [],
    }

    kinds = ["nan_loss", "inf_loss"]
    # Under fp16 a bad gradient alone is an overflow, which lowers the scale as it does without the guard.
    if not is_fp16:
        kinds.append("nan_grad")
    for batch in sorted(rng.sample(range(steps), faults)):
        kind = rng.choice(kinds)
        rank = rng.randrange(ranks)
        microbatch = rng.randrange(microbatches)
        is_transient = rng.random() < 0.3
        scenario["faults"].append(fault(kind, batch, rank, microbatch=microbatch, transient=is_transient))
    return scenario


def _expected_skips(scenario):
    """Return the batches that the guard should skip: each with a fault, unless a retry gets past it."""
    retries = scenario["guard"]["replay"] == "retry"
    skipped = []
    for planted in scenario["faults"]:
        # Only the first step of a streak is replayed.
        follows_skip = planted["batch"] - 1 in skipped
        is_saved_by_retry = retries and planted["transient"] and not follows_skip
        if not is_saved_by_retry:
            skipped.append(planted["batch"])
    return skipped


def failed_checks(scenario):
    """Run the scenario on this rank, and name the ways in which it differs from a run without the skipped batches."""

    def run(**options):
        return train(
            scenario["steps"],
            model=partial(Net, batch_norm=True),
            layout=scenario["layout"],
            optimizer=OPTIMIZERS[scenario["optimizer"]],
            device_train_microbatch_size=8 // scenario["microbatches"],
            fp16_scale=4.0 if scenario["fp16"] else None,
            algorithms=[GradientClipping("norm", 0.5)] if scenario["clipping"] else [],
            **options,
        )

    faults = scenario["faults"]
    skipped = _expected_skips(scenario)
    guard = {**scenario["guard"], "max_consecutive_skips": "inf", "spikes": "off"}
    guarded = run(guard=guard, faults=faults)
    oracle = run(without=skipped)
    checks = {
        "error": guarded.error is None,
        "state": guarded.state == oracle.state and oracle.is_finite,
        "skips": guarded.skipped == skipped,
        "records": [batch for batch, _, _ in guarded.timeline] == [planted["batch"] for planted in faults],
    }
    return [name for name, holds in checks.items() if not holds]
