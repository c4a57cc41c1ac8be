import os

import pytest

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", HF_HUB_OFFLINE="1")
pytest.register_assert_rewrite("tests.support")

QUICK = tuple(
    f"tests/{name}"
    for name in (
        *("test_docs", "test_public_interface", "options/", "libraries/", "step/test_policy", "step/test_losses"),
        *("step/test_skip.py", "step/test_spikes", "recovery/test_rollback"),
        *("health/test_mistakes", "moe/test_balancer", "cli/test_scan"),
    )
)


def pytest_configure(config):
    # A process that has touched CUDA cannot fork ranks, so the GPU tests run on their own: pytest -m gpu.
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        from tests.support.tools import make_megablocks_importable

        make_megablocks_importable()


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(QUICK):
            item.add_marker(pytest.mark.quick)
