"""The core: the loss repair, the verdict, the skip, finite checkpoints and the log. Start at guarded_step.py."""
