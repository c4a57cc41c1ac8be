import threading
import time
import weakref

import pytest
import torch

from composer_lossguard.libraries.ranks import Ranks
from tests.support.ranks import RanksFailed, on_ranks


def test_the_last_sum_is_not_left_for_gloo_to_free():
    def summed():
        ranks = Ranks(torch.device("cpu"))
        last = weakref.ref(ranks.sum_in_place(torch.ones(2)))
        ranks.gather(None)  # so that gloo has let go of it
        return last().tolist()

    assert on_ranks(2, summed) == [[2, 2], [2, 2]]


def test_the_time_limit_catches_a_hang_and_not_slow_work():
    def work():
        until = time.process_time() + 5
        while time.process_time() < until:
            pass
        return "done"

    assert on_ranks(1, work, timeout=3) == ["done"]
    with pytest.raises(RanksFailed, match="hung"):
        on_ranks(1, threading.Event().wait, timeout=3)
