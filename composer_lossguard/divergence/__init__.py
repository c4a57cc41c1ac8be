"""The `divergence` option: a loss that is far above its best."""
