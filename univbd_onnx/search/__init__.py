"""The gradient ascent loop and its executor."""
