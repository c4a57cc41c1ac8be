"""The `eval` option: non-finite outputs and metrics in an evaluation."""
