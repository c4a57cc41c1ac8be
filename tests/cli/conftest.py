import time

import pytest


@pytest.fixture(autouse=True)
def quick_shard_writer(monkeypatch):
    """streaming's writer sleeps a whole second whenever its upload thread has not yet taken the last shard."""
    monkeypatch.setattr("streaming.base.format.base.writer.sleep", lambda seconds: time.sleep(0.001))
