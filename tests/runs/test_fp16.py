"""The loss scaler: what is left to it, and what is not."""

from functools import partial

import pytest
import torch
from composer.algorithms import GradientClipping

from composer_lossguard import TrainingHalted
from tests.support.models import Net
from tests.support.ranks import on_ranks
from tests.support.training import At, assert_same, fault, train


def fused_adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, fused=True)


@pytest.mark.parametrize(("layout", "ranks"), [("ddp", 1), ("ddp", 2), ("fsdp1", 2), ("fsdp2", 2)])
def test_a_forward_nan_leaves_the_scale_and_its_growth_counter_alone(layout, ranks):
    faults = [fault("nan_loss", 0, 0), fault("nan_loss", 3, ranks - 1)]

    def run(**options):
        return train(layout=layout, fp16_scale=256.0, algorithms=[GradientClipping("norm", 0.5)], **options)

    for guarded, oracle, stock in on_ranks(
        ranks, lambda: (run(guard={}, faults=faults), run(without=[0, 3]), run(faults=faults))
    ):
        assert_same(guarded, oracle)
        assert (guarded.skipped, guarded.metrics["lossguard/overflow"]) == ([0, 3], [0] * 8)
        assert stock.state["scaler.scale"] != oracle.state["scaler.scale"]


@pytest.mark.parametrize(("layout", "optimizer"), [("ddp", None), ("ddp", fused_adamw), ("fsdp1", None)])
def test_a_warm_up_of_overflows_is_stock(layout, optimizer):
    """The gradients are so large that the scale must fall from 65536 to 2."""
    options = {"optimizer": optimizer} if optimizer else {}
    model = partial(Net, lambda mse, net, batch: mse + 24000 * net.last.mean())

    def remembering():
        net = model()
        net.register_forward_hook(lambda module, inputs, output: setattr(module, "last", output))
        return net

    run = partial(train, 18, model=remembering, layout=layout, fp16_scale=65536.0, device_train_microbatch_size=8)
    for guarded, stock in on_ranks(2, lambda: (run(guard={}, **options), run(**options))):
        assert_same(guarded, stock)
        assert guarded.metrics["lossguard/overflow"] == [1] * 15 + [0] * 3
        assert (guarded.incidents, guarded.skipped) == ([], [])


def test_a_fused_optimizer_is_kept_from_a_bad_first_step():
    run = partial(train, optimizer=fused_adamw, fp16_scale=256.0)
    assert_same(run(guard={}, faults=[fault("nan_loss", 0)]), run(without=[0]))


def test_an_overflow_in_one_shard_backs_every_scaler_off():
    plant = At("after_backward", lambda state: state.model.body[0].weight.grad.to_local().fill_(torch.inf), [2], rank=1)

    def drive(trainer):
        trainer.fit()
        return trainer.state.scaler.get_scale()

    runs = on_ranks(2, lambda: train(4, guard={}, layout="fsdp2", fp16_scale=256.0, callbacks=[plant], drive=drive))
    assert [(run.extra, run.is_finite, run.metrics["lossguard/overflow"]) for run in runs] == [
        (128.0, True, [0, 0, 1, 0])
    ] * 2


def test_a_collapsing_scale_halts_every_rank():
    faults = [fault("nan_grad", 1, 1, repeat=100)]

    def stock_scale(trainer):
        trainer.fit()
        return trainer.state.scaler.get_scale()

    results = on_ranks(
        2,
        lambda: (
            train(12, guard={}, fp16_scale=8.0, faults=faults),
            train(12, fp16_scale=8.0, faults=faults, drive=stock_scale),
        ),
    )
    (message,) = {str(run.error) for run, _ in results}
    guarded, stock = results[0]
    assert guarded.timeline == [(4, "scale_collapse", "halt")]
    for part in ("scale_collapse", "backward pass is at fault", "body.0.weight", "bf16"):
        assert part in message
    assert stock.extra == 8.0 / 2**11


def test_a_forward_fault_under_a_collapsed_scale_says_so():
    run = train(guard={}, fp16_scale=0.5, faults=[fault("nan_loss", 1)])
    assert run.timeline == [(1, "scale_collapse", "halt")]
    assert "forward pass is at fault" in str(run.error)


def test_a_dry_run_reports_the_collapse_once_and_is_stock():
    run = partial(train, fp16_scale=4.0, faults=[fault("nan_grad", 1, repeat=100)])
    dry = run(guard={"action": "warn"})
    assert dry.timeline == [(3, "scale_collapse", "warn")]
    assert dry.state == run().state


def test_training_can_go_on_after_a_halt_was_caught():
    def drive(trainer):
        with pytest.raises(TrainingHalted):
            trainer.fit()
        trainer.fit()

    once = fault("nan_loss", 2)

    def forget(state):
        state.callbacks[:] = [callback for callback in state.callbacks if type(callback).__name__ != "FaultInjector"]

    callbacks = [At("fit_start", forget, [2])]
    run = train(guard={"action": "raise"}, fp16_scale=256.0, faults=[once], drive=drive, callbacks=callbacks)
    assert (run.error, run.batches, run.is_finite) == (None, 8, True)
