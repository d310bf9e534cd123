"""Removing a backdoor: small corrections are fitted to unlearn recovered triggers, and written into a copy."""
