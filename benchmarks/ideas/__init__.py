"""Readings that the scan does not take, and whether they would help."""
