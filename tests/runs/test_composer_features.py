"""The guard beside Composer's other features."""

import pickle
from functools import partial

import pytest
import torch
from composer import Algorithm, Event
from composer.algorithms import EMA, SAM, SWA, GradientClipping
from composer.callbacks import NaNMonitor, OptimizerMonitor
from torch import nn

from composer_lossguard import FaultInjector, LossGuard, LossSanitizer, MoEMonitor, SetupError
from tests.support.models import CheckpointedNet, Net, regression_batch
from tests.support.ranks import on_ranks
from tests.support.training import At, assert_same, build, fault, fingerprint, train, wrapped_methods

BAD = [fault("nan_loss", 0, 1), fault("nan_grad", 4, 0)]


def check_on_two_ranks(run, faults=BAD):
    without = [planted["batch"] for planted in faults]
    for healthy, stock, guarded, oracle in on_ranks(
        2, lambda: (run(guard={}), run(), run(guard={}, faults=faults), run(without=without))
    ):
        assert_same(healthy, stock)
        assert_same(guarded, oracle)
        assert guarded.skipped == without


def test_fused_optimizer():
    check_on_two_ranks(partial(train, optimizer=partial(torch.optim.AdamW, lr=0.01, fused=True)))


def test_optimizer_monitor():
    check_on_two_ranks(lambda **options: train(callbacks=[OptimizerMonitor(batch_log_interval=1)], **options))


def test_bfloat16_weights():
    def data(index):
        return {key: value.bfloat16() for key, value in regression_batch(index).items()}

    check_on_two_ranks(partial(train, model=lambda: Net().bfloat16(), data=data))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    check_on_two_ranks(partial(train, model=partial(CheckpointedNet, reentrant, batch_norm=True)))


def test_torch_compile():
    check_on_two_ranks(partial(train, compile_config={"backend": "aot_eager"}))


def test_frozen_and_unused_parameters():
    class FindsUnused(Algorithm):
        find_unused_parameters = True

        def match(self, event, state):
            return False

        def apply(self, event, state, logger):
            raise AssertionError

    def model():
        net = Net()
        net.body[4].requires_grad_(False)
        net.unused = nn.Linear(2, 2)
        return net

    check_on_two_ranks(lambda **options: train(model=model, algorithms=[FindsUnused()], **options))


def test_sparse_gradients():
    class Sparse(Net):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(8, 1, sparse=True)

        def forward(self, batch):
            return super().forward(batch) + self.table(batch["index"])

    faults = [fault("nan_loss", 0, 1), fault("nan_grad", 4, 0, module="table")]
    check_on_two_ranks(partial(train, model=Sparse, optimizer=partial(torch.optim.SGD, lr=0.01)), faults)


def test_lazy_modules_and_unusual_buffers():
    def model():
        net = Net()
        net.body[0], net.body[1] = nn.LazyLinear(8), nn.LazyBatchNorm1d()
        net.register_buffer("adjacency", torch.eye(3).to_sparse())
        net.register_buffer("compressed", torch.eye(3).to_sparse_csr())
        net.register_buffer("expanded", torch.arange(3.0).expand(2, 3))
        return net

    assert_same(train(guard={}, model=model, faults=[fault("nan_loss", 3)]), train(model=model, without=[3]))


@pytest.mark.parametrize(("batch", "lost"), [(2, [0, 1, 2]), (6, [4, 5, 6])])
def test_a_model_whose_layers_are_all_lazy_is_rolled_back(batch, lost):
    def model():
        net = Net()
        net.body, net.head = nn.LazyLinear(8), nn.LazyLinear(1)
        return net

    guard = {"preset": "unattended", "rollback": {"interval": 4}}
    guarded = train(guard=guard, model=model, faults=[fault("nan_weight", batch, module="head")])
    assert_same(guarded, train(model=model, without=lost))


def in_closure(number, batch, rank=None):
    """Callbacks that make the loss NaN in that run of the closure at that batch."""
    runs = []

    def spoil(state):
        if len(runs) == number:
            state.loss = state.loss * torch.nan

    return [At("before_train_batch", runs.append, [batch]), At("after_loss", spoil, [batch], rank)]


@pytest.mark.parametrize("closure", [1, 2])
@pytest.mark.parametrize("kind", ["sam", "lbfgs"])
@pytest.mark.parametrize("batch", [0, 2])
def test_optimizers_that_move_the_weights_between_closures(kind, closure, batch):
    def run(**options):
        if kind == "sam":
            return train(4, algorithms=[SAM()], model=partial(Net, batch_norm=True), **options)
        # LBFGS steers by the loss of its own rank, so the ranks get the same data.
        lbfgs = partial(torch.optim.LBFGS, lr=0.1, max_iter=3)
        return train(4, optimizer=lbfgs, data=partial(regression_batch, rank=0), **options)

    for guarded, oracle in on_ranks(
        2, lambda: (run(guard={}, callbacks=in_closure(closure, batch, rank=1)), run(without=[batch]))
    ):
        assert_same(guarded, oracle)
        assert guarded.timeline == [(batch, "nonfinite_loss", "skip")]


