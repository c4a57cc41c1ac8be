"""Loads a checkpoint in mid-run. A slow store, a passing error or a torn file on any rank never stops the run."""

import math
import time
from collections.abc import Sequence

from torch import nn

from composer_lossguard.hosts import fsdp
from composer_lossguard.hosts.ranks import Ranks
from composer_lossguard.hosts.savers import CheckpointReader
from composer_lossguard.reporting.console import Notices
from composer_lossguard.step.extra_pass import Lockstep

_SECONDS_FOR_UPLOADS = 3600
_SECONDS_BEFORE_EACH_TRY = (0, 1, 4)


class CheckpointLoader:
    """Every rank calls it alike, and gets the same answer."""

    def __init__(self, reader: CheckpointReader, ranks: Ranks, notices: Notices) -> None:
        self._reader, self._ranks, self._notices = reader, ranks, notices
        self._lockstep = Lockstep(ranks)
        self.is_usable = reader.can_load_in_mid_run

    def bytes_to_load(self, model: nn.Module, state_per_weight: float) -> float:
        """On one rank. Of a full checkpoint, each holds the whole file."""
        if not (self.is_usable and self._reader.has_full_checkpoints):
            return 0
        shards = fsdp.flat_shards(model)
        sizes = [(p.numel() * p.element_size() * shards.get(id(p), 1), p.requires_grad) for p in model.parameters()]
        return math.fsum(size * (state_per_weight if is_trained else 1) for size, is_trained in sizes)

    def missing(self, paths: Sequence[str]) -> list[str]:
        """Those that are surely gone."""
        own = [path for path in paths if self._reader.is_missing(path)] if self._ranks.rank == 0 else []
        return self._ranks.broadcast(own)

    def load(self, path: str, besides_the_model: Sequence[str]) -> bool:
        """`besides_the_model` are keys of Composer's State."""
        if not self.is_usable:
            return False
        is_remote = self._reader.is_remote(path)
        if is_remote:  # each rank's uploader knows only its own uploads
            self._ranks.wait_until(self._reader.has_uploaded, _SECONDS_FOR_UPLOADS)
        for seconds in _SECONDS_BEFORE_EACH_TRY if is_remote else (0,):
            time.sleep(seconds)
            self._lockstep.run(lambda: self._reader.read(path, besides_the_model))
            if not self._lockstep.errors:
                return True
        self._notices.say_agreed(path, f"could not load the checkpoint {path} ({self._lockstep.errors[0]})")
        return False
