"""From a number for each class to p-values. Needs numpy and scipy only."""
