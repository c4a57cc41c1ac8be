"""The `tokens` option: ids and labels that the model cannot index."""
