"""Forks real ranks from a process that has already paid for the imports."""

import faulthandler
import functools
import gc
import importlib
import multiprocessing
import os
import pickle
import pkgutil
import signal
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
from composer.utils import collect_env
from composer.utils.collect_env import get_cpu_model

import composer_lossguard
from tests.support.progress import Progress


class RanksFailed(AssertionError):
    """A rank has raised, died or hung."""


def on_ranks(count, work, timeout=60, backend="gloo"):
    """Run `work()` on each rank, and return the results in rank order.

    The ranks have hung once none has run any code for `timeout` seconds, however long they have taken so far.
    """
    _prepare_for_forks()
    gc.freeze()  # Composer collects garbage often, which in a fork would copy every page
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        fork = multiprocessing.get_context("fork")
        processes = []
        for rank in range(count):
            process = fork.Process(target=_run_rank, args=(rank, count, work, folder, timeout, backend))
            process.start()
            processes.append(process)

        try:
            _wait_for_end_or_failure(processes, timeout)
        finally:
            for process in processes:
                process.join(0.5)
                process.kill()
                process.join()

        exit_codes = [process.exitcode for process in processes]
        if any(exit_codes):
            errors = "\n".join(path.read_text() for path in sorted(folder.glob("*.error")))
            raise RanksFailed(f"exit codes {exit_codes}\n{errors}")
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(count)]


@functools.cache
def _prepare_for_forks():
    """Do once what each rank would otherwise spend seconds on."""
    get_cpu_model()  # It asks another process, and keeps the answer.
    collect_env.get_composer_commit_hash()
    if "llmfoundry" in sys.modules:
        sys.modules["transformers"].MODEL_FOR_CAUSAL_LM_MAPPING.values()  # Composer imports every causal LM.
    for module in pkgutil.walk_packages(composer_lossguard.__path__, "composer_lossguard."):
        if not module.name.startswith(("composer_lossguard.cli", "composer_lossguard.__main__")):
            importlib.import_module(module.name)


def _wait_for_end_or_failure(processes, timeout):
    """Return once all ranks have ended or one has failed. If they hang, have each print its stack, and raise."""
    progress = Progress([process.pid for process in processes])
    while True:
        running = [process for process in processes if process.is_alive()]
        has_failure = any(process.exitcode for process in processes)
        if has_failure or not running:
            return
        if progress.seconds_idle() > timeout:
            for process in running:
                os.kill(process.pid, signal.SIGUSR1)
            raise RanksFailed(f"the ranks hung for {timeout} s")
        time.sleep(0.01)


def _run_rank(rank, count, work, folder, timeout, backend):
    """Join the process group, run `work()`, write its result or its traceback to `folder`, and exit."""
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        NODE_RANK="0",
        WORLD_SIZE=str(count),
        LOCAL_WORLD_SIZE=str(count),
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        NCCL_SOCKET_IFNAME="lo",
    )
    try:
        faulthandler.enable((folder / f"{rank}.aborted.error").open("w"))  # Some tests are meant to abort a rank.
        faulthandler.register(signal.SIGUSR1, file=sys.__stderr__)
        torch.set_num_threads(1)
        if backend == "nccl":
            torch.cuda.set_device(rank)
        if count > 1:
            torch.distributed.init_process_group(
                backend, f"file://{folder}/store", timedelta(seconds=10 * timeout), world_size=count, rank=rank
            )
        (folder / f"{rank}.result").write_bytes(pickle.dumps(work()))
        if count > 1:
            torch.distributed.barrier()
    except BaseException:
        (folder / f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)
