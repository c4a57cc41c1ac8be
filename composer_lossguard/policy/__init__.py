"""Decides. Plain Python on numbers that all ranks share: no torch, no Composer."""
