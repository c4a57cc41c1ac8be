"""Samples of the dataset: knowing one by its content or its position, and keeping it out of training."""
