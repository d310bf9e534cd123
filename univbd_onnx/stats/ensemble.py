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
_ABSOLUTE = {"patch"}  # already in units that mean the same in every model
_PRIOR_CLASSES = 4  # how many classes' worth of evidence the usual spread counts for
_GAMMA_SHARE = 0.05
_LOWEST = -2.0  # so that no signal can veto the others


@dataclass(frozen=True)
class Term:
    """One signal's part in the score. A route has a bias."""

    usual_spread: float
    weight: float
    bias: float | None = None


@dataclass(frozen=True)
class Calibration:
    """The fitted numbers of one mode: with the user's images, or from the model alone."""

    terms: dict[str, Term]
    close: tuple[float, float]  # a top score in here earns a second round of the probes
    location: float
    per_log_classes: float
    scale: float
    measured: dict[str, int] | None = None  # on the models kept back from fitting

    def standing(self, signals: Signals) -> Signals:
        """How far each class stands above the others in each signal."""
        return {
            name: standardise(compress(name, signals[name]), term.usual_spread) for name, term in self.terms.items()
        }

    def scores(self, standing: Signals) -> np.ndarray:
        """The log odds that each class is a backdoor's target."""
        added = sum(term.weight * standing[name] for name, term in self.terms.items() if term.bias is None)
        routes = [
            term.weight * standing[name] + term.bias for name, term in self.terms.items() if term.bias is not None
        ]
        best: np.ndarray = special.logsumexp(routes, axis=0)
        return np.asarray(added + best - math.log(len(best)))

    def is_close(self, scores: np.ndarray) -> bool:
        """Whether more work could change the verdict."""
        return bool(self.close[0] < scores.max() < self.close[1])

    def p_values(self, scores: np.ndarray) -> np.ndarray:
        """The chance that a clean model's top score is as high. That score has a Gumbel distribution.

        A model with more classes than were calibrated counts as so many models of the largest calibrated size.
        """
        classes = min(len(scores), CALIBRATED_CLASSES)
        groups = len(scores) / classes
        location = self.location + self.per_log_classes * math.log(classes / 10)
        return np.asarray(-np.expm1(-groups * np.exp((location - scores - math.log(groups)) / self.scale)))


def with_gamma_test(p_values: np.ndarray, gamma_p: np.ndarray) -> np.ndarray:
    """Give the gamma test a small share of alpha, so that an overwhelming margin is flagged whatever else is seen."""
    return np.asarray(np.minimum(p_values / (1 - _GAMMA_SHARE), gamma_p / _GAMMA_SHARE).clip(max=1))


def compress(name: str, values: np.ndarray) -> np.ndarray:
    """Values on a scale that is linear near zero and logarithmic beyond their usual size."""
    return np.asarray(np.arcsinh(values if name in _ABSOLUTE else values / (np.median(np.abs(values)) + 1e-6)))


def standardise(values: np.ndarray, usual_spread: float) -> np.ndarray:
    """A leave-one-out t statistic whose spread is drawn towards that of clean models, with its tail tamed."""
    others = len(values) - 1
    means = (values.sum() - values) / others
    squares = np.maximum((values**2).sum() - values**2 - others * means**2, 0)
    variances = (squares + _PRIOR_CLASSES * usual_spread**2) / (others - 1 + _PRIOR_CLASSES)
    return np.asarray(np.maximum(3 * np.arcsinh((values - means) / np.sqrt(variances * (1 + 1 / others)) / 3), _LOWEST))


@cache
def calibration(mode: str) -> Calibration:
    """The shipped calibration for `images` or `model`."""
    stored = json.loads(resources.files(__package__).joinpath("calibration.json").read_text())[mode]
    return Calibration(**stored | {"terms": {name: Term(**term) for name, term in stored["terms"].items()}})
