"""Settings, results and errors, which every other part shares."""
