"""The test of UnivBD as published. Its p-values are too small, because it trusts its own fit."""

import warnings

import numpy as np
import scipy

from univbd_onnx.detect.gamma import any_of


def published_test(margins: np.ndarray, alpha: float) -> tuple[np.ndarray, float, float]:
    """Fit a three-parameter gamma to all but the top margin, and give each class 1 - CDF ** (K - 1).

    Also returns the fit's median, and the margin above which the top class is flagged.
    """
    others = np.sort(margins)[:-1]
    with warnings.catch_warnings(action="ignore"):
        fit = scipy.stats.gamma(*scipy.stats.gamma.fit(others))
    limit = fit.ppf((1 - alpha) ** (1 / len(others)))
    return any_of(fit.sf(margins), len(others)), float(fit.median()), float(limit)
