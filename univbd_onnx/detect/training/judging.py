"""Choosing the groups that are worth reading, and the files that they accuse."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special
from torch import Tensor

from univbd_onnx.detect.baseline import Baseline
from univbd_onnx.detect.calibration import calibration
from univbd_onnx.detect.training import scoring
from univbd_onnx.detect.training.groups import Group, GroupSearch
from univbd_onnx.detect.training.points import Points
from univbd_onnx.detect.training.readings import Loader, readings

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
    search: GroupSearch, baseline: Baseline, load: Loader, suspects: Sequence[int], only: bool = False
) -> list[Examined]:
    """The groups of the suspected classes and, unless `only` those count, the clearest groups of the others."""
    groups = [group for target in suspects for group in search.groups(target)]
    if not only:
        classes = [each for each in search.oddest_classes()[:_MOST_CLASSES] if each not in suspects]
        others = [group for target in classes for group in search.groups(target)]
        others.sort(key=lambda group: -group.typical / max(group.floor, 1))
        groups += others[: max(_MOST_GROUPS - len(groups), 0)]
    return [Examined(group, readings(group, search, baseline, load)) for group in groups]


def tested(examined: Iterable[Examined], search_scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each class's score on all the evidence, its p-value, and the z score of its files alone."""
    files = scoring.by_class(((each.group.target, each.log_odds) for each in examined), len(search_scores))
    scores, nulls = scoring.with_search(files, search_scores), calibration().nulls
    alone = -np.expm1(special.xlog1py(1 / len(files), -nulls["files_alone"].p_values(files)))  # for one class
    return scores, nulls["training_files"].p_values(scores), (-special.ndtri(alone)).clip(-2, 8)


def suspicion(examined: Iterable[Examined], labels: Tensor, further: Points | None = None) -> Tensor:
    """A score for each file, or for `further` ones. It passes 1 at the cut-off of an accused group of its class."""
    scores = torch.zeros(len(labels))
    for group in (each.group for each in examined if each.accused):
        positions = group.positions if further is None else group.positions_of(further)
        scores = scores.maximum((positions / group.cut_off).where(labels == group.target, 0))
    return scores
