"""Over a thousand planted faults against the oracle, then memory over 10,000 steps: python -m benchmarks.soak"""

import gc
import os
import sys
import tempfile
from functools import partial
from typing import Any

import psutil

from tests.support.models import Net, regression_batch
from tests.support.ranks import on_ranks
from tests.support.scenarios import failed_checks, random_scenario
from tests.support.training import At, build, fault

SCENARIOS, FAULTS_EACH = 40, 26
STEPS, EVERY = 10_000, 1000
ALLOWED_GROWTH_MB = 2


def resident_megabytes() -> list[float]:
    """With replay and snapshots on, and a fault in every 50 steps."""
    sizes = []

    def measure(state: Any) -> None:
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss / 1e6)

    batches = [regression_batch(index) for index in range(100)]
    faults = [fault("nan_loss" if batch % 100 else "nan_grad", batch, 1) for batch in range(50, STEPS, 50)]
    build(
        STEPS,
        data=lambda index: batches[index % 100],
        model=partial(Net, batch_norm=True),
        guard={"replay": "diagnose", "rollback": {"max_rollbacks": 1}},
        faults=faults,
        callbacks=[At("batch_end", measure, range(EVERY, STEPS + 1, EVERY))],
        loggers=[],
    ).fit()
    return sizes


def main() -> int:
    failures = 0
    for seed in range(SCENARIOS):
        ranks = 2 + seed % 2  # the order of a sum shows only with three summands
        scenario = random_scenario(1000 + seed, ranks=ranks, steps=60, faults=FAULTS_EACH)
        if any(found := on_ranks(ranks, partial(failed_checks, scenario))):
            failures += 1
            print(f"seed {1000 + seed} differs in {found}: {scenario}")
    print(f"{SCENARIOS * FAULTS_EACH} faults in {SCENARIOS} runs: no hang, {failures} runs differ from their oracle")
    for rank, sizes in enumerate(on_ranks(2, resident_megabytes)):
        print(f"rank {rank}, resident MB at every {EVERY}th step: " + " ".join(f"{size:.1f}" for size in sizes))
        failures += sizes[-1] - sizes[1] > ALLOWED_GROWTH_MB
    return int(failures > 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        sys.exit(main())
