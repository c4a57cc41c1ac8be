"""Python imports this in every rank that the launcher starts."""

import interpreted_triton  # noqa: F401
