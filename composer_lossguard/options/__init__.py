"""Typed options and presets."""
