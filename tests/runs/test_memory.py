"""Users' GPUs are nearly full, so no kind of step may need more memory than an unguarded one."""

from functools import cache, partial

import pytest

from composer_lossguard import LossSanitizer
from tests.support.memory import Allocator, DeepMlp, wide_batch
from tests.support.training import fault, train

STEPS = {
    "healthy": ({}, []),
    "with an experiment": ({"preset": "unattended"}, []),
    "skipped": ({}, [fault("nan_loss", 1)]),
    "spared": ({"skip_backward": True}, [fault("nan_loss", 1)]),
    "replayed": ({"replay": "retry"}, [fault("nan_grad", 1)]),
    "rolled back": ({"rollback": {"max_rollbacks": 1}}, [fault("nan_weight", 1)]),
}


def measured(depth, recomputes=False, capacity=None, steps=3, **options):
    allocator = Allocator(capacity) if capacity else Allocator()

    def drive(trainer):
        trainer.state.auto_microbatching = capacity is not None
        with allocator:
            trainer.fit()
        return allocator.peak, trainer.state.device_train_microbatch_size

    return train(steps, model=partial(DeepMlp, depth, recomputes), data=wide_batch, drive=drive, **options)


@cache
def stock_peak(depth, recomputes):
    return measured(depth, recomputes).extra[0]


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize(("depth", "recomputes"), [(3, False), (3, True), (30, False), (30, True)])
def test_the_peak_is_that_of_an_unguarded_run(name, depth, recomputes):
    guard, faults = STEPS[name]
    run = measured(depth, recomputes, guard=guard, faults=faults)
    assert len(run.incidents) == len(faults) and run.extra[0] <= 1.1 * stock_peak(depth, recomputes)


@pytest.mark.parametrize("options", [lambda: {"guard": {}}, lambda: {"callbacks": [LossSanitizer()]}])
def test_auto_microbatching_settles_where_it_does_unguarded(options):
    run = partial(measured, 4, steps=1, device_train_microbatch_size=8)
    just_short = 0.97 * run().extra[0]
    assert run(capacity=just_short, **options()).extra[1] == run(capacity=just_short).extra[1] == 4
