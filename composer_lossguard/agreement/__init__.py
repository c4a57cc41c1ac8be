"""Turns what each rank saw into what all ranks know."""
