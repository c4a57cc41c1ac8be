"""How one of the demo's two runs ended, from its log and its last checkpoint."""

import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from composer_lossguard.cli.logs import read_curve
from composer_lossguard.cli.logs.columns import Wanted

_BATCHES_AVERAGED = 10


@dataclass(frozen=True)
class Outcome:
    """How one run ended."""

    exit_code: int
    losses: list[float]
    nonfinite_weights: float
    """The share of the weights in the last checkpoint that are not finite."""

    @property
    def first_loss(self) -> float:
        return fmean(self.losses[:_BATCHES_AVERAGED])

    @property
    def last_loss(self) -> float:
        """The mean of the last losses that are finite."""
        finite_losses = list(filter(math.isfinite, self.losses))
        return fmean(finite_losses[-_BATCHES_AVERAGED:])

    @property
    def is_healthy(self) -> bool:
        return self.exit_code == 0 and self.nonfinite_weights == 0 and self.last_loss < self.first_loss

    def describe(self) -> dict[str, str]:
        """Return this run's column of the demo's table, by the heading of each row."""
        if self.exit_code:
            ending = "in a crash"
        else:
            ending = "normally"
        if self.nonfinite_weights:
            weights = f"{self.nonfinite_weights:.0%} non-finite"
        else:
            weights = "all finite"
        nonfinite_losses = sum(not math.isfinite(loss) for loss in self.losses)
        return {
            "Ended": f"after {len(self.losses)} batches, {ending}",
            f"Loss, first {_BATCHES_AVERAGED} batches": f"{self.first_loss:.3f}",
            f"Loss, last {_BATCHES_AVERAGED} finite batches": f"{self.last_loss:.3f}",
            "Batches with a non-finite loss": str(nonfinite_losses),
            "Weights in the last checkpoint": weights,
        }


def read_outcome(exit_code: int, log: Path, checkpoint: Path) -> Outcome:
    """Read how a run ended from its console log and its last checkpoint."""
    losses = list(read_curve(log, Wanted()).losses)
    return Outcome(exit_code, losses, _nonfinite_share(checkpoint))


def _nonfinite_share(checkpoint: Path) -> float:
    """Return the share of the checkpoint's weights that are not finite."""
    import torch

    # The demo has just written this file, so it may be unpickled.
    content = torch.load(checkpoint, map_location="cpu", weights_only=False)
    weights = content["state"]["model"].values()
    finite = sum(int(weight.isfinite().sum()) for weight in weights)
    total = sum(weight.numel() for weight in weights)
    return (total - finite) / total
