"""Composer 0.33 loads checkpoints with `weights_only=True`, which refuses any object that is not a plain value."""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from composer_lossguard import MoEBalancer, MoEMonitor
from tests.support.models import mixtral, token_batch
from tests.support.training import evaluator, fault, train


def reload_with_weights_only(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_the_stored_state_of_every_callback_loads_with_weights_only():
    run = train(
        30,
        model=mixtral,
        data=token_batch,
        guard={"preset": "unattended", "rollback": {"interval": 5}, "health": {"interval": 10}},
        callbacks=[MoEMonitor(), MoEBalancer()],
        faults=[fault("nan_loss", 3, transient=True), fault("bad_token", 6), fault("nan_weight", 12)],
        eval_dataloader=evaluator([token_batch(99)], "10ba"),
        save_folder="saved",
        save_interval="5ba",
    )
    assert [incident["action"] for incident in run.incidents[:3]] == ["retry", "drop", "rollback"]

    paths = sorted(Path("saved").glob("ep*.pt"))
    assert len(paths) == 6
    for path in paths:
        # Composer 0.32's own parts of a checkpoint do not load that way, so the guard's are taken out first.
        states = dict(torch.load(path, weights_only=False)["state"]["algorithms"])
        assert set(states) == {"LossGuardAlgorithm", "MoEMonitorAlgorithm", "MoEBalancerAlgorithm"}
        assert repr(reload_with_weights_only(states)) == repr(states)


def test_a_numpy_scalar_in_the_state_would_be_noticed():
    with pytest.raises(pickle.UnpicklingError):
        reload_with_weights_only({"loss": np.float64(1)})
