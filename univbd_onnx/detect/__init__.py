"""Deciding from a classifier's behaviour whether a class is a backdoor's target."""
