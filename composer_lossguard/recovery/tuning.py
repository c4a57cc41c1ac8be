"""Every number that tunes recovery. Shares of the loss are shares of `Trend.loss_unit`, so they have no unit."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    """None of these depends on the model's size. Users' own limits are in `RollbackOptions`."""

    # Symptoms. One only sets off the paired test, so a false one costs a few forward passes.
    mild_rise: float = 0.05
    """A rise in the loss's level that is worth a test, where a lower learning rate could cure it."""
    rise_sigmas: float = 2.0
    """It must also stand this far out of the curve's noise."""
    lasting_spikes: int = 3
    """So many spikes in one episode are tested again, and can become the data's new level."""
    lasting_skipped_spikes: int = 8
    """The same under `spikes: skip`, which is there to wait out a burst."""
    habitual_edits: int = 3
    """After so many harmless edits of the weights in a row, they are a callback's habit and are not tested."""
    quiet_steps: int = 4
    """Ordinary steps after a spike before a snapshot is taken."""

    # The paired test
    microbatches: int = 6
    """How many are compared from before the symptom, and at most as many from since."""
    standard_errors: float = 3.0
    """The mean of the paired differences must exceed this many of its standard errors."""
    least_damage: float = 0.01
    """Healthy weights wander by less than this, which is not worth the steps that a rollback undoes."""
    memorised: float = 0.05
    """If the weights do this much better on a batch than they did in training, they may have memorised it."""
    rise_with_lr: float = 0.2
    """A higher learning rate raises the loss until the schedule decays again. Up to this, that is no damage."""
    higher_lr: float = 1.2
    """What counts as higher, as a multiple of the restore point's learning rate."""
    patience: int = 16
    """Steps in which mild damage may heal by itself, as it does after most spikes."""
    stall_share: float = 0.25
    """With a runaway sign, the weights are compared with those of this share of their age ago."""
    points_tried: int = 3
    """Restore points that one test may load, newest first."""
    least_learnt: float = 0.05
    """Data has taught something if the loss on it is this much lower than on the same tokens in a random order."""

    # The remedies
    probation_intervals: int = 2
    """Damage within so many snapshot intervals of a rollback is the same damage again."""
    calm_intervals: int = 10
    """So many intervals of ordinary steps earn one rollback back."""
    slower_by: float = 1.5
    """A cut has helped if the damage then takes this many times as long to come back."""
    futile_cuts: int = 2
    """After so many cuts that did not help, the learning rate is cleared of blame."""
    lr_jump: float = 2.5
    """A learning rate of this many times any earlier one has jumped. No warm-up climbs so fast."""
    proven_age: int = 40
    """Weights that have come through so many steps show that their learning rate is safe."""
    shortest_warm_up: int = 50
    """After a cut. Neither warm-up is longer than a quarter of the run."""
    longest_warm_up: int = 500
    """For weights that have had no warm-up of their own."""


TUNING = Tuning()
