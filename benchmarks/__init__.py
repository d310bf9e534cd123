"""Measurements of the scanner. Not installed; run from a checkout with `python -m`."""
