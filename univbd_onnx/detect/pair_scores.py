"""Scores from tables with a row for each source class and a column for each target."""

import numpy as np
import scipy

PAIR_SHARE = 0.2  # of alpha, half for each of the two tests


def outstanding(gains: np.ndarray) -> np.ndarray:
    """Robust z scores of what is left when rows and columns have had their say (Tukey's median polish).

    Cells that were not measured hold NaN.
    """
    for axis in (0, 1) * 4:
        gains = gains - np.nanmedian(gains, axis, keepdims=True)
    return np.asarray(gains / (1.48 * np.nanmedian(np.abs(gains)) + 0.03))


def reassignment(before: np.ndarray, after: np.ndarray, sources: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """From mean logits without and with a change: a distinct new class for each source, and the support for each.

    In a clean model a change can favour one class and weaken the evidence for all, and both are taken out here. What
    remains is measured in twentieths of the evidence that the sources had for their own classes.
    """
    before, after = (each - each.mean(0) - each.mean(1, keepdims=True) + each.mean() for each in (before, after))
    own = np.arange(len(sources)), sources
    left = 20 * (after - before * (after * before).sum() / (before**2).sum()) / before[own].mean()
    left[own] = -np.inf
    rows, targets = scipy.optimize.linear_sum_assignment(left, maximize=True)
    return targets, left[rows, targets]
