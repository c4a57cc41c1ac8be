"""Random runs with planted faults, each compared with its oracle. The property test and the soak share them."""

import random
from functools import partial

import torch
from composer.algorithms import GradientClipping
from llmfoundry.registry import optimizers

from tests.support.models import Net
from tests.support.training import adamw, fault, train


def foundry_optimizer(name):
    options = {} if name == "no_op" else {"lr": 0.01, "weight_decay": 1e-3}
    return lambda parameters: optimizers.get(name)(parameters, **options)


OPTIMIZERS = {
    "adamw": adamw,
    "sgd": partial(torch.optim.SGD, lr=0.01, momentum=0.9),
    "decoupled_adamw": foundry_optimizer("decoupled_adamw"),
    "decoupled_lionw": foundry_optimizer("decoupled_lionw"),
}


def random_scenario(seed, ranks, steps, faults):
    chance = random.Random(seed)
    microbatches = chance.choice([1, 2, 4])
    is_fp16 = chance.random() < 0.25
    # Under fp16 a bad gradient alone is an overflow, which lowers the scale as it does without the guard.
    kinds = ["nan_loss", "inf_loss"] if is_fp16 else ["nan_loss", "inf_loss", "nan_grad"]
    return {
        "steps": steps,
        "layout": chance.choice(["ddp", "fsdp1", "fsdp1_flat", "fsdp2"]),
        "optimizer": chance.choice(sorted(OPTIMIZERS)),
        "microbatches": microbatches,
        "fp16": is_fp16,
        "clipping": chance.random() < 0.5,
        "guard": {"replay": chance.choice(["never", "diagnose", "retry"]), "skip_backward": chance.random() < 0.3},
        "faults": [
            fault(
                chance.choice(kinds),
                batch,
                chance.randrange(ranks),
                microbatch=chance.randrange(microbatches),
                transient=chance.random() < 0.3,
            )
            for batch in sorted(chance.sample(range(steps), faults))
        ],
    }


def failed_checks(scenario):
    """On each rank: what sets the guarded run apart from one that never saw the skipped batches."""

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

    faults, retries = scenario["faults"], scenario["guard"]["replay"] == "retry"
    skipped = []
    for planted in faults:
        # Only the first step of a streak is replayed.
        if not (retries and planted["transient"] and planted["batch"] - 1 not in skipped):
            skipped.append(planted["batch"])
    guard = {**scenario["guard"], "max_consecutive_skips": "inf", "spikes": "off"}
    guarded, oracle = run(guard=guard, faults=faults), run(without=skipped)
    checks = {
        "error": guarded.error is None,
        "state": guarded.state == oracle.state and oracle.is_finite,
        "skips": guarded.skipped == skipped,
        "records": [batch for batch, _, _ in guarded.timeline] == [planted["batch"] for planted in faults],
    }
    return [name for name, holds in checks.items() if not holds]
