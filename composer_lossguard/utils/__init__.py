"""Helpers that know nothing of the guard."""
