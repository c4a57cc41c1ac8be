"""The guarded step: loss repair, token check, the verdict, the skip and checkpoints. Start at step.py."""
