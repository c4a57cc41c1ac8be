"""Typed options and presets. These few defaults are here so that the command line knows them without pydantic."""

DEFAULT_WINDOW = 128
DEFAULT_THRESHOLD = 6.0
MIN_WINDOW = 8
