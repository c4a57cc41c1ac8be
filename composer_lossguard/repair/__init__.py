"""Turns any loss into what Composer accepts."""
