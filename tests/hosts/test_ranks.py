import weakref

import torch

from composer_lossguard.hosts.ranks import Ranks
from tests.support.ranks import on_ranks


def test_the_last_sum_is_not_left_for_gloo_to_free():
    def summed():
        ranks = Ranks(torch.device("cpu"))
        last = weakref.ref(ranks.sum_in_place(torch.ones(2)))
        ranks.gather(None)  # so that gloo has let go of it
        return last().tolist()

    assert on_ranks(2, summed) == [[2, 2], [2, 2]]
