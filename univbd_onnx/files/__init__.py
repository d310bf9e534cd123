"""Telling what a file is, and reading it."""
