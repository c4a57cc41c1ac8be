"""The `spikes` option: warning of a spike, clipping it or skipping it."""
