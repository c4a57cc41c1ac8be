"""Ids and labels that the model cannot index."""
