"""Results as text and JSON. Nothing here imports torch."""