def test_sam_under_fp16():
    def run(**options):
        def drive(trainer):
            trainer.state.precision = type(trainer.state.precision).AMP_FP16
            # Composer's scaler for closures is fixed to CUDA, and turns itself off without one.
            trainer.state.scaler.__dict__.update(torch.amp.GradScaler("cpu", init_scale=64.0).__dict__)
            trainer.fit()

        return train(4, algorithms=[SAM()], drive=drive, **options)

    assert_same(run(guard={}, callbacks=in_closure(2, 1)), run(without=[1]))


class Twice(torch.optim.SGD):
    def step(self, closure=None):
        for _ in range(2):
            loss = super().step(closure)
        return loss


def test_an_unknown_optimizer_that_repeats_its_closure():
    run = partial(train, 4, optimizer=partial(Twice, lr=0.01, momentum=0.9))
    assert_same(run(guard={}, callbacks=in_closure(2, 1)), run(without=[1]))
    assert "cannot be taken back" in str(run(guard={}, callbacks=in_closure(2, 0)).error)


def test_swa_does_not_average_a_skipped_step():
    def averaged(trainer):
        trainer.fit()
        return int(next(x for x in trainer.state.algorithms if isinstance(x, SWA)).swa_model.n_averaged)

    def run(**options):
        return train(algorithms=[SWA("0.25dur", "1.0dur", update_interval="1ba")], drive=averaged, **options).extra

    assert run(guard={}, faults=[fault("nan_loss", 4)]) == run(guard={}) - 1


def test_two_calls_of_fit():
    def in_two_parts(batches):
        def drive(trainer):
            for part in batches:
                constant = lambda state, ssr=1.0: 1.0  # noqa: E731
                loader = [regression_batch(index) for index in part]
                trainer.fit(train_dataloader=loader, duration=f"{len(part)}ba", schedulers=constant, reset_time=True)

        return drive

    faults = [fault("nan_loss", 1)]
    guarded = train(guard={}, faults=faults, drive=in_two_parts([(0, 1, 2), (3, 4, 5)]))
    assert_same(guarded, train(drive=in_two_parts([(0, 2), (3, 5)])))
    assert guarded.metrics["lossguard/skipped_total"] == [0, 1, 1, 1, 2, 2]
    assert len(guarded.incidents) == 2


def test_only_the_training_loop_stays_wrapped_after_fit():
    trainer = build(guard={}, faults=[fault("nan_loss", 7)], algorithms=[EMA(), GradientClipping("norm", 1.0)])
    targets = [trainer, trainer.state.model, trainer.state.scaler, *trainer.state.algorithms[:2]]
    trainer.fit()
    assert [name for target in targets for name in wrapped_methods(target)] == ["_train_loop"]
    assert pickle.loads(pickle.dumps(trainer.state.model)).head.bias == trainer.state.model.head.bias
    trainer.close()


def test_clipping_does_not_reuse_a_norm_that_another_algorithm_has_outdated():
    class Amplify(Algorithm):
        def match(self, event, state):
            return event == Event.AFTER_TRAIN_BATCH

        def apply(self, event, state, logger):
            state.model.head.weight.grad.data.mul_(1000)

    def run(guard):
        return train(guard=guard, algorithms=[GradientClipping("norm", 10.0), Amplify()])

    assert_same(run({}), run(None))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (lambda: {"callbacks": [NaNMonitor()]}, "Remove nan_monitor"),
        (lambda: {"callbacks": [LossSanitizer()]}, "either loss_guard or loss_sanitizer"),
        (lambda: {"callbacks": [LossGuard()]}, "either loss_guard or loss_sanitizer"),
        (lambda: {"algorithms": [SWA()], "guard": {"rollback": {"max_rollbacks": 1}}}, "cannot rewind SWA"),
    ],
)
def test_refused_at_the_start(options, words):
    with pytest.raises(SetupError, match=words):
        build(**{"guard": {}, **options()})


@pytest.mark.parametrize("kind", [LossGuard, LossSanitizer, MoEMonitor, FaultInjector])
def test_the_contract_of_a_callback(kind):
    callback = kind()
    callback.close(None, None)
    callback.load_state_dict(callback.state_dict())
    stock = train().state
    for _ in range(2):  # a closed callback serves another Trainer
        trainer = build(callbacks=[callback])
        trainer.fit()
        trainer.close()
        trainer.close()
        assert fingerprint(trainer.state) == stock


def test_an_optimizer_that_ignores_its_closure_is_named():
    class Deaf(torch.optim.SGD):
        def step(self, closure=None):
            return super().step()

    assert train(optimizer=Deaf).state == train(1, optimizer=Deaf).state, "unguarded, it silently trains nothing"
    error = train(guard={}, optimizer=Deaf).error
    assert isinstance(error, SetupError) and "closure" in str(error)
