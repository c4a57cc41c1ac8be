"""Runs `llmfoundry train` in forked ranks. The launcher would spend most of its time on imports."""

import sys
from pathlib import Path
from unittest import mock

import torch
from llmfoundry.command_utils import train_from_yaml

from composer_lossguard import TrainingHalted
from tests.support.ranks import on_ranks

CONSOLE_LOG = Path("console.log")


def train_yaml(path):
    """Train on two ranks, with rank 0's console in CONSOLE_LOG. Return the halt, or None if the run reaches its end."""

    def train():
        torch.cuda.current_device = lambda: torch.device("cpu")  # With this, FSDP1 runs on a CPU.
        if torch.distributed.get_rank() == 0:
            sys.stderr = CONSOLE_LOG.open("w", buffering=1)
        try:
            state = train_from_yaml(str(path)).state
        except TrainingHalted as halt:
            return str(halt)
        assert state.timestamp.get(state.max_duration.unit) == state.max_duration
        return None

    with mock.patch("datasets.config.HF_DATASETS_CACHE", Path("hf").absolute()):
        halt, on_other_rank = on_ranks(2, train)
    assert halt == on_other_rank
    return halt
