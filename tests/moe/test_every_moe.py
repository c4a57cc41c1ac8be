"""The monitor, the balancer and the z-loss work for the MoEs of each release of transformers."""

from functools import partial

import pytest
import torch
import transformers

from composer_lossguard import MoEBalancer, MoEMonitor
from composer_lossguard.moe.blocks import find_counted_blocks
from tests.support.causal_lms import MODEL_TYPES, is_moe, small_causal_lm, small_config
from tests.support.models import token_batch
from tests.support.moe import busiest_shares, count_expert_tokens
from tests.support.optimizers import Idle
from tests.support.training import At, train

pytestmark = pytest.mark.any_transformers

# docs/moe.md lists these, and Doge, which has no experts at this size.
NOT_UNDERSTOOD = {"deepseek_v4", "inkling_text"}
DATA = partial(token_batch, rows=4, length=16)


def with_favourite(model_type):
    """Return the model with a selection bias that favours expert 0, if it has one, wherever that is kept."""
    model = small_causal_lm(model_type)
    for name, tensor in (*model.named_buffers(), *model.named_parameters()):
        if name.endswith(("correction_bias", "expert_bias")):
            tensor.data.view(-1)[0] = 0.25
    return model


def shares_in_each_step(counts, shares):
    def end_step(state):
        shares.append(busiest_shares(counts))
        counts.clear()

    return At("batch_end", end_step)


@pytest.mark.parametrize("model_type", list(filter(is_moe, MODEL_TYPES)))
def test_the_logged_load_is_true_and_a_shift_moves_the_choice(model_type):
    try:
        torch.manual_seed(7)
        model = with_favourite(model_type)
        counts = count_expert_tokens(model)
        model(DATA(0)).loss.backward()
    except Exception as error:
        assert model_type not in ("mixtral", "deepseek_v3", "qwen3_moe", "olmoe", "gpt_oss"), error
        pytest.skip(f"it does not run at this size: {type(error).__name__}")
    if not counts:
        pytest.skip("it has no experts at this size")
    counts.clear()
    model.zero_grad()

    shares = []
    callbacks = [MoEBalancer(force=True), MoEMonitor(interval=1, per_layer=True), shares_in_each_step(counts, shares)]
    guard = {"preset": "minimal", "loss": {"router_zloss": 1e-6}}
    run = train(6, model=lambda: model, data=lambda _: DATA(0), optimizer=Idle, guard=guard, callbacks=callbacks)
    if model_type in NOT_UNDERSTOOD:
        assert "understand" in str(run.error) or "no MoE router" in str(run.error) or "no router" in str(run.error)
        return

    assert run.error is None and run.metrics["loss/train/router_zloss"][0] > 0
    by_layer = [loads for name, loads in run.metrics.items() if name.endswith("/max_load") and name.count("/") == 3]
    (experts,) = {block.gates[0].experts for block in find_counted_blocks(model)}
    for step in (0, -1):
        assert sorted(loads[step] / experts for loads in by_layer) == pytest.approx(shares[step])
    assert min(map(max, shares[1:])) < max(shares[0])


def test_no_dense_model_gets_a_router():
    checked = 0
    for model_type in MODEL_TYPES:
        if is_moe(model_type):
            continue
        try:
            with torch.device("meta"):
                model = transformers.AutoModelForCausalLM.from_config(small_config(model_type))
        except Exception:
            continue
        checked += 1
        has_experts = any("expert" in name for name, _ in model.named_parameters())
        assert has_experts or not find_counted_blocks(model), model_type
    assert checked > 70
