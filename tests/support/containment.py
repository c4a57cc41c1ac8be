"""A containment for a part of a check that is tested on its own."""

import torch

from composer_lossguard.libraries.ranks import Ranks
from composer_lossguard.reporting.console import Notices
from composer_lossguard.step.containment import Containment


class Uncontained(Containment):
    """Lets errors through, so that they fail the test."""

    def __init__(self):
        super().__init__("a check", Ranks(torch.device("cpu")), Notices(0))

    def call(self, work, *args, default=None):
        return work(*args)
