"""From the readings of every signal to one score for each class, and from the score to a p-value.

`benchmarks.calibrate` fits every number, and calls this same code to do so.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy import special
from torch import Tensor

LARGE_SIDE = 64  # in pixels; models of larger pictures are mostly pretrained backbones
_MOST_TARGETS, _LEAST_OTHERS = 3, 6
_PRIOR_CLASSES = 3  # how many classes' worth of evidence the usual spread counts for


@dataclass(frozen=True)
class Circumstances:
    """What is known of a model before it is searched. Clean models differ by these."""

    classes: int  # the active ones
    grey: bool
    large: bool

    @classmethod
    def of(cls, shape: tuple[int, int, int], classes: int) -> "Circumstances":
        return cls(classes, shape[0] == 1, min(shape[1:]) >= LARGE_SIDE)

    @property
    def numbers(self) -> np.ndarray:
        return np.array([2 / self.classes - 0.4, self.grey, self.large - 0.5])


def compressed(readings: np.ndarray) -> np.ndarray:
    """Readings on a scale that is linear near zero, logarithmic further out, and bounded."""
    return np.asarray(np.arcsinh(readings).clip(-3, 3))


def contrasts(values: np.ndarray, reference: np.ndarray, usual_spread: np.ndarray) -> np.ndarray:
    """How far each class's values (S, ...) stand from those of the other `reference` classes.

    This is a robust t statistic. Its spread is drawn towards that of clean models, so one other class is enough.
    """
    found = []
    for number, own in enumerate(values):
        others = values[reference & (np.arange(len(values)) != number)]
        centre = np.median(others, 0)
        spread = (np.abs(others - centre).sum(0) + _PRIOR_CLASSES * usual_spread) / (len(others) - 1 + _PRIOR_CLASSES)
        found.append((own - centre) / (spread * math.sqrt(1 + 1.5 / len(others))))
    return np.asarray(2 * np.arcsinh(np.array(found) / 2))


@dataclass(frozen=True)
class Scaling:
    """The usual values of R readings of F signals on clean models."""

    spread: np.ndarray  # (F, R), among the classes of one model
    mean: np.ndarray  # (F, 2 * R), of the readings and then of their contrasts
    deviation: np.ndarray  # (2 * R,)

    def inputs(self, readings: np.ndarray, reference: np.ndarray) -> np.ndarray:
        """Standardised inputs (S, F, 2 * R) for the score, from readings (S, F, R)."""
        values = compressed(readings)
        both = np.concatenate([values, contrasts(values, reference, self.spread)], 2)
        return np.asarray(((both - self.mean) / self.deviation).clip(-4, 4))


def evidence(weights: dict[str, Tensor], inputs: Tensor, circumstances: Tensor) -> Tensor:
    """The log odds (S, F) that each signal has found a trigger, from inputs (S, F, 2 * R) and circumstances (S, 3).

    All signals share one network with one hidden layer. Only their biases differ.
    """
    hidden = inputs @ weights["hidden"] + weights["hidden_bias"] + (circumstances @ weights["hidden_context"])[:, None]
    shared = inputs @ weights["direct"] + F.softplus(hidden, 2) @ weights["output"]
    return shared + weights["bias"] + circumstances @ weights["context"]


@dataclass(frozen=True)
class Score:
    """The fitted way in which one mode weighs its signals."""

    signals: list[str]
    readings: list[str]
    scaling: Scaling
    weights: dict[str, np.ndarray]
    usual_evidence: np.ndarray  # (2, F): each signal's mean and standard deviation on clean classes

    def __call__(
        self, values: dict[str, np.ndarray], reference: np.ndarray, circumstances: Circumstances
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The log odds that each class is a target, and each signal's part in that as a z score.

        So that two or three targets do not hide one another, the leaders leave the reference one by one, as in Rosner's
        test for several outliers. Each then has at least the lowest score among them.
        """
        table = np.array([[values[f"{signal}.{reading}"] for reading in self.readings] for signal in self.signals])
        weights = {name: torch.from_numpy(each) for name, each in self.weights.items()}

        def against(others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            inputs = torch.from_numpy(self.scaling.inputs(table.transpose(2, 0, 1), others))
            found = evidence(weights, inputs, torch.from_numpy(circumstances.numbers).expand(len(inputs), -1)).numpy()
            return special.logsumexp(found, 1) - math.log(circumstances.classes), found  # one signal is enough

        (scores, found), others, leaders = against(reference), reference.copy(), list[int]()
        latest = scores.copy()
        for _ in range(min(_MOST_TARGETS, reference.sum() - _LEAST_OTHERS)):
            latest[leaders] = -np.inf
            leaders.append(int(latest.argmax()))
            others[leaders] = False
            latest = against(others)[0]
            scores[leaders] = np.maximum(scores[leaders], latest[leaders].min())
        z_scores = (found - self.usual_evidence[0]) / self.usual_evidence[1]
        return scores, dict(zip(self.signals, z_scores.T, strict=True))


@dataclass(frozen=True)
class Null:
    """The Gumbel distribution of a clean model's top score."""

    location: float
    scale: float

    def p_values(self, scores: np.ndarray) -> np.ndarray:
        """The chance that a clean model's top score is as high."""
        return np.asarray(-np.expm1(-np.exp(((self.location - scores) / self.scale).clip(max=30))))
