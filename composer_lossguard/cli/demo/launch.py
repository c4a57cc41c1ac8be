"""Starts `composer -c llmfoundry train` on this machine, with no network."""

import os
import socket
import sys
import sysconfig
from pathlib import Path


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def train_command(config: str, ranks: int) -> list[str]:
    address = ["--master_addr", "127.0.0.1", "--master_port", str(free_port())]
    return ["composer", "-n", str(ranks), *address, "-c", "llmfoundry", "train", config]


def offline_environment(folder: Path, uses_gpus: bool = False) -> dict[str, str]:
    """This Python's own `composer`, one thread a rank, and caches that stay inside `folder`."""
    return {
        **os.environ,
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
        **({"NCCL_SOCKET_IFNAME": "lo"} if uses_gpus else {"CUDA_VISIBLE_DEVICES": ""}),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONUNBUFFERED": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "HF_HOME": str(folder.absolute() / "cache"),
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_OFFLINE": "1",
    }
