"""Seeded clean and backdoored classifiers to measure detection on."""
