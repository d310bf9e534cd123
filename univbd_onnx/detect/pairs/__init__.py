"""Tests for backdoors that depend on the picture's own class. No single class stands out in these."""
