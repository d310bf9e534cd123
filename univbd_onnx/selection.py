"""Which classes are searched in full, and which of them form the null."""

from dataclasses import dataclass

import numpy as np

from univbd_onnx.stats.ensemble import CALIBRATED_CLASSES

_BY_MARGIN, _BY_WEIGHTS, _AT_RANDOM = 16, 4, 28


@dataclass(frozen=True)
class Selection:
    """`reference` marks those of the `searched` classes that the rest are compared with."""

    classes: int
    searched: list[int]
    reference: np.ndarray

    @classmethod
    def of_all(cls, classes: int) -> "Selection":
        return cls(classes, list(range(classes)), np.ones(classes, bool))

    @classmethod
    def of_leaders(cls, margins: np.ndarray, weights: np.ndarray, seed: int) -> "Selection":
        """The leaders of a screening, and a sample that is drawn without regard to it and so can be a null."""
        sample = np.random.default_rng(seed).choice(len(margins), _AT_RANDOM, replace=False)
        searched = list(sample)
        for values, count in ((margins, _BY_MARGIN), (weights, _BY_WEIGHTS)):
            searched += [index for index in np.argsort(-values, kind="stable") if index not in searched][:count]
        return cls(len(margins), sorted(map(int, searched)), np.isin(sorted(searched), sample))

    def spread(self, values: np.ndarray, rest: float | np.ndarray) -> np.ndarray:
        """Values of the searched classes, as one for every class."""
        whole = np.full(self.classes, rest, float)
        whole[self.searched] = values
        return whole


def is_screened(classes: int) -> bool:
    """Whether a model has too many classes to search them all in full."""
    return classes > CALIBRATED_CLASSES


def searched_count(classes: int) -> int:
    return _BY_MARGIN + _BY_WEIGHTS + _AT_RANDOM if is_screened(classes) else classes
