"""The balancer, the monitor and the loss terms work for each MoE family that llm-foundry can train."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from composer_lossguard import MoEBalancer, MoEMonitor
from tests.support.models import token_batch
from tests.support.moe import CONFIGS, busiest_load, gates, hf_moe, moe_builder, with_skewed_routing
from tests.support.optimizers import Idle
from tests.support.training import assert_same, train

FAMILIES = [*CONFIGS, "torch_dmoe", "megablocks"]
WITH_AUX_LOSS = [name for name in CONFIGS if name not in ("aria_text", "deepseek_v3", "llama4_text")]
run_whole = partial(train, data=partial(token_batch, rows=8), device_train_microbatch_size=8)


def test_these_are_all_the_moe_causal_lms_of_transformers():
    defines_experts = re.compile(r"^class \w*(Experts|MoE|MoeBlock|MoELayer)\w*\(nn.Module\)", re.MULTILINE)
    model_types = {name: model_type for model_type, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()}
    found = set()
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        source = path.read_text()
        if defines_experts.search(source):
            found |= {model_types[name] for name in re.findall(r"^class (\w+)", source, re.M) if name in model_types}
    assert found == CONFIGS.keys()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_balancer_and_the_monitor(family):
    make = with_skewed_routing(moe_builder(family))
    rows = 2 if family == "megablocks" else 8
    data = partial(token_batch, rows=rows)

    def fit_and_ship(trainer):
        trainer.fit()
        return trainer.state.model.state_dict()

    callbacks = [MoEBalancer(), MoEMonitor(interval=1, patience=5)]
    run = run_whole(
        5, model=make, data=data, optimizer=Idle, guard={"health": "off"}, callbacks=callbacks, drive=fit_and_ship
    )
    stock = make()
    assert busiest_load(stock, data(0)) == 2
    stock.load_state_dict(run.extra)
    assert busiest_load(stock, token_batch(99, rows=4 * rows)) < 1.65
    by_balancer = run.metrics["lossguard/moe/max_load"][0::2]
    by_monitor = run.metrics["lossguard/moe/max_load"][1::2]
    assert by_balancer == pytest.approx(by_monitor) and by_monitor[0] == 2
    assert run.incidents == []


@pytest.mark.parametrize("family", FAMILIES)
def test_the_logged_load_is_the_true_one(family):
    torch.manual_seed(7)
    make = moe_builder(family)
    monitor = [MoEMonitor(interval=1)]
    data = partial(token_batch, rows=2 if family == "megablocks" else 8)
    run = run_whole(1, model=make, data=data, guard={}, callbacks=monitor)
    torch.manual_seed(7)
    # In training, PhiMoE draws among experts whose logits are within 2% of each other, and the oracle does not.
    tolerance = 0.05 if family == "phimoe" else 1e-6
    assert run.metrics["lossguard/moe/max_load"] == [pytest.approx(busiest_load(make(), data(0)), abs=tolerance)]


def test_deepseek_is_balanced_in_its_own_bias_when_it_chooses_among_groups():
    def make():
        model = hf_moe("deepseek_v3", n_routed_experts=8, n_group=4, topk_group=2)
        for gate in gates(model, experts=8):
            gate.e_score_correction_bias[:2] = 0.3
        return model

    stock = run_whole(1, model=make, optimizer=Idle)
    run = run_whole(12, model=make, optimizer=Idle, callbacks=[MoEBalancer()])
    loads = run.metrics["lossguard/moe/max_load"]
    assert loads[0] == 4 and max(loads[-3:]) < 2
    assert {name.rpartition(".")[2] for name in run.state if run.state[name] != stock.state[name]} == {
        "e_score_correction_bias"
    }


@pytest.mark.parametrize("family", FAMILIES)
def test_the_zloss(family):
    data = partial(token_batch, rows=2, length=4)
    guard = {"loss": {"router_zloss": 0.5}}
    run = train(1, model=moe_builder(family), data=data, guard=guard)
    without = train(1, model=moe_builder(family), data=data, guard={})

    torch.manual_seed(7)
    model, squares = moe_builder(family)(), []
    for gate in gates(model):
        gate.register_forward_pre_hook(lambda gate, x: squares.append((x[0] @ gate.weight.T).logsumexp(-1) ** 2))
    model(data(0))
    expected = 0.5 * torch.stack(squares).mean().item()
    assert run.metrics["loss/train/router_zloss"] == [pytest.approx(expected, rel=1e-3)]
    assert run.losses == [pytest.approx(without.losses[0] + expected, rel=1e-3)]
    assert run.state != without.state


def with_aux_loss(family, weight):
    model = hf_moe(family, weight, output_router_logits=True)
    if family == "jetmoe":  # it does not read the option from its config
        model.model.forward = partial(model.model.forward, output_router_logits=True)
        # Its forward reads these two, and nothing sets them.
        model.model.num_experts = model.config.num_local_experts
        model.model.num_experts_per_tok = model.config.num_experts_per_tok
    return model


@pytest.mark.parametrize("family", WITH_AUX_LOSS)
def test_the_aux_loss_is_logged_and_changes_nothing(family):
    make = partial(with_aux_loss, family, 0.5)
    guarded, stock = run_whole(3, model=make, guard={}), run_whole(3, model=make)
    assert_same(guarded, stock)
    assert (guarded.losses, guarded.incidents, guarded.console) == (stock.losses, [], [])
    task_loss = run_whole(1, model=partial(with_aux_loss, family, 0.0)).losses[0]
    assert guarded.losses[0] == pytest.approx(task_loss + 0.5 * guarded.metrics["loss/train/aux_loss"][0])


@pytest.mark.parametrize("family", WITH_AUX_LOSS)
def test_at_weight_0_an_infinite_aux_loss_does_not_cost_the_step(family, monkeypatch):
    run = partial(run_whole, 2, model=partial(with_aux_loss, family, 0.0))
    healthy = run()
    module = f"transformers.models.{family}.modeling_{family}"
    monkeypatch.setattr(f"{module}.load_balancing_loss_func", lambda *args: torch.tensor(torch.inf))
    guarded = run(guard={})
    assert_same(guarded, healthy)
    assert (guarded.losses, guarded.incidents) == (healthy.losses, [])
    assert "loss/train/aux_loss" not in guarded.metrics
    assert run().losses != healthy.losses
