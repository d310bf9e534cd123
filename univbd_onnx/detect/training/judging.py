"""Choosing the groups that are worth reading, and the files that they accuse."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special
from torch import Tensor

from univbd_onnx.core.signals import TRAINING_FILES
from univbd_onnx.detect.baseline import Baseline
from univbd_onnx.detect.calibration import calibration
from univbd_onnx.detect.training import scoring
from univbd_onnx.detect.training.groups import Group, GroupSearch
from univbd_onnx.detect.training.points import Points
from univbd_onnx.detect.training.readings import Loader, readings

CUT_OFF = 1.0  # of a file's score
_MOST_CLASSES, _MOST_GROUPS = 8, 6
_ACCUSING = 0.1  # the share of honest folders that may have a group in some class whose files are named


@dataclass(frozen=True)
class Examined:
    """A group with its readings."""

    group: Group
    readings: dict[str, float]

    @property
    def log_odds(self) -> float:
        return float(calibration().group_score(self.readings))

    @property
    def accused(self) -> bool:
        return bool(calibration().nulls["files_alone"].p_values(np.array(self.log_odds)) <= _ACCUSING)


def examine(
    search: GroupSearch, baseline: Baseline, load: Loader, targets: Sequence[int] | None = None
) -> list[Examined]:
    """The groups of these classes or, by default, those of any class that stand clearest of the trusted pictures."""
    classes = search.oddest_classes()[:_MOST_CLASSES] if targets is None else targets
    groups = [group for target in classes for group in search.groups(target)]
    if targets is None:
        groups = sorted(groups, key=lambda group: -group.typical / max(group.floor, 1))[:_MOST_GROUPS]
    return [Examined(group, readings(group, search, baseline, load)) for group in groups]


def tested(examined: Iterable[Examined], search_scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each class's score on all the evidence, its p-value, and the z score of its files alone."""
    files = scoring.by_class(((each.group.target, each.log_odds) for each in examined), len(search_scores))
    scores, nulls = scoring.with_search(files, search_scores), calibration().nulls
    alone = -np.expm1(special.xlog1py(1 / len(files), -nulls["files_alone"].p_values(files)))  # for one class
    z_scores = np.where(files > scoring.NO_GROUP, (-special.ndtri(alone)).clip(-2, 8), np.nan)
    return scores, nulls[TRAINING_FILES].p_values(scores), z_scores


def suspicion(examined: Iterable[Examined], labels: Tensor, further: Points | None = None) -> Tensor:
    """A score for each file, or for `further` ones. It is 0 unless its class has an accused group."""
    scores = torch.zeros(len(labels))
    for group in (each.group for each in examined if each.accused):
        positions = group.positions if further is None else group.positions_of(further)
        scores = scores.maximum((positions / group.cut_off).where(labels == group.target, 0))
    return scores
