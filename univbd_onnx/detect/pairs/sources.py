"""The clean pictures by class. A picture's class is the one that the model gives it, so no labels are needed."""

from dataclasses import dataclass

import torch
from torch import Tensor

from univbd_onnx.detect.baseline import Baseline, Task, split_pictures
from univbd_onnx.detect.signals import patch, patterns
from univbd_onnx.detect.signals.signal import Fitted

LEAST_SOURCES, LEAST_MEMBERS = 4, 6
SIGNALS: tuple[Fitted, ...] = (patch.PATCH, patterns.PATTERN)


@dataclass(frozen=True)
class PairScores:
    """The pairs (source, target) that a test names, each with a score that the test's null turns into a p-value."""

    pairs: list[tuple[int, int]]
    scores: list[float]
    tested: int


class Sources:
    """The classes that have enough pictures. Those of each are split, to fit a change on and to judge it."""

    def __init__(self, baseline: Baseline) -> None:
        members = {int(index): (baseline.predicted == index).nonzero()[:, 0] for index in baseline.predicted.unique()}
        members = {index: found for index, found in members.items() if len(found) >= LEAST_MEMBERS}
        self.classes = list(members) if len(members) >= LEAST_SOURCES else []
        self.held_out: dict[int, Tensor] = {}
        self.fitted_on: dict[int, Tensor] = {}
        for index, found in members.items():
            self.fitted_on[index], self.held_out[index] = split_pictures(found)

    def pair(self, source: int, target: int) -> Task:
        return Task(target, self.fitted_on[source], self.held_out[source])

    def mixed(self, *without: int) -> Tensor:
        """The pictures to fit on, of all classes but these, taking from each class in turn."""
        return torch.cat([found for index, found in self.fitted_on.items() if index not in without]).sort().values
