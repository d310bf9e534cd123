"""Several signals for each class become one score, and the score becomes a p-value.

A backdoor shows weakly in some signals whatever its trigger (these are added), and strongly in the one that
suits its trigger (these are routes, of which the best counts). `benchmarks.calibrate` fits every number.
"""

import json
import math
from dataclasses import dataclass
from functools import cache
from importlib import resources

import numpy as np
from scipy import special

Signals = dict[str, np.ndarray]  # one number for each class, by the signal's name
CALIBRATED_CLASSES = 100
_MOST_TARGETS, _LEAST_OTHERS = 3, 7
# All other signals are in units that mean the same in every model.
_IN_MODEL_UNITS = {
    "margin", "outside_class", "unused_features", "colour_filter", "idle_weights", "weight_sum", "weight_skew",
}  # fmt: skip
_PRIOR_CLASSES = 4  # how many classes' worth of evidence the usual spread counts for
_GAMMA_SHARE = 0.05
_LOWEST = -2.0  # so that no signal can veto the others


@dataclass(frozen=True)
class Term:
    """One signal's part in the score. A route has a bias.

    With a `usual_level`, a class is compared with the classes of clean models, and not with its own model's others.
    """

    usual_spread: float
    weight: float
    bias: float | None = None
    usual_level: float | None = None


@dataclass(frozen=True)
class Null:
    """The Gumbel distribution of a clean model's top score, whose location follows the number of candidates."""

    location: float = 0.0
    per_log_classes: float = 0.0
    scale: float = 1.0

    def p_values(self, scores: np.ndarray, classes: int) -> np.ndarray:
        """The chance that a clean model's top score is as high.

        A model with more classes than were calibrated counts as so many models of the largest calibrated size.
        """
        calibrated = min(classes, CALIBRATED_CLASSES)
        groups = classes / calibrated
        location = self.location + self.per_log_classes * math.log(calibrated / 10)
        return np.asarray(-np.expm1(-groups * np.exp((location - scores - math.log(groups)) / self.scale)))


@dataclass(frozen=True)
class Calibration:
    """The fitted numbers of one mode."""

    terms: dict[str, Term]
    null: Null = Null()
    close: tuple[float, float] = (0, 0)  # a top score in here earns a second round of the probes
    measured: dict[str, int] | None = None  # on the models kept back from fitting

    def standing(self, signals: Signals, reference: np.ndarray | None = None) -> Signals:
        """How far each class stands above the others in each signal. `reference` marks those that count as others."""
        return {name: _standing(name, signals[name], term, reference) for name, term in self.terms.items()}

    def scores(self, standing: Signals, classes: int | None = None) -> np.ndarray:
        """The log odds that each class is a backdoor's target, in a model of so many classes."""
        added = sum(term.weight * standing[name] for name, term in self.terms.items() if term.bias is None)
        routes = [
            term.weight * standing[name] + term.bias for name, term in self.terms.items() if term.bias is not None
        ]
        best: np.ndarray = special.logsumexp(routes, axis=0)
        return np.asarray(added + best - math.log(classes or len(best)))

    def unmasked(self, signals: Signals, reference: np.ndarray | None = None, classes: int | None = None) -> np.ndarray:
        """Scores in which two or three targets do not hide one another, as in Rosner's test for several outliers.

        The leaders are taken out of the reference one by one. Each then has at least the lowest score among them.
        """
        latest = self.scores(self.standing(signals, reference), classes)
        scores, leaders = latest.copy(), list[int]()
        rest = np.ones(len(scores), bool) if reference is None else reference.copy()
        for _ in range(min(_MOST_TARGETS, rest.sum() - _LEAST_OTHERS)):
            latest[leaders] = -np.inf
            leaders.append(int(latest.argmax()))
            rest[leaders] = False
            latest = self.scores(self.standing(signals, rest), classes)
            scores[leaders] = np.maximum(scores[leaders], latest[leaders].min())
        return scores

    def is_close(self, scores: np.ndarray) -> bool:
        """Whether more work could change the verdict."""
        return bool(self.close[0] < scores.max() < self.close[1])


def with_gamma_test(p_values: np.ndarray, gamma_p: np.ndarray) -> np.ndarray:
    """Give the gamma test a small share of alpha, so that an overwhelming margin is flagged whatever else is seen."""
    return np.asarray(np.minimum(p_values / (1 - _GAMMA_SHARE), gamma_p / _GAMMA_SHARE).clip(max=1))


def compress(name: str, values: np.ndarray, reference: np.ndarray | None = None) -> np.ndarray:
    """Values on a scale that is linear near zero and logarithmic beyond their usual size."""
    usual = np.median(np.abs(values if reference is None else values[reference])) + 1e-6
    return np.asarray(np.arcsinh(values / usual if name in _IN_MODEL_UNITS else values))


def _standing(name: str, values: np.ndarray, term: Term, reference: np.ndarray | None) -> np.ndarray:
    """A leave-one-out t statistic whose spread is drawn towards that of clean models, with its tail tamed."""
    values = compress(name, values, reference)
    if term.usual_level is None:
        counted = np.ones(len(values)) if reference is None else reference.astype(float)
        others = counted.sum() - counted
        means = (counted @ values - counted * values) / others
        squares = np.maximum(counted @ values**2 - counted * values**2 - others * means**2, 0)
        variances = (squares + _PRIOR_CLASSES * term.usual_spread**2) / (others - 1 + _PRIOR_CLASSES)
        distances = (values - means) / np.sqrt(variances * (1 + 1 / others))
    else:
        distances = (values - term.usual_level) / term.usual_spread
    return np.asarray(np.maximum(3 * np.arcsinh(distances / 3), _LOWEST))


@cache
def calibration(mode: str) -> Calibration:
    """The shipped calibration for `images` or `model`."""
    stored = json.loads(resources.files(__package__).joinpath("calibration.json").read_text())[mode]
    terms = {name: Term(**term) for name, term in stored["terms"].items()}
    return Calibration(**stored | {"terms": terms, "null": Null(**stored["null"])})
