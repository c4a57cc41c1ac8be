"""Runs the stages in order: repair, observe, agree, decide, act, record."""
