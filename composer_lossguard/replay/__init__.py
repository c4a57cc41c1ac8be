"""The `replay` option: running a bad step again."""
