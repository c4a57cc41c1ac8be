"""The `health` option: faults that make no NaN and no spike. Each has a monitor."""
