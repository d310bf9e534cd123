"""Gradient ascent on the input: one loop, one executor, and a file for each probe."""
