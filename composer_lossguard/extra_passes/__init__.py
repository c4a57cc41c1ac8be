"""Passes of the model outside a step's own, which several features use: probes, replays and traces."""
