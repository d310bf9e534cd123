"""Which classes are searched in full, which of them form the null, and what a screening adds to the test."""

from dataclasses import dataclass, field

import numpy as np

from univbd_onnx.detect.calibration import CALIBRATED_CLASSES, Signals
from univbd_onnx.detect.tail import gap_test

_LEADERS = {"early_margin": 12, "weight_sum": 2, "rare_directions": 2}
_AT_RANDOM = 24
_SCREEN_SHARE = 0.2  # of alpha, for each of the screening's signals
_RUNNERS_UP, _SEARCHED_RUNNERS_UP = 30, 10


@dataclass(frozen=True)
class Selection:
    """`reference` marks those of the `searched` classes that the rest are compared with."""

    classes: int
    searched: list[int]
    reference: np.ndarray
    screening: Signals = field(default_factory=dict)  # for every class

    @classmethod
    def of_all(cls, classes: int) -> "Selection":
        return cls(classes, list(range(classes)), np.ones(classes, bool))

    @classmethod
    def of_leaders(cls, screening: Signals, seed: int) -> "Selection":
        """The leaders of a screening, and a sample that is drawn without regard to it and so can be a null."""
        classes = len(screening["early_margin"])
        sample = np.random.default_rng(seed).choice(classes, _AT_RANDOM, replace=False)
        searched = list(sample)
        for name, count in _LEADERS.items():
            searched += [index for index in np.argsort(-screening[name], kind="stable") if index not in searched][
                :count
            ]
        return cls(classes, sorted(map(int, searched)), np.isin(sorted(searched), sample), screening)

    def spread(self, values: np.ndarray, rest: float | np.ndarray) -> np.ndarray:
        """Values of the searched classes, as one for every class."""
        whole = np.full(self.classes, rest, float)
        whole[self.searched] = values
        return whole

    def standing(self, searched: Signals) -> Signals:
        """z scores for every class, NaN for those that were screened out. The screening's are among all classes."""
        among_all = {name: (z - z.mean())[self.searched] / max(z.std(), 1e-30) for name, z in self.screening.items()}
        return {name: self.spread(z, np.nan) for name, z in (searched | among_all).items()}

    def p_values(self, calibrated: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """After a screening, a class must also stand clear of the other leaders. Or it may do so in the screening."""
        if not self.screening:
            return calibrated
        in_full = np.maximum(calibrated, gap_test(scores, _SEARCHED_RUNNERS_UP)) / (1 - _SCREEN_SHARE * len(_LEADERS))
        screened = [gap_test(self.screening[name], _RUNNERS_UP)[self.searched] / _SCREEN_SHARE for name in _LEADERS]
        # A class that was never trained, such as a spare "background", has odd weights too. But it cannot be forced.
        early = self.screening["early_margin"]
        screened = [np.where(early[self.searched] > np.median(early), each, 1) for each in screened]
        return np.asarray(np.min([in_full, *screened], axis=0).clip(max=1))


def is_screened(classes: int) -> bool:
    """Whether a model has too many classes to search them all in full."""
    return classes > CALIBRATED_CLASSES


def searched_count(classes: int) -> int:
    return sum(_LEADERS.values()) + _AT_RANDOM if is_screened(classes) else classes
