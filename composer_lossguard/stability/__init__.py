"""The `stability` option: metrics that grow before the loss diverges."""
