"""Fitting the ensemble's weights and its null to measured signals."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize, special

from univbd_onnx.detect.calibration import Calibration, Null, Signals, Term, compress

FOLDS = 5
_CLOSE = (0.01, 0.25)  # p-values
_TAIL = 0.4  # the null is fitted to this share of the clean models; the rest count only as being lower


@dataclass(frozen=True)
class Sample:
    """One model's signals, and its target if it has one."""

    signals: Signals
    target: int | None


@dataclass(frozen=True)
class Design:
    """The signals that are added, and the routes. With `levels`, classes are compared with other models' classes."""

    added: tuple[str, ...]
    routes: tuple[str, ...]
    levels: bool = False

    def without(self, name: str) -> "Design":
        added, routes = (tuple(other for other in names if other != name) for names in (self.added, self.routes))
        return Design(added, routes, self.levels)


def _unweighted(name: str, clean: list[Sample], levels: bool) -> Term:
    values = [compress(name, sample.signals[name]) for sample in clean]
    if levels:
        return Term(float(np.concatenate(values).std()), 0, usual_level=float(np.median(np.concatenate(values))))
    return Term(float(np.median([each.std(ddof=1) for each in values])), 0)


def fit_weights(samples: list[Sample], design: Design) -> Calibration:
    """Maximise the likelihood of the right answer, a class or "clean", with weights that cannot be negative."""
    added, routes = design.added, design.routes
    names, clean = added + routes, [sample for sample in samples if sample.target is None]
    plain = {name: _unweighted(name, clean, design.levels) for name in names}

    def with_numbers(numbers: np.ndarray) -> Calibration:
        biases = dict(zip(routes, numbers[len(names) :].tolist(), strict=True))
        return Calibration(
            {
                name: replace(plain[name], weight=float(numbers[n]), bias=biases.get(name))
                for n, name in enumerate(names)
            }
        )

    centre = np.r_[np.zeros(len(added)), np.ones(len(routes)), np.zeros(len(routes))]
    standings = [with_numbers(centre).standing(sample.signals) for sample in samples]
    joined = {name: np.concatenate([standing[name] for standing in standings]) for name in names}
    counts = np.array([len(standing[names[0]]) for standing in standings])
    firsts = np.cumsum(counts) - counts
    targets = [first + s.target for first, s in zip(firsts, samples, strict=True) if s.target is not None]

    def loss(numbers: np.ndarray) -> float:
        # All models' classes are scored as one row, so each gets its own model's class count back.
        scores = with_numbers(numbers).scores(joined) + np.log(counts.sum() / np.repeat(counts, counts))
        penalty = ((numbers - centre)[: len(names)] ** 2).sum() + numbers[len(names) :].var() * len(routes)
        return float(np.log1p(np.add.reduceat(np.exp(scores), firsts)).sum() - scores[targets].sum() + penalty / 2)

    bounds = [(0, 4)] * len(names) + [(-20, 5)] * len(routes)
    return with_numbers(optimize.minimize(loss, centre - 4 * (np.arange(len(centre)) >= len(names)), bounds=bounds).x)


def unseen_scores(
    fitted_on: list[Sample], scored: list[Sample], design: Design, unmasked: bool = False
) -> list[np.ndarray]:
    """Each model's scores under weights that were fitted without it."""
    folds = [fit_weights([s for n, s in enumerate(fitted_on) if n % FOLDS != fold], design) for fold in range(FOLDS)]
    pairs = [(folds[number % FOLDS], sample.signals) for number, sample in enumerate(scored)]
    return [fold.unmasked(signals) if unmasked else fold.scores(fold.standing(signals)) for fold, signals in pairs]


def surprise(samples: list[Sample], scores: list[np.ndarray]) -> float:
    """The summed negative log likelihood of the right answers. Lower is better."""
    pairs = zip(samples, scores, strict=True)
    return sum(
        special.logsumexp([0, *row]) - (0 if sample.target is None else row[sample.target]) for sample, row in pairs
    )


def fit_null(calibration: Calibration, clean_scores: list[np.ndarray], by_size: bool = True) -> Calibration:
    """Fit a Gumbel distribution to the upper tail of clean models' top scores.

    The result is moved up by the standard error of its 5% point, so that it errs towards fewer false alarms.
    """
    tops, sizes = np.array([row.max() for row in clean_scores]), np.log([len(row) / 10 for row in clean_scores])
    sizes = sizes * by_size

    def fit(chosen: np.ndarray) -> np.ndarray:
        top, size = tops[chosen], sizes[chosen]
        floor = np.quantile(top, 1 - _TAIL)

        def loss(numbers: np.ndarray) -> float:
            location, slope, scale = numbers
            reduced = (np.maximum(top, floor) - location - slope * size) / scale
            return float(np.exp(-reduced).sum() + (reduced + np.log(scale))[top > floor].sum() + slope**2)

        return optimize.minimize(loss, [floor, 0, 1], bounds=[(None, None), (None, None), (0.2, 5)]).x

    def point(numbers: np.ndarray, p_value: float) -> float:
        return float(numbers[0] - numbers[2] * np.log(-np.log1p(-p_value)))

    resamples = np.random.default_rng(0).integers(len(tops), size=(100, len(tops)))
    numbers = fit(np.arange(len(tops))) + np.array([np.std([point(fit(each), 0.05) for each in resamples]), 0, 0])
    close = point(numbers, _CLOSE[1]), point(numbers, _CLOSE[0])
    return replace(calibration, close=close, null=Null(*numbers))
