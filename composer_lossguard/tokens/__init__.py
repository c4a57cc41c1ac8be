"""The `tokens` feature: finds the ids and labels that the model cannot index."""
