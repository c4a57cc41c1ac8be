"""Defaults that the command line shows, and must know without importing pydantic."""

DEFAULT_WINDOW = 128
DEFAULT_THRESHOLD = 6.0
MIN_WINDOW = 8
