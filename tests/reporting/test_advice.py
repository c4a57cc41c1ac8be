"""Advice follows from what the guard knows."""

from functools import partial

import torch

from composer_lossguard.reporting.advice import advise
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.facts import Facts
from tests.recovery.test_divergence import text_run
from tests.support.models import as_composer_model
from tests.support.training import fault, mentions, train
from tests.support.zoo import hf_llama, text_batch


def advice(**options):
    return next(line for line in str(train(14, **options).error).splitlines() if line.startswith("What to try"))


def spoilt(edit, **config):
    def build():
        model = hf_llama(**config)
        edit(model)
        return as_composer_model(model)

    return {"guard": {}, "model": build, "data": text_batch}


def test_weights_that_were_nan_before_the_first_step():
    told = advice(**spoilt(lambda model: model.model.norm.weight.data.fill_(torch.nan)))
    assert "never initialised" in told and "learning rate" not in told


def test_a_buffer_that_no_checkpoint_holds():
    told = advice(**spoilt(lambda model: model.model.rotary_emb.inv_freq.fill_(torch.nan), attn_implementation="eager"))
    assert "rotary_emb.inv_freq" in told and "data" not in told


def test_an_eps_that_float16_cannot_hold():
    told = advice(**spoilt(torch.nn.Module.half), optimizer=partial(torch.optim.AdamW, lr=1e-3))
    assert "eps of 1e-08 is 0" in told and "optimizer.eps: 1.0e-4" in told


def test_the_module_is_found_without_replay_and_kept_in_the_message():
    run = train(14, guard={}, faults=[fault("nan_loss", 2, repeat=20, module="body.4")])
    assert mentions(str(run.error).splitlines()[0], "forward", "'body.4'")
    assert "replay" not in str(run.error)


def test_what_is_already_on_is_not_suggested():
    faults = [fault("nan_weight", 2, repeat=20)]
    assert "preset: unattended" in advice(guard={}, faults=faults)
    assert "preset" not in advice(guard={"preset": "unattended"}, faults=faults)


def test_a_cut_is_suggested_only_with_evidence_against_the_learning_rate():
    facts = Facts({"rollback": {"max_rollbacks": 1, "lr_factor": 1}}, tried=["a rollback"])
    for cause in (Cause.NONFINITE_LOSS, Cause.NONFINITE_STATE, Cause.DIVERGENCE):
        assert "lr_factor" not in " ".join(advise(cause, facts, [{"blame": "weights"}]))
    assert "rollback.lr_factor: 0.25" in " ".join(advise(Cause.DIVERGENCE, facts, [{"lr_evidence": True}]))


def test_no_setting_is_named_that_the_model_lacks():
    run = text_run(40, 1.0, guard={})
    (alarm,) = [x for x in run.incidents_with(cause="instability") if "attention logit" in x["message"]]
    assert alarm["advice"] == "Lower the learning rate."
    assert not [line for line in run.console if "qk_ln" in line or "clip_qkv" in line]


def test_only_a_spike_that_cost_nothing_needs_no_action():
    assert "needs no action" in advise(Cause.SPIKE, Facts(), [{"signal": "loss"}])[0]
    for detail in ({"restored_batch": 50, "steps_undone": 129}, {"first_batch": 70, "last_batch": 84}):
        assert advise(Cause.SPIKE, Facts(), [detail]) == ["Look at the data of these batches, and at what prepares it."]
