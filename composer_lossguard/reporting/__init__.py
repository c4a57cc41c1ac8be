"""Tells the user: incidents, history, advice, uploads and alerts."""
