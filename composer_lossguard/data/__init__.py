"""Identifies the samples of a dataset, by position or by content, and keeps bad ones out of training."""
