"""From a group's readings to the odds that it is poison. `benchmarks.calibrate` fits the numbers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

NO_GROUP = -12.0  # the log odds of a class in which none was examined
_SEARCH_LIMIT = 8


@dataclass(frozen=True)
class GroupScore:
    """A logistic regression on standardised readings."""

    readings: list[str]
    mean: np.ndarray
    deviation: np.ndarray
    weights: np.ndarray  # with the bias last

    def inputs(self, values: Mapping[str, Any]) -> np.ndarray:
        """The inputs (..., R + 1), from one value or an array of values for each reading."""
        table = np.stack([np.asarray(values[name], float) for name in self.readings], -1)
        standard = ((table - self.mean) / self.deviation).clip(-4, 4)
        return np.concatenate([standard, np.ones_like(standard[..., :1])], -1)

    def __call__(self, values: Mapping[str, Any]) -> np.ndarray:
        """The log odds."""
        return np.asarray(self.inputs(values) @ self.weights)


def by_class(groups: Iterable[tuple[int, float]], classes: int) -> np.ndarray:
    """The log odds of each class's worst group, from each group's class and log odds."""
    worst = np.full(classes, NO_GROUP)
    for target, log_odds in groups:
        worst[target] = max(worst[target], log_odds)
    return worst


def with_search(files: np.ndarray, search: np.ndarray) -> np.ndarray:
    """The score of each class on all the evidence. A class that was not searched has NaN for its search."""
    return np.asarray(files + np.nan_to_num(search, nan=-_SEARCH_LIMIT).clip(-_SEARCH_LIMIT, _SEARCH_LIMIT))
