import functools
import gc
import logging
import os
import sys
import time

import pytest

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", HF_HUB_OFFLINE="1")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # boto would otherwise ask the host for credentials.
pytest.register_assert_rewrite("tests.support")

# The words of step/containment.py. Importing them would load torch before the GPUs are hidden.
SWITCHED_OFF = "is switched off after an error"
# `-m quick` runs the first case of each test in these.
QUICK = (
    "callbacks/test_fault_injector",
    "checks/test_evaluation",
    "checks/test_mistakes",
    "checks/test_spikes",
    "checks/test_stability",
    "cli/test_check.py",
    "cli/test_report.py",
    "cli/test_scan",
    "data/test_batches",
    "data/test_text",
    "data/test_tokens",
    "libraries/test_private_names",
    "loss/test_repair.py::test_",
    "moe/test_families",
    "moe/test_own_routers",
    "options/",
    "recovery/test_replay",
    "recovery/test_rollback",
    "reporting/test_advice",
    "reporting/test_alerts",
    "reporting/test_folder",
    "reporting/test_stored_state",
    "runs/test_end_of_fit",
    "runs/test_fp16",
    "runs/test_restores",
    "step/test_policy",
    "step/test_skip.py",
    "test_docs",
    "test_imports",
    "test_public_interface",
)


def is_gpu_run(config):
    """Return whether this is `pytest -m gpu`. The GPU tests run on their own, and every other run hides the GPUs."""
    return config.option.markexpr == "gpu"


def pytest_configure(config):
    if is_gpu_run(config):
        # A process that has initialised CUDA cannot fork ranks. With this, `torch.cuda.is_available()` does not.
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        from tests.support.tools import make_megablocks_importable

        make_megablocks_importable()


def pytest_ignore_collect(collection_path, config):
    """Keep a GPU run from importing the other test files, which need llm-foundry and the development tools."""
    if is_gpu_run(config) and collection_path.is_file() and collection_path.name != "test_gpu.py":
        return True
    return None


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def quick_shard_writer(monkeypatch):
    """streaming's writer sleeps a whole second whenever its upload thread has not yet taken the last shard."""
    writer = sys.modules.get("streaming.base.format.base.writer")
    if writer is not None:
        monkeypatch.setattr(writer, "sleep", lambda seconds: time.sleep(0.001))


class FailOnSwitchedOffCheck(logging.Handler):
    def emit(self, record):
        if SWITCHED_OFF in record.getMessage():
            pytest.fail(record.getMessage())


@pytest.fixture(autouse=True)
def no_hidden_errors(request):
    """Fail a test in which a check has raised. The guard would go on without it, and the test might pass."""
    log = logging.getLogger("composer_lossguard")
    handler = FailOnSwitchedOffCheck()
    if not request.node.get_closest_marker("check_raises"):
        log.addHandler(handler)
    yield
    log.removeHandler(handler)


def pytest_collection_finish(session):
    from composer.utils import collect_env

    # Each Trainer and each checkpoint asks for this, and reading it takes as long as a short fit.
    collect_env.get_composer_commit_hash = functools.cache(collect_env.get_composer_commit_hash)
    gc.freeze()  # Composer collects garbage in every fit, and walking the imported libraries takes longer than the fit.


def pytest_collection_modifyitems(items):
    first_cases = {}
    for item in items:
        test, _, _ = item.nodeid.removeprefix("tests/").partition("[")
        if test.startswith(QUICK):
            first_cases.setdefault(test, item)
    for item in first_cases.values():
        item.add_marker(pytest.mark.quick)
