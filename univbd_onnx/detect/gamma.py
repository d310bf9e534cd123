"""The gamma test: is one class's margin too large to come from the same distribution as the others'?

The null is a gamma distribution of unknown shape, location and scale. Fitting it and then trusting the fit, as
the published method does, ignores how little a few classes say about a tail. So the p-value here averages
the tail over every null that the other classes leave plausible.
"""

import numpy as np
from scipy import optimize, special

LEAST_CLASSES = 5

_SHAPES = np.geomspace(2.5, 400, 14)[:, None]
_SHAPE_PRIOR = -0.75 * np.log(_SHAPES)  # log weights
_GAPS = np.exp(np.arange(-6, 4.5, 0.03))  # from the location up to the smallest margin, in standard deviations


class Null:
    """What the margins of some classes predict for one more.

    With flat priors on the location and the log of the scale, the predicted tail is an exact p-value for a known
    shape. The scale integrates out, to a beta distribution; the shape and the location are summed on a grid.
    """

    def __init__(self, margins: np.ndarray) -> None:
        count, self._least = len(margins), margins.min()
        self._unit = max(margins.std(), 1e-6 * np.abs(margins).max(), 1e-12)
        heights = (margins - self._least) / self._unit
        totals = heights.sum() + count * _GAPS
        log_weights = (
            (_SHAPES - 1) * np.log(heights[:, None] + _GAPS).sum(0)
            - count * _SHAPES * np.log(totals)
            + special.gammaln(count * _SHAPES)
            - count * special.gammaln(_SHAPES)
            + np.log(_GAPS)
            + _SHAPE_PRIOR
        )
        weights = special.softmax(log_weights)
        shape, gap = np.nonzero(weights > 1e-12)
        self._weights, self._shapes = weights[shape, gap], _SHAPES[shape, 0]
        self._gaps, self._totals, self._count = _GAPS[gap], totals[gap], count

    def tail(self, margin: float) -> float:
        """The chance that one more class has a margin above this."""
        height = np.maximum((margin - self._least) / self._unit + self._gaps, 0)
        tails = special.betainc(self._count * self._shapes, self._shapes, self._totals / (self._totals + height))
        return float(min(self._weights @ tails, 1))

    def quantile(self, tail: float) -> float:
        """The margin that one more class exceeds with this chance."""
        distance = optimize.brentq(lambda d: self.tail(self._least + self._unit * np.sinh(d)) - tail, -10, 200)
        return float(self._least + self._unit * np.sinh(distance))


def any_of(tail: float | np.ndarray, classes: int) -> np.ndarray:
    """The chance that at least one of so many classes falls in a tail."""
    with np.errstate(divide="ignore"):
        return np.asarray(-np.expm1(classes * np.log1p(-tail)))


def gamma_test(
    margins: np.ndarray, alpha: float, reference: np.ndarray | None = None, classes: int | None = None
) -> tuple[np.ndarray, float, float]:
    """Each class's p-value against the others, allowing for their number. Also the null's median, and the margin
    above which the top class is flagged.

    If the margins are those of only some of the `classes`, `reference` marks the ones that were drawn at random.
    """
    order, classes = np.argsort(-margins, kind="stable"), classes or len(margins)
    counted = np.ones(len(margins), bool) if reference is None else reference

    def without(index: int) -> Null:
        return Null(margins[counted & (np.arange(len(margins)) != index)])

    p_values = np.ones(len(margins))
    for index in order:
        p_values[index] = any_of(without(index).tail(margins[index]), classes)
        if p_values[index] == 1:  # and so are all the rest
            break
    null = without(order[0])
    return p_values, null.quantile(0.5), null.quantile(1 - (1 - alpha) ** (1 / classes))
