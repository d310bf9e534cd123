"""Scanning many models: their sources, the policy, the cache, workers and Ray."""
