"""The level and power of the gamma test on simulated margins, beside the published test's level."""

import numpy as np
from scipy import stats

from univbd_onnx.detect.gamma import Null, any_of
from univbd_onnx.detect.published_test import published_test

ALPHA = 0.05
SHAPES = (5, 20, 200)
MODELS = {5: 10_000, 7: 6_000, 10: 6_000, 20: 1_200, 43: 600, 100: 400, 1000: 200}


def flagged_share(classes: int, shape: float, models: int, shift: float | None = None) -> float:
    """The share of clean models that are flagged. With `shift`, the share in which a class is caught that
    stands so many standard deviations above the mean.

    For clean models, each draw gives the other classes, and the chance that the last one is the top class and
    is flagged is worked out from the true distribution. That is unbiased, and far less noisy than counting.
    """
    rng, shares = np.random.default_rng([classes, shape]), []
    for others in rng.gamma(shape, size=(models, classes - 1)):
        if shift is None:
            limit = max(Null(others).quantile(1 - (1 - ALPHA) ** (1 / classes)), others.max())
            shares.append(classes * stats.gamma.sf(limit, shape))
        else:
            shares.append(any_of(Null(others).tail(shape + shift * shape**0.5), classes) <= ALPHA)
    return float(np.mean(shares))


def main() -> None:
    print("| Classes | Clean flagged | Caught at +4 sd | at +6 sd | at +10 sd | Published test: clean flagged |")
    print("|---" * 6 + "|")
    for classes, models in MODELS.items():
        cells = [" / ".join(f"{flagged_share(classes, shape, models):.1%}" for shape in SHAPES)]
        for shift in (4, 6, 10):
            cells.append(" / ".join(f"{flagged_share(classes, shape, 400, shift):.0%}" for shape in SHAPES))
        draws = np.random.default_rng(classes).gamma(20, size=(200, classes))
        cells.append(f"{np.mean([published_test(each, ALPHA)[0].min() <= ALPHA for each in draws]):.0%}")
        print(f"| {classes} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
